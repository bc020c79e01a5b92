"""Training any model: by gradient descent on Lightning, or in one go."""

import contextlib
import json
import logging
import math
import os
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pyops.io import writing
from pyops.io.labels import reading_once
from pyops.models.common.model import Example, Fitted, Loss, Model, at_least
from pyops.models.common.progress import Log
from pyops.models.engine import runs
from pyops.models.engine.examples import Batches, Examples
from pyops.models.engine.monitor import LOG_EVERY, Monitor, Validator, require_finite
from pyops.models.engine.recipe import Recipe, RunSamples

# The fraction of the steps spent warming up.
_WARM_UP = 0.08
# Lightning's warnings about things that are deliberate here.
_ADVICE = (
    ".*does not have many workers|.*is not empty|.*resuming from a checkpoint that ended before"
    "|.*in eval mode at the start|.*smaller than the logging interval|.*The dirpath has changed"
    "|.*LeafSpec|Be aware that when using `ckpt_path`"
)
# The environment variable that tells the other processes of a run what to train.
_PARENT_RUN = "PYOPS_PARENT_RUN"


@dataclass(frozen=True)
class Machine:
    """How a run is carried out. It may change when the run is resumed."""

    device: torch.device
    devices: int = 1
    nodes: int = 1
    workers: int = 0
    save_every: int = 100

    def check(self, recipe: Recipe) -> None:
        at_least(1, devices=self.devices, nodes=self.nodes, save_every=self.save_every)
        at_least(0, workers=self.workers)
        if recipe.batch_size % (self.devices * self.nodes):
            raise ValueError(
                f"the batch size, {recipe.batch_size}, must be a multiple of the number of "
                f"devices, {self.devices * self.nodes}"
            )


