"""The options that open a labelled dataset. Each is a field of `DatasetOptions`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pyops.cli import _options
from pyops.cli._console import user_errors


def _parse(
    images: Annotated[
        Path | None, typer.Option(help="The folder of photos, or a pattern such as 'data/*.png'.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="A COCO .json file, or the folder or pattern of the maps.")
    ] = None,
    items: Annotated[
        str | None, typer.Option(help="The photos to take, as START:STOP in natural order.")
    ] = None,
    class_names: Annotated[
        str | None,
        typer.Option(help="With commas: the labels' names in order, or a detector's categories."),
    ] = None,
    ignore_label: Annotated[
        list[str] | None, typer.Option(help="A label that is no class, or none. May be repeated.")
    ] = None,
    proposals: _options.Proposals = None,
    depths: _options.Depths = None,
) -> dict[str, Any]:
    try:
        ignored = [int(v) for v in ignore_label if v != "none"] if ignore_label else None
    except ValueError:
        message = f"--ignore-label must be a whole number or none, got {ignore_label}"
        raise ValueError(message) from None
    names = [name.strip() for name in class_names.split(",")] if class_names else None
    paths = {"images": images, "labels": labels, "proposals": proposals, "depths": depths}
    return paths | {"items": items, "class_names": names, "ignore_label": ignored}


def with_dataset_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `_parse`. Those that are given arrive as `dataset`."""
    added, signature = inspect.signature(_parse).parameters, inspect.signature(command)

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        with user_errors():
            parsed = _parse(**{name: arguments.pop(name) for name in added})
        command(dataset={k: v for k, v in parsed.items() if v is not None}, **arguments)

    context, _, first, *rest = signature.parameters.values()
    parameters = [context, first, *added.values(), *rest]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper
