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
from pyops.metrics._coco_objects import detection, true_object
from pyops.metrics.keypoints import keypoint_sigmas

_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
_VOLUME_THRESHOLDS = [step / 10 for step in range(1, 10)]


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
    #: The images that were scored, and how many of them have a record.
    images: int
    images_with_results: int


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
        with reading(truth.path, "the file"):
            entries = sorted(
                (entry for entry in truth.entries if image_ids is None or entry.id in image_ids),
                key=lambda entry: entry.id,
            )
            annotations = [annotation for entry in entries for annotation in entry.annotations]
            if annotations and not any(annotation.get(field) for annotation in annotations):
                raise KeyError(field)
        #: The categories that can be scored, each with its sigmas if keypoints are.
        self.sigmas = (
            _sigmas_by_category(truth)
            if iou_type == "keypoints"
            else dict.fromkeys(truth.categories, ())
        )

        # Images and objects are numbered anew, because files have text ids and repeated ones.
        objects = []
        for number, entry in enumerate(entries):
            with reading(truth.path, f"an annotation of image {entry.id!r}"):
                for annotation in entry.annotations:
                    if (sigmas := self.sigmas.get(annotation["category_id"])) is None:
                        continue
                    if sigmas and annotation.get("keypoints"):
                        _check_keypoint_count(annotation, len(sigmas))
                    scored = true_object(annotation, iou_type, entry.size, len(sigmas))
                    objects.append(scored | {"image_id": number})

        images = {entry.id: (number, entry.size) for number, entry in enumerate(entries)}
        detections, index = [], 0
        try:
            for index, record in enumerate(records):  # noqa: B007
                if record["image_id"] not in images:
                    raise ValueError(
                        f"its image_id, {record['image_id']!r}, is not in {truth.path}"
                    )
                number, size = images[record["image_id"]]
                _check(record, field, size)
                if (sigmas := self.sigmas.get(record["category_id"])) is None:
                    continue
                if sigmas:
                    _check_keypoint_count(record, len(sigmas))
                detections.append(detection(record, iou_type, size) | {"image_id": number})
        except Exception:
            with reading(source, f"record {index}"):
                raise
        self.ignored_results = len(records) - len(detections)
        self.images = len(entries)
        self.images_with_results = len({record["image_id"] for record in records})

        sizes = [entry.size for entry in entries]
        with reading(truth.path, "the file"):
            self.truth = _dataset(sizes, truth.categories, objects)
        with reading(source, "a record"):
            self.found = _dataset(sizes, truth.categories, detections)

    def _matched(self, **params: Any) -> hotcoco.COCOeval:
        evaluation = hotcoco.COCOeval(self.truth, self.found, self.iou_type)
        if cap := self.max_detections:
            params["max_dets"] = [*[min(n, cap) for n in evaluation.params.max_dets[:-1]], cap]
        for name, value in params.items():
            setattr(evaluation.params, name, value)
        evaluation.evaluate()
        return evaluation

    def _evaluations(self) -> list[hotcoco.COCOeval]:
        """One for each set of sigmas, because an evaluation has only one."""
        groups = collections.defaultdict(list)
        for key in sorted(self.sigmas):
            groups[self.sigmas[key]].append(key)
        if not any(groups):
            return [self._matched()]
        return [
            self._matched(cat_ids=keys, kpt_oks_sigmas=list(sigmas))
            for sigmas, keys in groups.items()
        ]

    def summary(self) -> Summary:
        evaluations, tables = self._evaluations(), []
        for evaluation in evaluations:
            evaluation.accumulate()
            assert evaluation.eval is not None
            tables.append(evaluation.eval)
        # [threshold, recall, category, area, cap], and the same without the recall axis.
        precision = np.concatenate([table["precision"] for table in tables], axis=2)
        recall = np.concatenate([table["recall"] for table in tables], axis=1)
        category_ids = [key for evaluation in evaluations for key in evaluation.params.cat_ids]
        params, definitions = evaluations[0].params, evaluations[0].metric_defs()

        overall = precision[..., 0, -1]  # For objects of any area, and the highest cap.
        present = sorted(np.flatnonzero(overall[0, 0] >= 0), key=lambda k: category_ids[k])
        classes = [
            {
                "id": category_ids[k],
                "name": name_of(self.categories[category_ids[k]]),
                "ap": overall[..., k].mean(),
                "ap50": overall[0, :, k].mean(),
            }
            for k in present
        ]
        curves = {
            f"{threshold:.2f}": table[:, present].mean(axis=1).tolist()
            for threshold, table in zip(params.iou_thrs, overall, strict=True)
            if present
        }
        return Summary(
            stats=[_figure(entry, precision, recall, params) for entry in definitions],
            names=[entry["name"] for entry in definitions],
            classes=classes,
            curves=curves,
            ignored_results=self.ignored_results,
            images=self.images,
            images_with_results=self.images_with_results,
        )

    def areas(self) -> dict[str, float]:
        """AP^r or AP^b at an IoU of 0.5, and its mean over 0.1 to 0.9 (Hariharan et al., 2014).

        Each is the whole area under the interpolated curve, where COCO samples it 101 times.
        """
        if self.iou_type == "keypoints":
            return {}
        evaluation = self._matched(
            iou_thrs=_VOLUME_THRESHOLDS, area_rng=[[0, 1e10]], area_rng_lbl=["all"]
        )
        by_category = collections.defaultdict(list)
        for cell in filter(None, evaluation.eval_imgs):
            by_category[cell["category_id"]].append(cell)
        rows = [row for cells in by_category.values() if (row := _areas(cells))]
        mean = np.mean(rows, axis=0) if rows else np.full(len(_VOLUME_THRESHOLDS), -1.0)
        name = "ap_r" if self.iou_type == "segm" else "ap_b"
        return {name: float(mean[_VOLUME_THRESHOLDS.index(0.5)]), f"{name}_vol": float(mean.mean())}


