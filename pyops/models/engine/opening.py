"""The model that `evaluate` or `predict` is given."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from pyops.models import registry
from pyops.models.common.dataset import SELECTIVE_SEARCH
from pyops.models.common.model import Model
from pyops.models.common.task import DataWithPrompts, Prompts, ReadyData, Task
from pyops.models.engine import runs
from pyops.models.engine.devices import select_device


class Opened(NamedTuple):
    name: str
    model: Model
    task: Task
    data: Any
    #: None unless a run's gradient steps gave the weights.
    origin: runs.Origin | None


def _is_name(model: Path | str) -> bool:
    """A run or a checkpoint comes before a model of the same name."""
    path = Path(model)
    is_saved = path.is_file() or any((path / file).exists() for file in (runs.LAST, runs.BEST))
    return str(model) in registry.MODELS and not is_saved


def takes_video(model: Path | str) -> bool:
    return _is_name(model) and registry.lookup(str(model)).task.follow is not None


def open_model(
    model: Path | str,
    model_options: dict[str, Any] | None,
    device: str | None,
    options: dict[str, Any],
    prompts: Prompts | None = None,
) -> Opened:
    """A run, a checkpoint or a ready model's name. `options` are the task-specific ones given."""
    path, name, selected = Path(model), str(model), select_device(device)
    options = {key: value for key, value in options.items() if value is not None}
    origin = None
    if _is_name(model):
        registry.require_options_apply(name, options)
        task = registry.lookup(name).task
        if prompts and task.check_prompts:
            task.check_prompts(prompts)  # Before a long download.
        network = registry.ready(name, **model_options or {})
        data_class: type[ReadyData] = task.data
        data: Any = data_class.from_model(network)
    elif not path.exists():
        raise ValueError(f"{path} is no run, checkpoint or model. See `pyops train --help`")
    else:
        checkpoint = runs.Checkpoint.read(path)
        network, recipe = checkpoint.restore(model_options or {}), checkpoint.recipe
        name, task, data = recipe.model, registry.lookup(recipe.model).task, recipe.task
        registry.require_options_apply(name, options)
        if prompts and isinstance(data, DataWithPrompts):
            data.check_prompts(prompts)
        if registry.lookup(name).training == "gradients":
            origin = checkpoint.origin()
    # The files given in training are for other photos, which may have the same names as these.
    for key in "proposals", "depths":
        if key in options:
            data = dataclasses.replace(data, **{key: str(options[key])})
        elif getattr(data, key, None) not in (None, SELECTIVE_SEARCH):
            raise ValueError(f"{model} was trained with --{key}. Give those of these photos")
    if registry.lookup(name).training != "fit":  # Those run on the CPU.
        network.to(selected)
    return Opened(name, network, task, data, origin)
