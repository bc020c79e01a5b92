"""Training any model: by gradient descent on Lightning, or in one go."""

import logging
import math
import random
import warnings
from dataclasses import dataclass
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
from pyops.models.common.model import Example, Fitted, Loss, Model
from pyops.models.engine import runs
from pyops.models.engine.examples import Batches, Examples
from pyops.models.engine.recipe import Recipe

# The fraction of the steps spent warming up, and the backbone's learning rate factor.
_WARM_UP, _BACKBONE_RATE = 0.08, 0.3
# Lightning's warnings about things that are deliberate here.
_ADVICE = (
    ".*does not have many workers|.*is not empty|.*resuming from a checkpoint that ended before"
    "|.*in eval mode at the start|.*smaller than the logging interval|.*The dirpath has changed"
    "|.*LeafSpec|Be aware that when using `ckpt_path`"
)


@dataclass(frozen=True)
class Machine:
    """How a run is carried out. It may change when the run is resumed."""

    device: torch.device
    devices: int = 1
    nodes: int = 1
    workers: int = 0
    save_every: int = 100

    def check(self, recipe: Recipe) -> None:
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
    def __init__(self, model: Model, recipe: Recipe, first_step: int, workers: int) -> None:
        super().__init__()
        self.recipe, self.first_step, self.workers = recipe, first_step, workers
        self.model = model.to(memory_format=torch.channels_last)
        self.examples: Any = Examples(recipe, self.model.prepare, shuffle=True)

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
        self.log("loss", loss, prog_bar=True, batch_size=self.recipe.batch_size)
        return loss

    def configure_optimizers(self) -> Any:
        rate, steps = self.recipe.learning_rate, self.recipe.steps
        pretrained = dict.fromkeys(self.model.pretrained_parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if p not in pretrained], "lr": rate},
            {"params": list(pretrained), "lr": rate * _BACKBONE_RATE},
        ]
        optimizer = torch.optim.AdamW(groups, fused=True)

        def factor(step: int) -> float:
            return min((step + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise ValueError(
                f"training diverged by step {self.global_step}, and these weights were not saved. "
                "Start again with a lower --learning-rate"
            )
        checkpoint["pyops"] = self.recipe.to_json()


def _fit(model: Fitted, recipe: Recipe, checkpoint: Path) -> None:
    with torch.no_grad():
        model.eval().fit(Examples(recipe, None, shuffle=False), recipe.seed)
    saved = {"state_dict": model.state_dict(prefix="model."), "global_step": recipe.steps}
    _AtomicIO().save_checkpoint(saved | {"pyops": recipe.to_json()}, checkpoint)


def run_to_end(run: Path, machine: Machine) -> None:
    """Takes a run from its last checkpoint, or its start, to its end."""
    recipe, checkpoint = runs.read_recipe(run), run / runs.CHECKPOINT
    machine.check(recipe)
    done = runs.read_checkpoint(checkpoint)[1]["global_step"] if checkpoint.exists() else 0
    if done >= recipe.steps:
        return
    for stale in run.glob(f".*{writing.PARTIAL}"):
        stale.unlink(missing_ok=True)

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.manual_seed(recipe.seed)
    model = recipe.create_model(fresh=done == 0)
    if isinstance(model, Fitted):
        _fit(model, recipe, checkpoint)
        return
    module = _Module(model, recipe, done, machine.workers)
    saver = ModelCheckpoint(
        run, checkpoint.stem, every_n_train_steps=machine.save_every, enable_version_counter=False
    )
    first = machine.device.index
    trainer = lightning.Trainer(
        accelerator=machine.device.type,
        devices=machine.devices if first is None else list(range(first, first + machine.devices)),
        num_nodes=machine.nodes,
        precision=recipe.precision,  # type: ignore[arg-type]
        sync_batchnorm=machine.device.type == "cuda" and machine.devices * machine.nodes > 1,
        use_distributed_sampler=False,
        max_epochs=1,
        max_steps=recipe.steps,
        logger=CSVLogger(run, "logs"),
        log_every_n_steps=10,
        callbacks=[saver],
        plugins=[_AtomicIO()],
        enable_model_summary=False,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _ADVICE)
        trainer.fit(module, ckpt_path=checkpoint if done else None, weights_only=True)
    trainer.save_checkpoint(checkpoint)
