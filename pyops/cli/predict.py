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
    photos: Annotated[
        list[Path],
        typer.Argument(help="Photos, or folders of them. For sam_video, a video or its frames."),
    ],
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
        list[str] | None,
        typer.Option(help="One such box, or one to follow, as X1,Y1,X2,Y2. May be repeated."),
    ] = None,
    point: Annotated[
        list[str] | None,
        typer.Option(
            help="For sam: X,Y on the object. For sam_video, also X,Y,ID. May be repeated."
        ),
    ] = None,
    negative_point: Annotated[
        list[str] | None, typer.Option(help="The same, for a point beside the object.")
    ] = None,
    mask: Annotated[
        Path | None,
        typer.Option(
            help="A PNG file. For sam, an earlier mask. For sam_video, a value for each object."
        ),
    ] = None,
    prompt_frame: Annotated[
        int | None,
        typer.Option(help="For sam_video: the frame, counted from 0, that the prompts are on."),
    ] = None,
    frames: Annotated[
        str | None, typer.Option(help="For sam_video: the frames to take, as START:STOP.")
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="For clip: one of the labels. Must be repeated.")
    ] = None,
    output: _options.Output = Path("results"),
    device: _options.Device = None,
) -> None:
    """Run a model on photos or a video: overlays, maps and results.json.

    A photo or frame that cannot be read is named and passed over, and the exit status is then 1.
    """
    with user_errors():
        options = _options.given(context)
        for name in options.keys() & {"box", "point", "negative_point"}:
            options[name] = [text.split(",") for text in options[name]]
        results = models.predict(**options, log=partial(print_line, stderr=True))
    print_line(f"Saved {results.folder}")
    if results.errors:
        raise typer.Exit(1)
