import json
import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.table import Table
from rich.text import Text

from pyops import models
from pyops.cli import _options
from pyops.cli._console import console, print_line, user_errors
from pyops.cli._dataset import with_dataset_options


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _table(rows: list[dict[str, Any]]) -> Table:
    def cell(value: Any) -> Text:
        text = f"{value:.3f}" if isinstance(value, float) else str(value)
        return Text("-" if value is None else text)

    table = Table(box=None, pad_edge=False)
    for name in rows[0]:
        table.add_column(name, justify="left" if name == "name" else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row.values()))
    return table


def _print_coverage(with_results: int, images: int) -> None:
    print_line(f"\n{with_results} of {images} images have results.")
    if with_results < images:
        print_line(
            "The objects on the others count as missed. --items scores a part of the images."
        )


def _print(facts: dict[str, Any]) -> None:
    if facts["classes"]:
        console().print(_table(facts["classes"]), "")
    if "baseline" in facts:
        rows = [
            {"name": name, facts["model"]: score, facts["baseline"]: facts["baseline_scores"][name]}
            for name, score in facts["scores"].items()
        ]
        console().print(_table(rows))
        items = "1 item" if facts["items"] == 1 else f"{facts['items']} items"
        console().print(f"\n{items}; {facts['method']}.")
        return
    rows = [{"name": name, "score": score} for name, score in facts["scores"].items()]
    console().print(_table(rows))
    if "images" in facts:
        _print_coverage(facts["images_with_results"], facts["images"])
    if ignored := facts.get("ignored_results"):
        console().print(f"{ignored} results have a category that the ground truth lacks.")


@with_dataset_options
def evaluate(
    context: typer.Context,
    dataset: dict[str, Any],
    model: Annotated[Path | None, _options.MODEL] = None,
    model_options: _options.Settings = None,
    align: Annotated[
        Literal["none", "scale", "scale_shift"] | None,
        typer.Option(help="What is fitted to each depth map. The default suits the loss."),
    ] = None,
    confusion_matrix: Annotated[
        Path | None, typer.Option(help="Draw a segmenter's confusion matrix in this new PNG file.")
    ] = None,
    examples: Annotated[
        Path | None, typer.Option(help="Draw some photos with their labels in this new PNG file.")
    ] = None,
    follow: Annotated[
        list[str] | None,
        typer.Option(help="For sam_video: a label's value, name or #colour. May be repeated."),
    ] = None,
    prompt: Annotated[
        Literal["box", "point", "mask"] | None,
        typer.Option(help="For sam_video: what it gets of each first mask. By default, the box."),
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
        options = _options.given(context) | dataset
        options.pop("as_json", None)
        log = partial(print_line, stderr=as_json)
        facts = _without_nan(models.evaluate(**options, log=log))
    if as_json:
        print(json.dumps(facts))
    else:
        _print(facts)