class _AtomicIO(TorchCheckpointIO):
    """Lightning writes to the temporary folder first, and a move from there is not atomic."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with writing.replacing(Path(path)) as file:
            torch.save(checkpoint, file)


class _Module(lightning.LightningModule):
    def __init__(
        self, model: Model, recipe: Recipe, samples: Sequence[Any], first_step: int, workers: int
    ) -> None:
        super().__init__()
        self.recipe, self.first_step, self.workers = recipe, first_step, workers
        self.model = model.to(memory_format=torch.channels_last)
        self.examples: Any = Examples(recipe, samples, self.model.prepare, shuffle=True)

    def train_dataloader(self) -> DataLoader[Example]:
        batches = Batches(self.recipe, self.first_step, self.global_rank, self.trainer.world_size)
        return DataLoader(
            self.examples,
            batch_sampler=batches,
            num_workers=self.workers,
            collate_fn=self.model.collate,
        )

    def on_train_start(self) -> None:
        for layer in self.model.modules():
            if self.recipe.freeze_norm and isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
                layer.eval()

    def training_step(self, batch: Any, number: int) -> Tensor:
        # Detectors sample their boxes, and a resumed run must draw the same ones.
        key = f"{self.recipe.seed} step {number} rank {self.global_rank}"
        torch.manual_seed(random.Random(key).getrandbits(63))
        total, weight = self.model.loss(batch)
        # Ranks average their gradients, so each divides by the average weight.
        weight = self.trainer.strategy.reduce(weight.detach().float(), reduce_op="mean")
        loss = Loss(total, weight).mean()
        self.log("loss", loss, batch_size=self.recipe.batch_size)
        return loss

    def configure_optimizers(self) -> Any:
        rate, steps = self.recipe.learning_rate, self.recipe.steps
        slower = self.model.rate_groups()
        is_slower = {parameter for group in slower for parameter in group.parameters}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if p not in is_slower], "lr": rate},
            *[{"params": group.parameters, "lr": rate * group.share} for group in slower],
        ]
        optimizer = torch.optim.AdamW(groups, fused=True)

        def factor(step: int) -> float:
            return min((step + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require_finite(self.model, self.global_step)
        checkpoint.update(runs.entries_to_rebuild(self.model, self.recipe))


def _create_trainer(
    run: Path, recipe: Recipe, machine: Machine, monitor: Monitor
) -> lightning.Trainer:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    name, first = Path(runs.LAST).stem, machine.device.index
    saver = ModelCheckpoint(
        run, name, every_n_train_steps=machine.save_every, enable_version_counter=False
    )
    return lightning.Trainer(
        accelerator=machine.device.type,
        devices=machine.devices if first is None else list(range(first, first + machine.devices)),
        num_nodes=machine.nodes,
        precision=recipe.precision,  # type: ignore[arg-type]
        sync_batchnorm=machine.device.type == "cuda" and machine.devices * machine.nodes > 1,
        use_distributed_sampler=False,
        max_epochs=1,
        max_steps=recipe.steps,
        logger=CSVLogger(run, "logs"),
        log_every_n_steps=LOG_EVERY,
        callbacks=[monitor, saver],
        plugins=[_AtomicIO()],
        enable_model_summary=False,
        enable_progress_bar=False,
    )


@contextlib.contextmanager
def _as_parent(run: Path, machine: Machine) -> Iterator[None]:
    """Leaves the run for `join_parent_run`, and afterwards undoes what Lightning has set up."""
    environment, had_group = dict(os.environ), torch.distributed.is_initialized()
    os.environ[_PARENT_RUN] = json.dumps([run.resolve(), asdict(machine)], default=str)
    try:
        yield
        if torch.distributed.is_initialized() and not had_group:
            torch.distributed.destroy_process_group()
    finally:
        for key in os.environ.keys() - environment.keys():
            del os.environ[key]
        os.environ.update(environment)


def join_parent_run(log: Log) -> None:
    """For each further device Lightning starts the program again. Such a copy trains and exits."""
    if _PARENT_RUN in os.environ and int(os.environ.get("LOCAL_RANK", 0)) > 0:
        run, machine = json.loads(os.environ[_PARENT_RUN])
        run_to_end(Path(run), Machine(**machine | {"device": torch.device(machine["device"])}), log)
        sys.exit()


def _starting_model(run: Path, recipe: Recipe, last: runs.Checkpoint | None) -> Model:
    """Lightning loads the weights of the `last` checkpoint itself."""
    torch.manual_seed(recipe.seed)
    if last:
        return last.create_blank_model(recipe)
    if not recipe.init:
        return recipe.create_model()
    initial = runs.Checkpoint.read(run / runs.INITIAL)
    initial.load_into(model := initial.create_blank_model(recipe))
    return model


def run_to_end(run: Path, machine: Machine, log: Log, samples: RunSamples | None = None) -> bool:
    """Takes a run from its last checkpoint, or its start, to its end. False if it was there.

    It opens the run's labels, unless it is given their `samples`.
    """
    recipe, last = runs.read_recipe(run), run / runs.LAST
    machine.check(recipe)
    checkpoint = runs.Checkpoint.read(last) if last.exists() else None
    done = checkpoint.step if checkpoint else 0
    if done >= recipe.steps:
        return False
    for stale in run.glob(f".*{writing.PARTIAL}"):
        stale.unlink(missing_ok=True)

    model = _starting_model(run, recipe, checkpoint if done else None)
    del checkpoint  # Frees its copy of the weights.
    with reading_once():
        training, validation = samples or recipe.open_samples()
    if isinstance(model, Fitted):
        with torch.no_grad():
            model.eval().fit(Examples(recipe, training, None, shuffle=False), recipe.seed)
        runs.save_weights(last, model, recipe, recipe.steps)
        return True
    module = _Module(model, recipe, training, done, machine.workers)
    validator = None if validation is None else Validator(run, recipe, validation)
    monitor = Monitor(recipe, model, validator, done, log)
    with _as_parent(run, machine), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _ADVICE)
        trainer = _create_trainer(run, recipe, machine, monitor)
        try:
            trainer.fit(module, ckpt_path=last if done else None, weights_only=True)
        finally:
            monitor.progress.hide()
        trainer.save_checkpoint(last)
    return True
