"""The model that `pyops predict` or `pyops eval` is given."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from pyops import models
from pyops.cli import _options

if TYPE_CHECKING:
    from pyops.tasks.base import Prompts, Task


class Opened(NamedTuple):
    name: str
    model: models.Model
    task: "Task"


def open_model(place: Path, context: typer.Context, prompts: "Prompts | None" = None) -> Opened:
    """A run or a checkpoint, or else a model by name, as the command's options want it."""
    from pyops.tasks import TASKS
    from pyops.tasks.proposers import SEARCH
    from pyops.training import runs

    said, given, name = context.params, _options.given(context), str(place)
    options, device = _options.settings(said["settings"]), _options.current_device(said["device"])
    task: Any
    if name in models.available() and not (place.is_file() or (place / runs.CHECKPOINT).exists()):
        _options.require_use(name, given)
        kind = TASKS[models.model_class(name).task]
        if prompts:
            kind.check(prompts)  # Before a long download.
        model = models.ready(name, **options)
        task = kind.of(model)
    else:
        model, recipe = runs.load(place, **options)
        name, task = recipe.model, recipe.task
        _options.require_use(name, given)
    # The training photos' own files could have these photos' names, and must not stand in.
    for option in "proposals", "depths":
        if said[option]:
            task = dataclasses.replace(task, **{option: str(said[option])})
        elif getattr(task, option, None) not in (None, SEARCH):
            raise ValueError(f"{place} was trained with --{option}. Give those of these photos")
    return Opened(name, model.placed(device), task)
