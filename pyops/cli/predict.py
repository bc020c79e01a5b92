import json
import math
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

from pyops import _files, models
from pyops.cli import _options
from pyops.cli._console import console, user_errors
from pyops.cli._opening import open_model


def _rows(option: str, form: str, texts: list[str] | None) -> list[list[float]]:
    rows = []
    for text in texts or ():
        try:
            pairs = zip(text.split(","), form.split(","), strict=True)
            rows.append([float(part) for part, _ in pairs])
        except ValueError:
            raise ValueError(f"{option} must be {form}, got {text!r}") from None
        if not all(map(math.isfinite, rows[-1])):
            raise ValueError(f"{option} must be finite, got {text!r}")
    return rows


def _boxes(texts: list[str] | None) -> Tensor | None:
    rows = _rows("--box", "X1,Y1,X2,Y2", texts)
    if wrong := [row for row in rows if row[2] <= row[0] or row[3] <= row[1]]:
        raise ValueError(f"--box must be X1,Y1,X2,Y2, with X1 < X2 and Y1 < Y2, got {wrong[0]}")
    return torch.tensor(rows) if rows else None


def _points(positive: list[str] | None, negative: list[str] | None) -> Tensor | None:
    rows = [[*row, 1] for row in _rows("--point", "X,Y", positive)]
    rows += [[*row, 0] for row in _rows("--negative-point", "X,Y", negative)]
    return torch.tensor(rows) if rows else None


def predict(
    context: typer.Context,
    checkpoint: Annotated[Path, _options.CHECKPOINT],
    photos: Annotated[list[Path], typer.Argument(help="Photos, or folders of them.")],
    settings: _options.Settings = None,
    min_score: Annotated[
        float, typer.Option(min=0, max=1, help="A detector's lower scores are left out.")
    ] = 0.5,
    ids: Annotated[
        Path | None, typer.Option(help="A COCO file, whose image_id each record then has.")
    ] = None,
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
    output: Annotated[Path, typer.Option(help="The results get a new folder in here.")] = Path(
        "results"
    ),
    device: _options.Device = None,
) -> None:
    """Run a model on photos: overlay pictures, maps and results.json.

    A photo that cannot be read is named and passed over, and the exit status is then 1.
    """
    failed = 0
    with user_errors():
        models.require_all()
        from pyops.tasks.base import Prompts
        from pyops.tasks.results import Writer, places

        if boxes and (box or ids):
            raise ValueError("--boxes gives the boxes and the ids, so leave out --box and --ids")
        prompts = Prompts(_boxes(box), _points(point, negative_point), mask, text or (), min_score)
        name, model, task = open_model(checkpoint, context, prompts)
        chosen = places(task.inputs(photos))
        folder = next(_files.numbered(output, name))
        writer = Writer(model, task, prompts, boxes, ids, folder)
        folder.mkdir(parents=True)
        records = []
        try:
            for photo, place in _options.track(list(chosen.items())):
                try:
                    records += writer.write(photo, place)
                except ValueError as error:
                    failed += 1
                    console(stderr=True).print(f"error: {error}", soft_wrap=True)
        finally:  # An interrupted run keeps what it found.
            for file_name, content in writer.files(records).items():
                with _files.replacing(folder / file_name) as file:
                    file.write(json.dumps(content).encode())
            console().print(f"Saved {folder}", soft_wrap=True)
    if failed:
        raise typer.Exit(1)
