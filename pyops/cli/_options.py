"""The options that several commands take."""

import ast
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default, a GPU if there is one.")]
MODEL = typer.Argument(
    help="A run's folder, a checkpoint file, or the name of a model that needs no training."
)
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", help="An option of the model, as KEY=VALUE. May be repeated."),
]
Output = Annotated[Path, typer.Option(help="Each call gets a new folder in here.")]
Depths = Annotated[
    Path | None, typer.Option(help="For linemod: the folder or pattern of depth maps, in mm.")
]
Exif = Annotated[
    Literal["apply", "ignore"] | None,
    typer.Option(help="Whether labels are for photos as EXIF tags turn them, or as stored."),
]
Proposals = Annotated[
    str | None, typer.Option(help="For fast_rcnn, rcnn and sds: selective_search, or a JSON file.")
]


def _parse_setting(pair: str) -> tuple[str, Any]:
    key, equals, text = pair.partition("=")
    if not equals:
        raise ValueError(f"--set must be KEY=VALUE, got {pair!r}")
    try:
        value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, TypeError, SyntaxError):
        return key, text
    return key, text if isinstance(value, dict) else value  # The template {} is text.


def given(context: typer.Context) -> dict[str, Any]:
    """The arguments on the command line, as keywords of the function that does the work."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    found = {k: context.params[k] for k, s in sources.items() if s and s.name != "DEFAULT"}
    if "model_options" in found:
        found["model_options"] = dict(map(_parse_setting, found["model_options"]))
    return found
