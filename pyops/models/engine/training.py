"""Starting and resuming training runs."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyops.models import registry
from pyops.models.common.dataset import SELECTIVE_SEARCH, DatasetOptions
from pyops.models.common.model import STRIDE
from pyops.models.engine import runs, trainer
from pyops.models.engine.devices import select_device
from pyops.models.engine.recipe import Recipe

_MACHINE = {"devices", "nodes", "workers", "save_every"}
_SCHEDULE = {"steps", "batch_size", "learning_rate", "freeze_norm", "precision"}


def _plan(
    name: str,
    images: Path | str,
    labels: Path | str,
    model_options: dict[str, Any] | None = None,
    crop: int | None = None,
    seed: int = Recipe.seed,
    **options: Any,
) -> Recipe:
    spec = registry.lookup(name)
    if spec.training == "none":
        raise ValueError(f"{name} needs no training. Run `pyops predict {name} PHOTO`")
    if spec.training == "fit":
        registry.refuse_options(name, options.keys() & {"augment", *_SCHEDULE, *_MACHINE})
    registry.require_options_apply(name, options.keys() - _SCHEDULE - _MACHINE)
    if crop and crop % STRIDE:
        raise ValueError(f"--crop must be a multiple of {STRIDE}, got {crop}")
    if "proposals" in spec.takes:
        options.setdefault("proposals", SELECTIVE_SEARCH)
    augment = options.pop("augment", spec.training == "gradients")
    schedule = {key: options.pop(key) for key in options.keys() & _SCHEDULE}
    dataset_options = {key: options[key] for key in options.keys() - _MACHINE}
    dataset = DatasetOptions(str(images), str(labels), **dataset_options)
    data = spec.task.data.survey(dataset, crop or spec.task.default_crop)
    if "augment" in spec.task.options:
        data = dataclasses.replace(data, augment=augment)

    surveyed = {k: v for k, v in data.model_options().items() if k in registry.option_names(name)}
    for key in surveyed.keys() & (model_options or {}):
        origin = "--crop" if key == "size" else "the labels"
        raise ValueError(f"{key} comes from {origin}, and cannot be set")
    model_options = registry.with_defaults(name, **surveyed, **model_options or {})
    return Recipe(name, model_options, data, dataset, seed=seed, **schedule)


def train(
    model: str | None = None,
    images: Path | str | None = None,
    labels: Path | str | None = None,
    *,
    resume: Path | str | None = None,
    output: Path | str = "runs",
    prepare_only: bool = False,
    device: str | None = None,
    log: Callable[[str], None] = print,
    **options: Any,
) -> Path:
    """Does what `pyops train` does, and returns the run's folder.

    `options` are the command's, with underscores. `model_options` is a dict in place of `--set`.
    """
    machine_options = {key: options[key] for key in options.keys() & _MACHINE}
    machine = trainer.Machine(select_device(device), **machine_options)
    if resume:
        given = {"model": model, "images": images, "labels": labels} | options
        if settled := [k for k, v in given.items() if v is not None and k not in _MACHINE]:
            raise ValueError(f"{resume} has settled its {', '.join(settled)}. Start a new run")
        run = Path(resume)
    elif not (model and images and labels):
        raise ValueError("give a model, --images and --labels, or else --resume")
    elif not prepare_only and (machine.nodes > 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        raise ValueError(
            "each process would start a run of its own. Make one with --prepare-only, in a "
            "folder that all can see, and start them with --resume"
        )
    else:
        recipe = _plan(model, images, labels, **options)
        machine.check(recipe)
        recipe.create_model(fresh=True)  # So that a wrong option leaves no folder behind.
        run = runs.create(Path(output), recipe)
        log(str(recipe.task.samples(recipe.source).summary))
        log(f"{run}: {recipe.task.describe()}")
    if not prepare_only:
        trainer.run_to_end(run, machine)
    return run
