"""The options that several commands take."""

import ast
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import rich.progress
import torch
import typer

from pyops import models
from pyops._libraries import CUDA_PROBLEM
from pyops.cli._console import console

Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default, a GPU if there is one.")]
CHECKPOINT = typer.Argument(
    help="A run's folder, a checkpoint file, or the name of a model that needs no training."
)
IMAGES = typer.Option(help="The folder of photos, or a pattern such as 'data/*.color.png'.")
LABELS = typer.Option(help="A COCO .json file, or the folder or pattern of the maps.")
Items = Annotated[str, typer.Option(help="The photos to take, as START:STOP in natural order.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", help="An option of the model, as KEY=VALUE. May be repeated."),
]
Depths = Annotated[
    Path | None, typer.Option(help="For linemod: the folder or pattern of depth maps, in mm.")
]
IgnoreLabel = Annotated[
    list[str] | None, typer.Option(help="A label that is no class, or none. May be repeated.")
]
Proposals = Annotated[
    str | None,
    typer.Option(help="For fast_rcnn, rcnn and sds: selective_search, or a JSON file."),
]


def current_device(name: str | None) -> torch.device:
    """The device, made current."""
    usable = ["cpu"]
    if not CUDA_PROBLEM and torch.cuda.is_available():
        usable = ["cuda", *[f"cuda:{i}" for i in range(torch.cuda.device_count())], "cpu"]
    if name is not None and name not in usable:
        raise ValueError(f"--device must be one of {usable} here, got {name!r}; see `pyops info`")
    device = torch.device(name or usable[0])
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def track(items: Sequence[Any]) -> Iterable[Any]:
    status = console(stderr=True)
    return rich.progress.track(
        items, "", console=status, transient=True, disable=not status.is_terminal
    )


def given(context: typer.Context) -> list[str]:
    """The options on the command line."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return [name for name, source in sources.items() if source and source.name != "DEFAULT"]


def refuse(model: str, given: list[str], useless: Collection[str]) -> None:
    if name := next((name for name in given if name in useless), None):
        raise ValueError(f"{model} has no use for --{name.replace('_', '-')}")


def require_use(model: str, given: list[str]) -> None:
    """Refuses the options that are for other kinds of model."""
    from pyops.tasks import TASKS

    kind = models.model_class(model)
    special = {name for task in TASKS.values() for name in task.options}
    special |= set() if kind.takes_proposals else {"proposals"}
    refuse(model, given, special - set(TASKS[kind.task].options))


def settings(pairs: list[str] | None) -> dict[str, Any]:
    """What --set says."""
    found = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"--set must be KEY=VALUE, got {pair!r}")
        try:
            found[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, TypeError, SyntaxError):
            found[key] = text
    return found


def ignored(labels: list[str] | None) -> list[int] | None:
    try:
        return [int(label) for label in labels if label != "none"] if labels else None
    except ValueError:
        raise ValueError(f"--ignore-label must be a whole number or none, got {labels}") from None
