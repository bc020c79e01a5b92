"""Scoring a model on a labelled dataset, or a file of results against its ground truth."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pyops._extras import require
from pyops.io import coco, panoptic, writing
from pyops.io.selection import summarise, with_crowds_settled
from pyops.io.source import Crowds
from pyops.io.text import read_json
from pyops.metrics import PanopticQuality
from pyops.models.common import drawing
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.progress import track
from pyops.models.engine.opening import open_model

_PANOPTIC = [name + part for part in ("", "_things", "_stuff") for name in ("pq", "sq", "rq")]


def _score_model(
    model: Path | str,
    images: Path | str,
    labels: Path | str,
    device: str | None,
    log: Callable[[str], None],
    model_options: dict[str, Any] | None = None,
    align: str | None = None,
    confusion_matrix: Path | str | None = None,
    **dataset_options: Any,
) -> dict[str, Any]:
    if confusion_matrix:
        writing.require_new(Path(confusion_matrix))
    given = dataset_options | {"align": align, "confusion_matrix": confusion_matrix}
    name, network, task, data = open_model(model, model_options, device, given)
    if align:
        network.alignment = align  # type: ignore[assignment]
    samples = data.samples(DatasetOptions(str(images), str(labels), **dataset_options))
    log(str(samples.summary))
    with torch.inference_mode():
        report = task.evaluate(data, network, samples)
    if confusion_matrix and report.confusion_matrix:
        names = [row["name"] for row in report.classes]
        drawing.save_confusion_matrix(report.confusion_matrix, names, Path(confusion_matrix))
    found = dataclasses.asdict(samples.summary)
    return {"model": name, "items": len(samples), **dataclasses.asdict(report), "data": found}


def _score_detections(
    gt: Path,
    results: Path,
    iou_type: str,
    log: Callable[[str], None],
    max_detections: int | None = None,
    curves: Path | str | None = None,
    crowds: Crowds | None = None,
) -> dict[str, Any]:
    require("models", "hotcoco")
    from pyops.metrics._coco import Comparison

    if curves:
        writing.require_new(Path(curves))
    truth = coco.read_coco(gt, [coco.field_of(iou_type)])
    truth = with_crowds_settled(truth, crowds or "ignore")
    comparison = Comparison(
        truth, read_json(results), iou_type, source=results, max_detections=max_detections
    )
    found = summarise(truth)
    log(str(found))
    summary = comparison.summary()
    if curves:
        drawing.save_curves(summary.curves, Path(curves))
    scores = dict(zip(summary.names, summary.stats, strict=True)) | comparison.areas()
    return dataclasses.asdict(summary) | {"scores": scores, "data": dataclasses.asdict(found)}


def _score_panoptic(gt: Path, results: Path, log: Callable[[str], None]) -> dict[str, Any]:
    truth = panoptic.read_panoptic(gt)
    predicted = panoptic.read_results(results, truth)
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
    log: Callable[[str], None] = print,
    **options: Any,
) -> dict[str, Any]:
    """Does what `pyops eval` does, and returns what it prints with `--json`.

    `options` are the command's, with underscores. `model_options` is a dict in place of `--set`.
    """
    for_detections = options.keys() & {"max_detections", "curves"}
    if model and images and labels and not (gt or results or iou_type or for_detections):
        return _score_model(model, images, labels, device, log, **options)
    if gt and results and iou_type and not (model or images or labels):
        if iou_type == "panoptic" and not options:
            return _score_panoptic(Path(gt), Path(results), log)
        if iou_type != "panoptic" and options.keys() - {"crowds"} == for_detections:
            return _score_detections(Path(gt), Path(results), iou_type, log, **options)
    raise ValueError(
        "give a run with --images and --labels, or else --gt, --results and --iou-type, "
        "and no options that are for another kind of score"
    )
