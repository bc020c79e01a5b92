"""Scoring a model on a labelled dataset, or a file of results against its ground truth."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pyops._extras import require
from pyops.io import coco, panoptic
from pyops.io.selection import summarise, with_crowds_settled
from pyops.io.source import Crowds, with_items
from pyops.io.text import read_json
from pyops.metrics import PanopticQuality
from pyops.models.common import charts
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.progress import Log, print_now, track
from pyops.models.common.task import without_augmentation
from pyops.models.engine.opening import open_model
from pyops.models.engine.sheet import draw_sheet, save_sheet

_PANOPTIC = [name + part for part in ("", "_things", "_stuff") for name in ("pq", "sq", "rq")]


def _score_model(
    model: Path | str,
    images: Path | str,
    labels: Path | str,
    device: str | None,
    log: Log,
    model_options: dict[str, Any] | None = None,
    align: str | None = None,
    confusion_matrix: Path | str | None = None,
    examples: Path | str | None = None,
    follow: Sequence[int | str] | None = None,
    prompt: str | None = None,
    **dataset_options: Any,
) -> dict[str, Any]:
    matrix_path = charts.new_chart_path(confusion_matrix) if confusion_matrix else None
    sheet_path = charts.new_picture_path(examples) if examples else None
    tracking = {"follow": follow, "prompt": prompt}
    given = dataset_options | tracking | {"align": align, "confusion_matrix": confusion_matrix}
    name, network, task, data, origin = open_model(model, model_options, device, given)
    if sheet_path and not data.crop:
        raise ValueError(f"--examples is for a training run, and {model} is not one")
    if align:
        network.alignment = align  # type: ignore[assignment]
    if chosen := {key: value for key, value in tracking.items() if value is not None}:
        data = dataclasses.replace(data, **chosen)
    samples = data.samples(DatasetOptions(str(images), str(labels), **dataset_options))
    log(str(samples.summary))
    if sheet_path:
        save_sheet(draw_sheet(without_augmentation(data), samples), sheet_path)
    with torch.inference_mode():
        report = task.evaluate(data, network, samples)
    if matrix_path and report.confusion_matrix:
        names = [row["name"] for row in report.classes]
        charts.save_confusion_matrix(report.confusion_matrix, names, matrix_path)
    facts = {"model": name, "items": len(samples), **dataclasses.asdict(report), "checkpoint": None}
    facts["data"] = dataclasses.asdict(samples.summary)
    if origin:
        log(str(origin))
        facts["checkpoint"] = dataclasses.asdict(origin)
    return facts


def _score_detections(
    gt: Path,
    results: Path,
    iou_type: str,
    log: Log,
    max_detections: int | None = None,
    curves: Path | str | None = None,
    crowds: Crowds | None = None,
    items: str = ":",
) -> dict[str, Any]:
    require("models", "hotcoco")
    from pyops.metrics._coco import Comparison

    curves_path = charts.new_chart_path(curves) if curves else None
    truth = coco.read_coco(gt, [coco.field_of(iou_type)])
    truth = with_crowds_settled(truth, crowds or "ignore")
    comparison = Comparison(
        truth,
        read_json(results),
        iou_type,
        source=results,
        items=items,
        max_detections=max_detections,
    )
    found = summarise(with_items(truth, items))
    log(str(found))
    summary = comparison.summary()
    if curves_path:
        charts.save_curves(summary.curves, curves_path)
    scores = dict(zip(summary.names, summary.stats, strict=True)) | comparison.areas()
    return dataclasses.asdict(summary) | {"scores": scores, "data": dataclasses.asdict(found)}


def _score_panoptic(gt: Path, results: Path, log: Log, items: str = ":") -> dict[str, Any]:
    truth = panoptic.read_panoptic(gt)
    predicted, truth = panoptic.read_results(results, truth, items), with_items(truth, items)
    categories = [category.to_coco() for category in truth.categories.values()]
    metric, found = PanopticQuality(categories), summarise(truth)
    log(str(found))
    for pair in track(list(zip(predicted.images, truth.images, strict=True))):
        metric.update(*panoptic.read_pair(*pair))
    figures = metric.compute()
    scores = {name: float(figures[name]) for name in _PANOPTIC}
    rows = metric.rows(figures, categories)
    facts = {"stats": list(scores.values()), "names": _PANOPTIC, "classes": rows, "scores": scores}
    return facts | {"data": dataclasses.asdict(found)}


def evaluate(
    model: Path | str | None = None,
    images: Path | str | None = None,
    labels: Path | str | None = None,
    *,
    gt: Path | str | None = None,
    results: Path | str | None = None,
    iou_type: str | None = None,
    device: str | None = None,
    log: Log = print_now,
    **options: Any,
) -> dict[str, Any]:
    """Scores a model on labelled photos, or a file of results, as `pyops eval` does.

    Give either `model`, `images` and `labels`, or `gt`, `results` and `iou_type`.

    Args:
        model: A run's folder, a checkpoint file, or the name of a model that needs no training.
        images: The folder of photos.
        labels: The file or folder of their labels.
        gt: A COCO annotation file.
        results: A file of COCO results, to score against `gt`.
        iou_type: What those results are: `"bbox"`, `"segm"`, `"keypoints"` or `"panoptic"`.
        device: `"cpu"`, `"cuda"` or a GPU such as `"cuda:1"`. The default is a GPU if there is one.
        log: A function that takes each line of progress that the command would print.
        **options: The command's other options, with underscores, such as `items` and
            `max_detections`. `model_options` is a dict, in place of `--set`.

    Returns:
        What the command prints with `--json`. `"scores"` has the figures by name.

    Raises:
        ValueError: If the arguments of the two forms are mixed, an option does not apply, or the
            data fails a check.
    """
    options = {key: value for key, value in options.items() if value is not None}
    for_detections = options.keys() & {"max_detections", "curves"}
    if model and images and labels and not (gt or results or iou_type or for_detections):
        return _score_model(model, images, labels, device, log, **options)
    if gt and results and iou_type and not (model or images or labels):
        if Path(gt).is_dir():
            raise ValueError(
                f"--gt must be a COCO file, and {gt} is a folder. For labels in another format, "
                "give a run with --images and --labels"
            )
        if iou_type == "panoptic" and options.keys() <= {"items"}:
            return _score_panoptic(Path(gt), Path(results), log, **options)
        if iou_type != "panoptic" and options.keys() - {"crowds", "items"} == for_detections:
            return _score_detections(Path(gt), Path(results), iou_type, log, **options)
    raise ValueError(
        "give a run with --images and --labels, or else --gt, --results and --iou-type, "
        "and no options that are for another kind of score"
    )
