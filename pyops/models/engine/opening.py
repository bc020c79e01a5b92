"""The model that `evaluate` or `predict` is given."""

import dataclasses
from pathlib import Path
from typing import Any

from pyops.models import registry
from pyops.models.common.dataset import SELECTIVE_SEARCH
from pyops.models.common.model import Model
from pyops.models.common.task import Prompts, ReadyData, Task
from pyops.models.engine import runs
from pyops.models.engine.devices import select_device


def open_model(
    model: Path | str,
    model_options: dict[str, Any] | None,
    device: str | None,
    options: dict[str, Any],
    prompts: Prompts | None = None,
) -> tuple[str, Model, Task, Any]:
    """The name, network, task and data of a run, a checkpoint or a model that needs no run."""
    path, name, selected = Path(model), str(model), select_device(device)
    options = {key: value for key, value in options.items() if value is not None}
    if name in registry.MODELS and not (path.is_file() or (path / runs.CHECKPOINT).exists()):
        registry.require_options_apply(name, options)
        task = registry.lookup(name).task
        if prompts and task.check_prompts:
            task.check_prompts(prompts)  # Before a long download.
        network = registry.ready(name, **model_options or {})
        data_class: type[ReadyData] = task.data
        data: Any = data_class.from_model(network)
    else:
        network, recipe = runs.restore(path, model_options or {})
        name, task, data = recipe.model, registry.lookup(recipe.model).task, recipe.task
        registry.require_options_apply(name, options)
    # The files given in training are for other photos, which may have the same names as these.
    for key in "proposals", "depths":
        if key in options:
            data = dataclasses.replace(data, **{key: str(options[key])})
        elif getattr(data, key, None) not in (None, SELECTIVE_SEARCH):
            raise ValueError(f"{model} was trained with --{key}. Give those of these photos")
    if registry.lookup(name).training != "fit":  # Those run on the CPU.
        network.to(selected)
    return name, network, task, data