def _dataset(
    sizes: list[tuple[int, int]], category_ids: Collection[int], objects: list[Record]
) -> hotcoco.COCO:
    return hotcoco.COCO(
        {
            "images": [{"id": n, "height": h, "width": w} for n, (h, w) in enumerate(sizes)],
            "annotations": [record | {"id": n} for n, record in enumerate(objects, 1)],
            "categories": [{"id": key, "name": str(key)} for key in category_ids],
        }
    )


def _figure(definition: Any, precision: np.ndarray, recall: np.ndarray, params: Any) -> float:
    """One entry of COCO's vector: a mean over the categories that have objects, or else -1."""
    area = params.area_rng_lbl.index(definition["area"])
    cap = params.max_dets.index(definition["max_det"])
    values = (precision if definition["ap"] else recall)[..., area, cap]
    if definition["iou_thr"] is not None:
        values = values[np.isclose(params.iou_thrs, definition["iou_thr"])]
    values = values[values >= 0]
    return float(values.mean()) if values.size else -1.0


def _sigmas_by_category(truth: CocoFile) -> dict[int, tuple[float, ...]]:
    """For the categories that have keypoints, whether they name them or only their objects do."""
    counts: dict[int, int] = {}
    for entry in truth.entries:
        for annotation in entry.annotations:
            if keypoints := annotation.get("keypoints"):
                counts.setdefault(annotation["category_id"], len(keypoints) // 3)
    sigmas = {}
    for key, category in truth.categories.items():
        if key in counts or category.get("keypoints"):
            with reading(truth.path, f"the category {name_of(category)!r}"):
                sigmas[key] = tuple(keypoint_sigmas(category, counts.get(key)))
    return sigmas


def _check_keypoint_count(record: Record, num_keypoints: int) -> None:
    if len(record["keypoints"]) != 3 * num_keypoints:
        raise ValueError(
            f"it has {len(record['keypoints'])} numbers for keypoints, and its category's "
            f"{num_keypoints} keypoints need {3 * num_keypoints}"
        )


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
            [np.array(cell[key], bool).reshape(len(_VOLUME_THRESHOLDS), -1) for cell in cells],
            axis=1,
        )
        for key in ("dtMatched", "dtIgnore")
    ]
    # The curve has a step for each object, so a sample in the middle of each is exact.
    recalls = (np.arange(count) + 0.5) / count
    return [
        hotcoco.metrics.average_precision(scores, hits, count, skipped, recalls)
        for hits, skipped in zip(matched, ignored, strict=True)
    ]
