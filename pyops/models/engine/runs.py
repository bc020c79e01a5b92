"""A run's folder, and the checkpoints in it."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyops.io import writing
from pyops.io.weights import load_weights
from pyops.models.common.model import Model
from pyops.models.engine.configuration import Files, is_valid, packed
from pyops.models.engine.recipe import Recipe

RECIPE, LAST, BEST, INITIAL = "recipe.json", "last.ckpt", "best.ckpt", "init.ckpt"


def create(parent: Path, recipe: Recipe, fill: Callable[[Path], None]) -> Path:
    """A new folder. It appears only with its recipe and all that `fill` writes in it."""
    draft = writing.partial_beside(parent / recipe.model)
    draft.mkdir(parents=True)
    try:
        writing.mark_as_output(draft)
        with writing.creating(draft / RECIPE) as file:
            file.write(json.dumps(recipe.to_json()).encode())
        fill(draft)
        while True:
            run = next(writing.numbered(parent, recipe.model))
            try:
                return draft.rename(run)
            except OSError:
                if not run.exists():  # Otherwise another process took the name just now.
                    raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def read_recipe(run: Path) -> Recipe:
    try:
        saved = json.loads((run / RECIPE).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{run} is not the folder of a training run: {error}") from None
    return Recipe.from_json(saved, run / RECIPE)


def entries_to_rebuild(model: Model, recipe: Recipe) -> dict[str, Any]:
    """What a checkpoint needs besides the weights, to give its model again."""
    entries: dict[str, Any] = {"pyops": recipe.to_json()}
    if configuration := packed(model):
        entries["configuration"] = configuration
    return entries


def save_weights(path: Path, model: Model, recipe: Recipe, step: int, **extra: Any) -> None:
    """A checkpoint without the optimiser's state."""
    saved = {"state_dict": model.state_dict(prefix="model."), "global_step": step, **extra}
    with writing.replacing(path) as file:
        torch.save(saved | entries_to_rebuild(model, recipe), file)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    recipe: Recipe
    step: int
    weights: dict[str, Tensor]
    #: Of a best checkpoint: its validation scores.
    scores: dict[str, float] | None
    #: The files that its model is built from, by the option that they came from.
    configuration: dict[str, Files]

    @classmethod
    def read(cls, path: Path | str) -> "Checkpoint":
        """A file; or of a run's folder, the best checkpoint if it has one and else the last."""
        if (path := Path(path)).is_dir():
            run, path = path, path / (BEST if (path / BEST).exists() else LAST)
            if (run / RECIPE).exists() and not path.exists():
                raise ValueError(f"{run} has no checkpoint yet. {_resume_hint(run)}")
        saved = load_weights(path)
        if not isinstance(saved, dict) or {"pyops", "state_dict", "global_step"} - saved.keys():
            raise ValueError(f"{path} is not a whole checkpoint from `pyops train`")
        weights = {k.removeprefix("model."): v for k, v in saved["state_dict"].items()}
        recipe = Recipe.from_json(saved["pyops"], path)
        if not is_valid(configuration := saved.get("configuration", {})):
            raise ValueError(f"{path} is damaged: its configuration is not a set of plain files")
        scores = saved.get("validation_scores")
        return cls(path, recipe, saved["global_step"], weights, scores, configuration)

    def create_blank_model(self, recipe: Recipe) -> Model:
        """The recipe's, from this checkpoint's files wherever their options are unchanged."""
        unchanged = {
            option: files
            for option, files in self.configuration.items()
            if option in recipe.options
            and recipe.options[option] == self.recipe.options.get(option)
        }
        return recipe.create_blank_model(unchanged)

    def load_into(self, model: Model) -> None:
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            message = f"{self.path} does not hold the weights of its {self.recipe.model}: {error}"
            raise ValueError(message) from None

    def restore(self, options: dict[str, Any]) -> Model:
        """Its model in eval mode, with `options` changed."""
        recipe = dataclasses.replace(self.recipe, options=self.recipe.options | options)
        self.load_into(model := self.create_blank_model(recipe))
        return model.eval()

    def origin(self) -> "Origin":
        """A best checkpoint may be from any step, so the last one beside it says how far it got."""
        reached = None if self.scores else self.step
        if self.scores and (self.path.parent / RECIPE).exists():
            reached = self.step
            with contextlib.suppress(ValueError):  # It was stopped before its first last.ckpt.
                reached = max(reached, Checkpoint.read(self.path.with_name(LAST)).step)
        return Origin(str(self.path), self.step, self.recipe.steps, reached, bool(self.scores))


@dataclass(frozen=True)
class Origin:
    """Which weights are being used, and whether their run was finished."""

    path: str
    step: int
    #: The steps that the run was to take, and those that it took, if that is known.
    steps: int
    steps_taken: int | None
    is_best: bool

    @property
    def is_unfinished(self) -> bool:
        return self.steps_taken is not None and self.steps_taken < self.steps

    def __str__(self) -> str:
        text = f"{self.path} is from step {self.step} of {self.steps}"
        text += ", the best in validation." if self.is_best else "."
        if self.is_unfinished:
            text += f" The run is unfinished, at step {self.steps_taken}."
            if ((run := Path(self.path).parent) / RECIPE).exists():
                text += f" {_resume_hint(run)}"
        return text


def _resume_hint(run: Path) -> str:
    return f"Go on with `pyops train --resume {run}`"


def load(path: Path | str) -> Model:
    """Loads the model that a training run has saved.

    Args:
        path: A checkpoint file, or a run's folder. From a folder it takes the best checkpoint if
            the run was validated, and otherwise the last.

    Returns:
        The model, in eval mode on the CPU.

    Raises:
        ValueError: If there is no checkpoint of pyops at `path`.
    """
    return Checkpoint.read(path).restore({})
