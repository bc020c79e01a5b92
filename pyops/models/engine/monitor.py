"""What happens between training steps: progress lines, validation and the best checkpoint."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch

from pyops.models import registry
from pyops.models.common.model import Model
from pyops.models.common.progress import Log, Progress
from pyops.models.engine import runs
from pyops.models.engine.recipe import Recipe

# However fast training is, a file gets about this many progress lines.
_MIN_LINES = 10
#: The steps between readings of the loss.
LOG_EVERY = 10


def require_finite(model: Model, step: int) -> None:
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise ValueError(
            f"training diverged by step {step}, and these weights were not saved. "
            "Start again with a lower --learning-rate"
        )


class Validator:
    """Scores a model as `pyops eval` does, and keeps the best weights so far."""

    def __init__(self, run: Path, recipe: Recipe, samples: Sequence[Any]) -> None:
        self.recipe, self.path = recipe, run / runs.BEST
        self.task = registry.lookup(recipe.model).task
        self.data, self.samples = recipe.validation_data(), samples
        earlier = runs.Checkpoint.read(self.path).scores if self.path.exists() else None
        self.best = self._merit(earlier)

    def _merit(self, scores: dict[str, float] | None) -> float:
        score = (scores or {}).get(self.task.main_score, math.nan)
        if math.isnan(score):
            return -math.inf
        return -score if self.task.lower_is_better else score

    def score(self, model: Model) -> dict[str, float]:
        modes = {module: module.training for module in model.modules()}
        with torch.no_grad():
            report = self.task.evaluate(self.data, model.eval(), self.samples)
        for module, mode in modes.items():  # Frozen normalisation stays in eval mode.
            module.training = mode
        return {name: float(score) for name, score in report.scores.items()}

    def keep_if_best(self, model: Model, scores: dict[str, float], step: int) -> bool:
        """Of equal scores the later wins, because it has been trained for longer."""
        if (merit := self._merit(scores)) < self.best:
            return False
        self.best = merit
        runs.save_weights(self.path, model, self.recipe, step, validation_scores=scores)
        return True


class Monitor(lightning.Callback):
    """Lightning calls it before it saves last.ckpt, so a resumed run skips no validation."""

    def __init__(
        self, recipe: Recipe, model: Model, validator: Validator | None, first_step: int, log: Log
    ) -> None:
        self.recipe, self.model, self.write = recipe, model, log
        self.validator = validator
        self.progress = Progress("step", recipe.steps, log, first_step)
        self.losses: list[torch.Tensor] = []
        self.loss_text = ""

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.progress.start = time.monotonic()
        if trainer.is_global_zero:
            self.progress.show()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step, steps = trainer.global_step, self.recipe.steps
        self.losses.append(outputs["loss"].detach())
        is_due = step % math.ceil(steps / _MIN_LINES) == 0 or step == steps
        if is_due or step % LOG_EVERY == 0:  # Not at each step, because it waits for a GPU.
            self.loss_text, self.losses = f"loss {torch.stack(self.losses).mean():.4g}", []
        if trainer.is_global_zero:
            self.progress.update(step, self.loss_text, force_line=is_due)
        if self.validator and (step % (self.recipe.validate_every or steps) == 0 or step == steps):
            self._validate(trainer, self.validator, step)

    def _validate(self, trainer: lightning.Trainer, validator: Validator, step: int) -> None:
        """Every rank scores the whole set, so that none times out while it waits for another."""
        require_finite(self.model, step)
        self.progress.hide()
        scores = validator.score(self.model)
        if not trainer.is_global_zero:
            return
        is_best, name = validator.keep_if_best(self.model, scores, step), validator.task.main_score
        text = f"step {step}/{self.recipe.steps}  validation {name} {scores[name]:.4f}"
        self.write(f"{text}  (best so far)" if is_best else text)
        for logger in trainer.loggers:
            logger.log_metrics({f"val_{key}": value for key, value in scores.items()}, step - 1)
            logger.save()
        self.progress.show()
