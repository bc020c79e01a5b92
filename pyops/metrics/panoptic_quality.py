"""Panoptic quality (Kirillov et al., 2019)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyops.metrics._base import BaseMetric
from pyops.ops._arguments import describe
from pyops.ops.confusion_matrix import confusion_matrix

Segments = Sequence[Mapping[str, Any]]


class PanopticQuality(BaseMetric):
    """Panoptic, segmentation and recognition quality, by the rules of COCO's panoptic task.

    A predicted segment that lies mostly on void, or on a crowd of its own category, is no error.

    Args:
        categories: The `"categories"` of a COCO panoptic file: dicts with `"id"` and `"isthing"`.
        **kwargs: The options of `torchmetrics.Metric`.
    """

    higher_is_better = True

    #: For each category: the sum of the matches' IoU, the matches, and the unmatched segments.
    sums: Tensor

    def __init__(self, categories: Segments, **kwargs: Any) -> None:
        category_ids = [category["id"] for category in categories]
        super().__init__(category_ids, **kwargs)
        #: Each category's column in `sums`, by id.
        self.places = {key: column for column, key in enumerate(category_ids)}
        self.is_thing = [bool(category["isthing"]) for category in categories]
        self.add_state("sums", torch.zeros(3, len(categories)).double(), dist_reduce_fx="sum")

    def _numbered(self, name: str, ids: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        """Each pixel's segment, counted from 1 with 0 for void, and each segment's column."""
        listed = [0, *[segment["id"] for segment in segments]]
        if len(set(listed)) < len(listed):
            raise ValueError(f"PanopticQuality: the ids of {name} must differ, and must not be 0")
        if unknown := [s["category_id"] for s in segments if s["category_id"] not in self.places]:
            raise ValueError(f"PanopticQuality: {name} has the unknown category {unknown[0]!r}")
        ids = ids.long().contiguous()
        sorted_ids, order = torch.tensor(listed, device=ids.device).sort()
        positions = torch.bucketize(ids, sorted_ids).clamp(max=len(segments))
        if (stray := ids[sorted_ids[positions] != ids]).numel():
            raise ValueError(f"PanopticQuality: {name} has the id {int(stray[0])}, with no segment")
        columns = [self.places[segment["category_id"]] for segment in segments]
        return order[positions], torch.tensor(columns, dtype=torch.int64, device="cpu")

    def update(
        self, preds: Tensor, pred_segments: Segments, target: Tensor, target_segments: Segments
    ) -> None:
        """Adds one image. An image that is added twice counts twice.

        Args:
            preds: Each pixel's predicted segment id, an integer `[H, W]` tensor. 0 is void.
            pred_segments: COCO's `segments_info` for `preds`: dicts with `"id"` and
                `"category_id"`.
            target: Each pixel's true segment id, in the same form as `preds`.
            target_segments: The `segments_info` for `target`. A segment may also have `"iscrowd"`.

        Raises:
            ValueError: If the maps are not integer tensors of one shape, or have an id with no
                segment. Also if a segment's id is 0 or repeated, or its category is unknown.
        """
        if preds.shape != target.shape or preds.is_floating_point() or target.is_floating_point():
            raise ValueError(
                "PanopticQuality: preds and target must be integer maps of one shape, "
                f"got {describe(preds)} and {describe(target)}"
            )
        pred_map, pred_classes = self._numbered("preds", preds, pred_segments)
        true_map, true_classes = self._numbered("target", target, target_segments)
        rows, columns = len(true_classes) + 1, len(pred_classes) + 1
        counts = confusion_matrix(pred_map, true_map, max(rows, columns))
        counts = counts[:rows, :columns].cpu().double()
        intersections, on_void = counts[1:, 1:], counts[0, 1:]
        true_areas, pred_areas = counts[1:].sum(dim=1), counts[:, 1:].sum(dim=0)
        is_crowd = torch.tensor(
            [bool(segment.get("iscrowd")) for segment in target_segments],
            dtype=torch.bool,
            device="cpu",
        )
        same_class = true_classes[:, None] == pred_classes

        ious = intersections / (true_areas[:, None] + pred_areas - on_void - intersections)
        matches = same_class & ~is_crowd[:, None] & (ious > 0.5)
        # A prediction that lies mostly on void, or on a crowd of its class, is no error.
        on_crowd = intersections.where(same_class & is_crowd[:, None], 0).sum(dim=0)
        is_counted = (pred_areas > 0) & (on_void + on_crowd <= pred_areas / 2)
        false_positives = is_counted & ~matches.any(dim=0)
        false_negatives = (true_areas > 0) & ~is_crowd & ~matches.any(dim=1)

        sums = counts.new_zeros(self.sums.shape)
        sums[0].index_add_(0, true_classes, ious.where(matches, 0).sum(dim=1))
        sums[1].index_add_(0, true_classes, matches.any(dim=1).double())
        sums[2].index_add_(0, true_classes, false_negatives.double())
        sums[2].index_add_(0, pred_classes, false_positives.double())
        self.sums = self.sums + sums.to(self.device)

    def compute(self) -> dict[str, Tensor]:
        """Scores all the images so far.

        Returns:
            A dict of tensors.

            - `"pq"`, `"sq"`, `"rq"`: means over the categories that occur.
            - The same names with `_things` and `_stuff`: means over those categories alone.
            - The same names with `_each`: a value for each category, or NaN if it never occurs.
        """
        iou_sums, matches, unmatched = self.sums
        denominator = matches + unmatched / 2
        per_class = {
            "pq": iou_sums / denominator,
            "sq": (iou_sums / matches.clamp(min=1)).where(denominator > 0, torch.nan),
            "rq": matches / denominator,
        }
        is_thing = torch.tensor(self.is_thing, dtype=torch.bool, device=self.device)
        scores: dict[str, Tensor] = {}
        for name, values in per_class.items():
            scores |= {
                name: values.nanmean(),
                f"{name}_things": values[is_thing].nanmean(),
                f"{name}_stuff": values[~is_thing].nanmean(),
                f"{name}_each": values,
            }
        return scores

    @staticmethod
    def rows(scores: dict[str, Tensor], categories: Segments) -> list[dict[str, Any]]:
        """Arranges the scores as a table, with a row for each category that occurs.

        Args:
            scores: The result of `compute`.
            categories: The categories that the metric was made with.

        Returns:
            Dicts with `"id"`, `"name"`, `"pq"`, `"sq"` and `"rq"`.
        """
        # Torchmetrics turns the vector of a single category into a scalar.
        pq, sq, rq = (scores[f"{name}_each"].reshape(-1).tolist() for name in ("pq", "sq", "rq"))
        names = [str(category.get("name", category["id"])) for category in categories]
        return [
            {"id": category["id"], "name": names[i], "pq": pq[i], "sq": sq[i], "rq": rq[i]}
            for i, category in enumerate(categories)
            if not math.isnan(rq[i])
        ]
