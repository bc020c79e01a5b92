"""Checking COCO result records, and scoring them with hotcoco."""

import collections
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np

from pyops.data.coco import CocoFile, Record, name_of, reading

_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
_VOLUME = [step / 10 for step in range(1, 10)]


@dataclass(frozen=True)
class Summary:
    """COCO's figures. As in its own tools, one that has no objects to go by is -1."""

    #: COCO's vector, and the name of each entry.
    stats: list[float]
    names: list[str]
    #: For each category that has objects: "id", "name", "ap" and "ap50".
    classes: list[dict[str, Any]]
    #: By threshold, the mean precision at recalls of 0, 0.01 and so on to 1.
    curves: dict[str, list[float]]
    #: The records whose category the ground truth lacks.
    ignored_results: int


def check_type(iou_type: str) -> str:
    if iou_type not in _FIELDS:
        raise ValueError(f"iou_type must be 'bbox', 'segm' or 'keypoints', got {iou_type!r}")
    return _FIELDS[iou_type]


class Comparison:
    """Result records and their ground truth, on `image_ids` or else on all its images.

    `source` says where the records are from, for messages.
    """

    def __init__(
        self,
        truth: CocoFile,
        records: Sequence[Record],
        iou_type: str,
        *,
        source: Path | str = "the results",
        image_ids: Collection[Any] | None = None,
        max_detections: int | None = None,
    ) -> None:
        self.iou_type, self.max_detections = iou_type, max_detections
        self.categories = truth.categories
        field = check_type(iou_type)
        # Ids are given anew, because files have text ones, and ones that are used twice.
        with reading(truth.path, "the file"):
            entries = sorted(
                (e for e in truth.entries if image_ids is None or e.id in image_ids),
                key=lambda e: e.id,
            )
            objects = [(n, own) for n, entry in enumerate(entries) for own in entry.annotations]
            if objects and not any(own.get(field) for _, own in objects):
                raise KeyError(field)
            self.truth = hotcoco.COCO(
                {
                    "images": [
                        {"id": n, "height": e.size[0], "width": e.size[1]}
                        for n, e in enumerate(entries)
                    ],
                    "annotations": [
                        own | {"id": i, "image_id": n} for i, (n, own) in enumerate(objects, 1)
                    ],
                    "categories": [{"id": key, "name": str(key)} for key in truth.categories],
                }
            )

        places, known, index = {e.id: (n, e.size) for n, e in enumerate(entries)}, [], 0
        try:
            for index, record in enumerate(records):  # noqa: B007
                if record["image_id"] not in places:
                    raise ValueError(
                        f"its image_id, {record['image_id']!r}, is not in {truth.path}"
                    )
                number, size = places[record["image_id"]]
                _check(record, field, size)
                if record["category_id"] in truth.categories:
                    known.append(record | {"image_id": number})
        except Exception:
            with reading(source, f"record {index}"):
                raise
        self.ignored_results = len(records) - len(known)
        with reading(source, "a record"):
            self.found = self.truth.load_res(known)

    def _matched(self, **params: Any) -> hotcoco.COCOeval:
        evaluation = hotcoco.COCOeval(self.truth, self.found, self.iou_type)
        if most := self.max_detections:
            params["max_dets"] = [*[min(n, most) for n in evaluation.params.max_dets[:-1]], most]
        for name, value in params.items():
            setattr(evaluation.params, name, value)
        evaluation.evaluate()
        return evaluation

    def summary(self) -> Summary:
        sigmas = [own["sigmas"] for own in self.categories.values() if "sigmas" in own]
        evaluation = self._matched(**({"kpt_oks_sigmas": sigmas[0]} if sigmas else {}))
        evaluation.accumulate()
        evaluation.summary_lines()
        assert evaluation.eval is not None
        precision = evaluation.eval["precision"][..., 0, -1]  # [threshold, recall, category]
        present = np.flatnonzero(precision[0, 0] >= 0)
        classes = [
            {
                "id": (key := evaluation.params.cat_ids[k]),
                "name": name_of(self.categories[key]),
                "ap": precision[..., k].mean(),
                "ap50": precision[0, :, k].mean(),
            }
            for k in present
        ]
        curves = {
            f"{threshold:.2f}": own[:, present].mean(axis=1).tolist()
            for threshold, own in zip(evaluation.params.iou_thrs, precision, strict=True)
            if len(present)
        }
        stats = list(map(float, evaluation.stats))
        return Summary(stats, evaluation.metric_keys(), classes, curves, self.ignored_results)

    def areas(self) -> dict[str, float]:
        """AP^r or AP^b at an IoU of 0.5, and its mean over 0.1 to 0.9 (Hariharan et al., 2014).

        Each is the whole area under the interpolated curve, where COCO samples it 101 times.
        """
        if self.iou_type == "keypoints":
            return {}
        evaluation = self._matched(iou_thrs=_VOLUME, area_rng=[[0, 1e10]], area_rng_lbl=["all"])
        by_category = collections.defaultdict(list)
        for cell in filter(None, evaluation.eval_imgs):
            by_category[cell["category_id"]].append(cell)
        rows = [row for cells in by_category.values() if (row := _areas(cells))]
        mean = np.mean(rows, axis=0) if rows else np.full(len(_VOLUME), -1.0)
        name = "ap_r" if self.iou_type == "segm" else "ap_b"
        return {name: float(mean[_VOLUME.index(0.5)]), f"{name}_vol": float(mean.mean())}


def _check(record: Record, field: str, size: tuple[int, int]) -> None:
    """For what hotcoco would take, and score as if it were meant."""
    value = (
        record[field] if field != "bbox" or "segmentation" not in record else record.get(field, ())
    )
    if math.isnan(record["score"]):
        raise ValueError("its score is NaN")
    if isinstance(value, dict) and tuple(value["size"]) != size:
        raise ValueError(f"its mask's size is {value['size']}, and its image's {list(size)}")
    if field != "segmentation" and not all(map(math.isfinite, value)):
        raise ValueError(f"its {field} must be finite")


def _areas(cells: list[dict[str, Any]]) -> list[float]:
    """One category's area at each threshold, or nothing if it has no objects."""
    count = sum(not ignored for cell in cells for ignored in cell["gtIgnore"])
    if count == 0:
        return []
    scores = np.concatenate([cell["dtScores"] for cell in cells])
    matched, ignored = [
        np.concatenate(
            [np.array(cell[key], bool).reshape(len(_VOLUME), -1) for cell in cells], axis=1
        )
        for key in ("dtMatched", "dtIgnore")
    ]
    # The curve has a step for each object, so a sample in the middle of each is exact.
    recalls = (np.arange(count) + 0.5) / count
    return [
        hotcoco.metrics.average_precision(scores, hits, count, skipped, recalls)
        for hits, skipped in zip(matched, ignored, strict=True)
    ]
