"""Scoring a model on a labelled dataset, or a file of results against its ground truth."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from pyops._extras import require
from pyops.data.coco import CocoFile, read_json, reading
from pyops.data.panoptic import PanopticFile
from pyops.metrics import PanopticQuality
from pyops.models.common import drawing
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.progress import track
from pyops.models.engine.opening import open_model

_PANOPTIC = [name + part for part in ("", "_things", "_stuff") for name in ("pq", "sq", "rq")]


def _require_new(picture: Path | str | None) -> None:
    if picture and Path(picture).exists():
        raise ValueError(f"{picture} is there already. Give a new name")


def _score_model(
    model: Path | str,
    images: Path | str,
    labels: Path | str,
    device: str | None,
    model_options: dict[str, Any] | None = None,
    align: str | None = None,
    confusion_matrix: Path | str | None = None,
    **dataset_options: Any,
) -> dict[str, Any]:
    _require_new(confusion_matrix)
    given = dataset_options | {"align": align, "confusion_matrix": confusion_matrix}
    name, network, task, data = open_model(model, model_options, device, given)
    if align:
        network.alignment = align  # type: ignore[assignment]
    samples = data.samples(DatasetOptions(str(images), str(labels), **dataset_options))
    with torch.inference_mode():
        report = task.evaluate(data, network, samples)
    if confusion_matrix and report.confusion_matrix:
        names = [row["name"] for row in report.classes]
        drawing.save_confusion_matrix(report.confusion_matrix, names, Path(confusion_matrix))
    return {"model": name, "items": len(samples), **dataclasses.asdict(report)}


def _score_detections(
    gt: Path,
    results: Path,
    iou_type: str,
    max_detections: int | None = None,
    curves: Path | str | None = None,
) -> dict[str, Any]:
    require("models", "hotcoco")
    from pyops.metrics._coco import Comparison

    _require_new(curves)
    if not isinstance(records := read_json(results), list):
        raise ValueError(f"{results} must be a list of COCO result records")
    comparison = Comparison(
        CocoFile.read(gt), records, iou_type, source=results, max_detections=max_detections
    )
    summary = comparison.summary()
    if curves:
        drawing.save_curves(summary.curves, Path(curves))
    scores = dict(zip(summary.names, summary.stats, strict=True)) | comparison.areas()
    return dataclasses.asdict(summary) | {"scores": scores}


def _score_panoptic(gt: Path, results: Path) -> dict[str, Any]:
    truth, predicted = PanopticFile.read(gt), PanopticFile.read(results)
    with reading(gt, "a category"):
        metric = PanopticQuality(truth.categories)
    for image_id in track(list(truth.annotations)):
        images = *predicted.image(image_id), *truth.image(image_id)
        with reading(results, f"the image {image_id!r}"):
            metric.update(*images)
    figures = metric.compute()
    scores = {name: float(figures[name]) for name in _PANOPTIC}
    rows = metric.rows(figures, truth.categories)
    return {"stats": list(scores.values()), "names": _PANOPTIC, "classes": rows, "scores": scores}


def evaluate(
    model: Path | str | None = None,
    images: Path | str | None = None,
    labels: Path | str | None = None,
    *,
    gt: Path | str | None = None,
    results: Path | str | None = None,
    iou_type: str | None = None,
    device: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Does what `pyops eval` does, and returns what it prints with `--json`.

    `options` are the command's, with underscores. `model_options` is a dict in place of `--set`.
    """
    for_detections = options.keys() & {"max_detections", "curves"}
    if model and images and labels and not (gt or results or iou_type or for_detections):
        return _score_model(model, images, labels, device, **options)
    if gt and results and iou_type and not (model or images or labels):
        if iou_type == "panoptic" and not options:
            return _score_panoptic(Path(gt), Path(results))
        if iou_type != "panoptic" and options.keys() == for_detections:
            return _score_detections(Path(gt), Path(results), iou_type, **options)
    raise ValueError(
        "give a run with --images and --labels, or else --gt, --results and --iou-type, "
        "and no options that are for another kind of score"
    )
