from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pyops import models
from pyops.cli import _options
from pyops.cli._console import print_line, user_errors


def predict(
    context: typer.Context,
    model: Annotated[Path, _options.MODEL],
    photos: Annotated[list[Path], typer.Argument(help="Photos, or folders of them.")],
    model_options: _options.Settings = None,
    min_score: Annotated[
        float,
        typer.Option(min=0, max=1, help="Lower scores are not drawn, nor saved without --ids."),
    ] = 0.5,
    ids: Annotated[
        Path | None, typer.Option(help="A COCO file. The results get its ids, ready for scoring.")
    ] = None,
    exif: _options.Exif = None,
    proposals: _options.Proposals = None,
    depths: _options.Depths = None,
    boxes: Annotated[
        Path | None, typer.Option(help="A COCO file with the boxes to pose, segment or label.")
    ] = None,
    box: Annotated[
        list[str] | None, typer.Option(help="One such box, as X1,Y1,X2,Y2. May be repeated.")
    ] = None,
    point: Annotated[
        list[str] | None, typer.Option(help="For sam: X,Y on the object. May be repeated.")
    ] = None,
    negative_point: Annotated[
        list[str] | None, typer.Option(help="For sam: X,Y beside the object. May be repeated.")
    ] = None,
    mask: Annotated[
        Path | None, typer.Option(help="For sam: an earlier mask of the object, as a PNG file.")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="For clip: one of the labels. Must be repeated.")
    ] = None,
    output: _options.Output = Path("results"),
    device: _options.Device = None,
) -> None:
    """Run a model on photos: overlay pictures, maps and results.json.

    A photo that cannot be read is named and passed over, and the exit status is then 1.
    """
    with user_errors():
        options = _options.given(context)
        for name in options.keys() & {"box", "point", "negative_point"}:
            options[name] = [text.split(",") for text in options[name]]
        results = models.predict(**options, log=partial(print_line, stderr=True))
    print_line(f"Saved {results.folder}")
    if results.errors:
        raise typer.Exit(1)
