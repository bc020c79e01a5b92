"""What `pyops eval` finds for a file of results."""

import dataclasses
from pathlib import Path
from typing import Any

from pyops._extras import require
from pyops.cli import _options
from pyops.data.coco import CocoFile, read_json, reading
from pyops.data.panoptic import PanopticFile
from pyops.metrics import PanopticQuality

_PANOPTIC = [name + part for part in ("", "_things", "_stuff") for name in ("pq", "sq", "rq")]


def of_detections(truth: Path, results: Path, iou_type: str, most: int | None) -> dict[str, Any]:
    require("models", "hotcoco")
    from pyops.metrics._coco import Comparison

    records = read_json(results)
    if not isinstance(records, list):
        raise ValueError(f"{results} must be a list of COCO result records")
    comparison = Comparison(
        CocoFile.read(truth), records, iou_type, source=results, max_detections=most
    )
    summary = comparison.summary()
    scores = dict(zip(summary.names, summary.stats, strict=True)) | comparison.areas()
    return dataclasses.asdict(summary) | {"scores": scores}


def of_panoptic(truth: Path, results: Path) -> dict[str, Any]:
    true, found = PanopticFile.read(truth), PanopticFile.read(results)
    with reading(truth, "a category"):
        metric = PanopticQuality(true.categories)
    for image_id in _options.track(list(true.annotations)):
        images = *found.image(image_id), *true.image(image_id)
        with reading(results, f"the image {image_id!r}"):
            metric.update(*images)
    figures = metric.compute()
    scores = {name: float(figures[name]) for name in _PANOPTIC}
    return {
        "stats": list(scores.values()),
        "names": _PANOPTIC,
        "classes": metric.rows(figures, true.categories),
        "scores": scores,
    }
