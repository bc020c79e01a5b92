"""A run's folder: recipe.json, last.ckpt and logs/."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from pyops.io import writing
from pyops.io.weights import load_weights
from pyops.models.common.model import Model
from pyops.models.engine.recipe import Recipe

RECIPE, CHECKPOINT = "recipe.json", "last.ckpt"


def create(parent: Path, recipe: Recipe) -> Path:
    """A new folder, which appears only with its recipe in it, and so can always be resumed."""
    parent.mkdir(parents=True, exist_ok=True)
    draft = writing.partial_beside(parent / recipe.model)
    draft.mkdir()
    writing.mark_as_output(draft)
    with writing.replacing(draft / RECIPE) as file:
        file.write(json.dumps(recipe.to_json()).encode())
    while True:
        run = next(writing.numbered(parent, recipe.model))
        try:
            return draft.rename(run)
        except OSError:
            if not run.exists():  # Else another process took the name just now.
                raise


def read_recipe(run: Path) -> Recipe:
    try:
        saved = json.loads((run / RECIPE).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{run} is not the folder of a training run: {error}") from None
    return Recipe.from_json(saved, run / RECIPE)


def read_checkpoint(path: Path) -> tuple[Recipe, dict[str, Any]]:
    saved = load_weights(path)
    if not isinstance(saved, dict) or not {"pyops", "state_dict"} <= saved.keys():
        raise ValueError(f"{path} is not a whole checkpoint from `pyops train`")
    return Recipe.from_json(saved["pyops"], path), saved


def restore(path: Path | str, options: dict[str, Any]) -> tuple[Model, Recipe]:
    """The model of a checkpoint, or of a run's last one, in eval mode, with `options` changed."""
    path = Path(path, CHECKPOINT) if Path(path).is_dir() else Path(path)
    recipe, saved = read_checkpoint(path)
    recipe = dataclasses.replace(recipe, options=recipe.options | options)
    model = recipe.create_model(fresh=False)
    try:
        model.load_state_dict({k.removeprefix("model."): v for k, v in saved["state_dict"].items()})
    except RuntimeError as error:
        message = f"{path} does not hold the weights of its {recipe.model}: {error}"
        raise ValueError(message) from None
    return model.eval(), recipe


def load(path: Path | str) -> Model:
    """The model of a run of `pyops train`, or of its checkpoint file, in eval mode on the CPU."""
    return restore(path, {})[0]
