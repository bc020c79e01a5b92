"""The options that open a labelled dataset. Each is a field of `DatasetOptions`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pyops.cli import _options


def _parse(
    images: Annotated[
        Path | None, typer.Option(help="The folder of photos, or a pattern such as 'data/*.png'.")
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(
            help="A COCO .json file, or the folder or pattern of maps, YOLO or VOC files. "
            "For clip, also COCO's captions, or a folder with each photo's captions as .txt."
        ),
    ] = None,
    items: Annotated[
        str | None, typer.Option(help="The photos to take, as START:STOP in natural order.")
    ] = None,
    class_names: Annotated[
        str | None,
        typer.Option(
            help="The labels' names in order, or a detector's categories, with commas. Or a file "
            "of names, perhaps with values or colours."
        ),
    ] = None,
    ignore_label: Annotated[
        list[str] | None,
        typer.Option(help="A value, name or #colour that is no class, or none. May be repeated."),
    ] = None,
    mask_threshold: Annotated[
        int | None, typer.Option(help="Make maps binary: values from this one up are the object.")
    ] = None,
    crowds: Annotated[
        Literal["objects", "ignore"] | None,
        typer.Option(help="Whether annotations with iscrowd are single objects, or are left out."),
    ] = None,
    exif: _options.Exif = None,
    proposals: _options.Proposals = None,
    depths: _options.Depths = None,
) -> dict[str, Any]:
    ignored = [_label(text) for text in ignore_label if text != "none"] if ignore_label else None
    paths = {"images": images, "labels": labels, "proposals": proposals, "depths": depths}
    choices = {"mask_threshold": mask_threshold, "crowds": crowds, "exif": exif}
    return paths | choices | {"items": items, "class_names": class_names, "ignore_label": ignored}


def _label(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def with_dataset_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `_parse`. Those that are given arrive as `dataset`."""
    added, signature = inspect.signature(_parse).parameters, inspect.signature(command)

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        parsed = _parse(**{name: arguments.pop(name) for name in added})
        command(dataset={k: v for k, v in parsed.items() if v is not None}, **arguments)

    context, _, first, *rest = signature.parameters.values()
    parameters = [context, first, *added.values(), *rest]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper
