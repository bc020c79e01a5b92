import dataclasses
import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from rich.table import Table
from rich.text import Text

from pyops import models
from pyops.cli import _options
from pyops.cli._console import console, user_errors
from pyops.cli._opening import Opened, open_model

_FOR_RESULTS = {"gt", "results", "iou_type", "max_detections", "curves", "as_json", "device"}


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _without_nan(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _table(rows: list[dict[str, Any]]) -> Table:
    def cell(value: Any) -> Text:
        return Text(
            "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
        )

    table = Table(box=None, pad_edge=False)
    for name in rows[0]:
        table.add_column(name, justify="left" if name == "name" else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row.values()))
    return table


def _print(facts: dict[str, Any]) -> None:
    if facts["classes"]:
        console().print(_table(facts["classes"]), "")
    if "baseline" in facts:
        rows = [
            {"name": name, facts["model"]: own, facts["baseline"]: facts["baseline_scores"][name]}
            for name, own in facts["scores"].items()
        ]
        console().print(_table(rows))
        console().print(f"\n{facts['items']} items; {facts['method']}.")
        return
    console().print(_table([{"name": name, "score": own} for name, own in facts["scores"].items()]))
    if ignored := facts.get("ignored_results"):
        console().print(f"\n{ignored} results have a category that the ground truth lacks.")


def _of_model(
    opened: Opened, place: tuple[str, str, str], align: Any, ignored: list[str] | None
) -> dict[str, Any]:
    from pyops.data.source import Source
    from pyops.tasks.base import Hints

    if align:
        opened.model.alignment = align
    source, hints = Source(*place), Hints(ignored=_options.ignored(ignored))
    task = opened.task.for_scoring(source, hints, _options.track)
    chosen = task.items(source)
    with torch.inference_mode():
        report = task.evaluate(opened.model, _options.track(chosen))
    return {"model": opened.name, "items": len(chosen), **dataclasses.asdict(report)}


def evaluate(
    context: typer.Context,
    checkpoint: Annotated[Path | None, _options.CHECKPOINT] = None,
    images: Annotated[Path | None, _options.IMAGES] = None,
    labels: Annotated[Path | None, _options.LABELS] = None,
    items: _options.Items = ":",
    settings: _options.Settings = None,
    proposals: _options.Proposals = None,
    depths: _options.Depths = None,
    ignore_label: _options.IgnoreLabel = None,
    align: Annotated[
        Literal["none", "scale", "scale_shift"] | None,
        typer.Option(help="What is fitted to each depth map. By default, what its loss left free."),
    ] = None,
    confusion_matrix: Annotated[
        Path | None, typer.Option(help="Draw a segmenter's confusion matrix in this new PNG file.")
    ] = None,
    device: _options.Device = None,
    gt: Annotated[
        Path | None, typer.Option(help="A COCO file, to score --results against.")
    ] = None,
    results: Annotated[Path | None, typer.Option(help="A file of COCO results.")] = None,
    iou_type: Literal["bbox", "segm", "keypoints", "panoptic"] | None = None,
    max_detections: Annotated[
        int | None, typer.Option(min=1, help="For each image and category. By default, COCO's.")
    ] = None,
    curves: Annotated[
        Path | None, typer.Option(help="Draw precision against recall in this new PNG file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a model beside a baseline, or a file of COCO results."""
    with user_errors():
        models.require_all()
        from pyops.cli import _scores
        from pyops.tasks import drawing

        if (picture := confusion_matrix or curves) and picture.exists():
            raise ValueError(f"{picture} is there already. Give a new name")
        for_model = set(_options.given(context)) - _FOR_RESULTS
        for_detections = max_detections or curves
        if checkpoint and images and labels and not (gt or results or iou_type or for_detections):
            place = str(images), str(labels), items
            facts = _of_model(open_model(checkpoint, context), place, align, ignore_label)
        elif gt and results and iou_type == "panoptic" and not (for_model or for_detections):
            facts = _scores.of_panoptic(gt, results)
        elif gt and results and iou_type and iou_type != "panoptic" and not for_model:
            facts = _scores.of_detections(gt, results, iou_type, max_detections)
        else:
            raise ValueError(
                "give a run with --images and --labels, or else --gt, --results and --iou-type, "
                "and no options that are for another kind of score"
            )

        facts = _without_nan(facts)
        if as_json:
            print(json.dumps(facts))
        else:
            _print(facts)
        if picture:
            picture.parent.mkdir(parents=True, exist_ok=True)
        if confusion_matrix:
            names = [row["name"] for row in facts["classes"]]
            drawing.save_confusion_matrix(facts["confusion_matrix"], names, confusion_matrix)
        if curves:
            drawing.save_curves(facts["curves"], curves)
