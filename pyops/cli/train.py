import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pyops import models
from pyops.cli import _options
from pyops.cli._console import console, user_errors
from pyops.models.base import STRIDE, Fitted, Model

# What may be given with --resume. The run's recipe has settled the rest.
_MACHINE = ("resume", "device", "devices", "nodes", "workers", "save_every")
# What a model that is fitted in one go has no use for.
_DESCENT = "steps", "batch_size", "learning_rate", "freeze_norm", "precision", "augment"
_DESCENT_MACHINE = "devices", "nodes", "workers", "save_every"


def _require_use(name: str, given: list[str]) -> None:
    kind = models.model_class(name)
    if issubclass(kind, Fitted):
        _options.refuse(name, given, (*_DESCENT, *_DESCENT_MACHINE))
    elif kind.loss is Model.loss:
        raise ValueError(f"{name} needs no training. Run `pyops predict {name} PHOTO`")
    _options.require_use(name, given)


def _model_options(name: str, settings: dict[str, Any], surveyed: dict[str, Any]) -> dict[str, Any]:
    surveyed = {key: surveyed[key] for key in models.option_names(name) if key in surveyed}
    for key in settings.keys() & surveyed.keys():
        origin = "--crop" if key == "size" else "the labels"
        raise ValueError(f"{key} comes from {origin}, and cannot be set")
    return models.all_options(name, **surveyed, **settings)


def train(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help=", ".join(models.available()))] = None,
    images: Annotated[Path | None, _options.IMAGES] = None,
    labels: Annotated[Path | None, _options.LABELS] = None,
    items: _options.Items = ":",
    class_names: Annotated[
        str | None,
        typer.Option(
            help="With commas between: the labels' names in order, or a detector's categories."
        ),
    ] = None,
    ignore_label: _options.IgnoreLabel = None,
    proposals: _options.Proposals = None,
    depths: _options.Depths = None,
    augment: Annotated[
        bool, typer.Option(help="Vary a detector's examples in scale, colour and mirroring.")
    ] = True,
    settings: _options.Settings = None,
    steps: Annotated[int, typer.Option(min=1)] = 1000,
    batch_size: Annotated[int, typer.Option(min=1, help="Over all devices together.")] = 8,
    crop: Annotated[
        int | None,
        typer.Option(min=64, max=4096, help="An example's longer side, a multiple of 32."),
    ] = None,
    learning_rate: Annotated[float, typer.Option(min=0, help="AdamW's, at its peak.")] = 2e-3,
    freeze_norm: Annotated[
        bool, typer.Option("--freeze-norm", help="Keep batch normalisation's statistics.")
    ] = False,
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true",
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
    output: Annotated[Path, typer.Option(help="Each run gets a new folder in here.")] = Path(
        "runs"
    ),
    prepare_only: Annotated[
        bool, typer.Option("--prepare-only", help="Make the run's folder, and stop.")
    ] = False,
    resume: Annotated[Path | None, typer.Option(help="A run's folder, to go on with.")] = None,
    device: _options.Device = None,
    devices: Annotated[int, typer.Option(min=1, help="GPUs or processes on each machine.")] = 1,
    nodes: Annotated[int, typer.Option(min=1, help="Machines.")] = 1,
    workers: Annotated[int, typer.Option(min=0, help="Processes that load examples.")] = 0,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 100,
) -> None:
    """Train a reference model on your own photos and labels."""
    with user_errors():
        models.require_all()
        from pyops.data.source import Source
        from pyops.tasks import TASKS
        from pyops.tasks.base import Hints
        from pyops.tasks.proposers import SEARCH
        from pyops.training import runs, trainer
        from pyops.training.recipe import Recipe

        chosen = _options.current_device(device)
        machine = trainer.Machine(chosen, devices, nodes, workers, save_every)
        given = _options.given(context)
        if resume:
            if settled := [name for name in given if name not in _MACHINE]:
                raise ValueError(f"{resume} has settled its {', '.join(settled)}. Start a new run")
        elif not (model and images and labels):
            raise ValueError("give a model, --images and --labels, or else --resume")
        elif not prepare_only and (nodes > 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1):
            raise ValueError(
                "each process would start a run of its own. Make one with --prepare-only, in a "
                "folder that all can see, and start them with --resume"
            )
        else:
            _require_use(model, given)
            model_class = models.model_class(model)
            kind = TASKS[model_class.task]
            if crop and crop % STRIDE:
                raise ValueError(f"--crop must be a multiple of {STRIDE}, got {crop}")
            source = Source(str(images.absolute()), str(labels.absolute()), items)
            names = [name.strip() for name in class_names.split(",")] if class_names else []
            augment &= not issubclass(model_class, Fitted)
            proposer = SEARCH if model_class.takes_proposals else None
            if proposals and proposals != SEARCH:
                proposer = str(Path(proposals).absolute())
            maps = str(depths.absolute()) if depths else None
            hints = Hints(names, _options.ignored(ignore_label), augment, proposer, maps)
            task = kind.survey(source, crop or kind.usual_crop, hints, _options.track)
            options = _model_options(model, _options.settings(settings), task.model_options())
            schedule = steps, batch_size, learning_rate, freeze_norm, precision, seed
            recipe = Recipe(model, options, task, source, *schedule)
            machine.check(recipe)
            recipe.create_model(fresh=True)  # So that a wrong option leaves no folder behind.
            resume = runs.create(output, recipe)
            console().print(f"{resume}: {task.describe()}", soft_wrap=True)
        if prepare_only:
            return
        if devices > 1:  # Lightning starts the other processes with this command line.
            given_now = context.params | {"resume": resume, "device": chosen}
            sys.argv[1:] = ["train", *[f"--{n.replace('_', '-')}={given_now[n]}" for n in _MACHINE]]
        checkpoint = trainer.train(resume, machine, _options.track)
    if int(os.environ.get("LOCAL_RANK", 0)) == 0:
        console().print(f"Saved {checkpoint}", soft_wrap=True)
