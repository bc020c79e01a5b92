"""Scoring COCO result records with hotcoco."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np

from pyops._collector import collector_paused
from pyops.io.classes import Id, natural_key
from pyops.io.coco import check_results, field_of
from pyops.io.dataset import Annotation, Dataset, Image
from pyops.io.source import with_items
from pyops.metrics.keypoints import keypoint_sigmas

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


class Comparison:
    """Result records and their ground truth, which has been checked for `iou_type`.

    `source` says where the records are from, for messages. `items` takes a part of the images.
    """

    @collector_paused()
    def __init__(
        self,
        truth: Dataset,
        records: Any,
        iou_type: str,
        *,
        source: Path | str = "the results",
        items: str = ":",
        max_detections: int | None = None,
    ) -> None:
        self.iou_type, self.max_detections = iou_type, max_detections
        results = check_results(records, truth, field_of(iou_type), source)
        if items != ":":
            truth = with_items(truth, items)
            image_ids = {image.id for image in truth.images}
            results = [result for result in results if result.image_id in image_ids]
        # Images, categories and objects are numbered anew, because files have text for ids.
        self.categories = list(truth.categories.values())
        #: By their numbers, the categories that can be scored, with their sigmas if keypoints are.
        self.sigmas: dict[int, tuple[float, ...]] = {}
        for number, category in enumerate(self.categories):
            if iou_type != "keypoints":
                self.sigmas[number] = ()
            elif count := len(category.keypoints):
                self.sigmas[number] = tuple(keypoint_sigmas(category.to_coco(), count))
        numbers = {self.categories[number].id: number for number in self.sigmas}
        images = sorted(truth.images, key=lambda image: natural_key(image.id))
        self.truth = _dataset(images, numbers, truth.annotations())
        self.found = _dataset(images, numbers, results)
        self.ignored_results = sum(result.category_id not in numbers for result in results)
        self.images = len(images)
        self.images_with_results = len({result.image_id for result in results})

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
                "id": self.categories[category_ids[k]].id,
                "name": self.categories[category_ids[k]].label,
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
    images: list[Image], categories: dict[Id, int], objects: Iterable[Annotation]
) -> hotcoco.COCO:
    """Of the objects whose categories have a number."""
    numbers = {image.id: number for number, image in enumerate(images)}
    sizes = [image.size or (0, 0) for image in images]
    records = []
    for number, own in enumerate(objects, 1):
        if own.category_id in categories:
            record = own.to_coco()
            record["id"] = number
            record["image_id"] = numbers[own.image_id]
            record["category_id"] = categories[own.category_id]
            records.append(record)
    return hotcoco.COCO(
        {
            "images": [{"id": n, "height": h, "width": w} for n, (h, w) in enumerate(sizes)],
            "annotations": records,
            "categories": [{"id": number, "name": str(number)} for number in categories.values()],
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
