"""Panoptic quality (Kirillov et al., 2019)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from pyops.data.coco import name_of
from pyops.ops._arguments import describe
from pyops.ops.confusion_matrix import confusion_matrix

Segments = Sequence[Mapping[str, Any]]


class PanopticQuality(Metric):
    """PQ, SQ and RQ, by the rules of COCO's panoptic task.

    `compute()` has "pq", "sq" and "rq" as means over the categories that occur, each also with
    "_things" and "_stuff", and with "_each" for every category. One that never occurs is NaN.

    Args:
        categories: COCO's, each with an "id" and "isthing".
    """

    full_state_update = False
    is_differentiable = False
    higher_is_better = True

    #: For each category: the sum of the matches' IoU, the matches, and the segments with none.
    sums: Tensor

    def __init__(self, categories: Segments, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.places = {category["id"]: place for place, category in enumerate(categories)}
        self.is_thing = [bool(category["isthing"]) for category in categories]
        self.add_state("sums", torch.zeros(3, len(categories)).double(), dist_reduce_fx="sum")

    def _numbered(self, name: str, ids: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        """Each pixel's place in `segments` counted from 1, or 0, and each segment's category."""
        listed = [0, *[segment["id"] for segment in segments]]
        if len(set(listed)) < len(listed):
            raise ValueError(f"PanopticQuality: the ids of {name} must differ, and must not be 0")
        if unknown := [s["category_id"] for s in segments if s["category_id"] not in self.places]:
            raise ValueError(f"PanopticQuality: {name} has the unknown category {unknown[0]!r}")
        ranked, order = torch.tensor(listed, device=ids.device).sort()
        found = torch.bucketize(ids.long().contiguous(), ranked).clamp(max=len(segments))
        if (stray := ids.long()[ranked[found] != ids.long()]).numel():
            raise ValueError(f"PanopticQuality: {name} has the id {int(stray[0])}, with no segment")
        return order[found], torch.tensor([self.places[s["category_id"]] for s in segments]).long()

    def update(
        self, preds: Tensor, pred_segments: Segments, target: Tensor, target_segments: Segments
    ) -> None:
        """Adds one image: maps of segment ids, in which 0 is void, and COCO's `segments_info`."""
        if preds.shape != target.shape or preds.is_floating_point() or target.is_floating_point():
            raise ValueError(
                "PanopticQuality: preds and target must be integer maps of one shape, "
                f"got {describe(preds)} and {describe(target)}"
            )
        found, found_kinds = self._numbered("preds", preds, pred_segments)
        true, true_kinds = self._numbered("target", target, target_segments)
        rows, columns = len(true_kinds) + 1, len(found_kinds) + 1
        counts = confusion_matrix(found, true, max(rows, columns))[:rows, :columns].cpu().double()
        both, on_void = counts[1:, 1:], counts[0, 1:]
        true_areas, found_areas = counts[1:].sum(dim=1), counts[:, 1:].sum(dim=0)
        crowd = torch.tensor([bool(s.get("iscrowd")) for s in target_segments], dtype=torch.bool)
        alike = true_kinds[:, None] == found_kinds

        overlap = both / (true_areas[:, None] + found_areas - on_void - both)
        matches = alike & ~crowd[:, None] & (overlap > 0.5)
        # A prediction that lies mostly on void, or on a crowd of its kind, is no error.
        excused = on_void + (both * (alike & crowd[:, None])).sum(dim=0)
        false = ~matches.any(dim=0) & (excused <= found_areas / 2) & (found_areas > 0)
        missed = ~matches.any(dim=1) & ~crowd & (true_areas > 0)
        sums = torch.zeros(self.sums.shape, dtype=torch.float64)
        own = [overlap.where(matches, 0).sum(dim=1), matches.any(dim=1), missed]
        sums.index_add_(1, true_kinds, torch.stack(own))
        sums[2].index_add_(0, found_kinds, false.double())
        self.sums += sums.to(self.device)

    def compute(self) -> dict[str, Tensor]:
        overlap, matches, unmatched = self.sums
        total = matches + unmatched / 2
        segmented = (overlap / matches.clamp(min=1)).where(total > 0, torch.nan)
        things = torch.tensor(self.is_thing, dtype=torch.bool, device=self.device)
        scores: dict[str, Tensor] = {}
        for name, each in ("pq", overlap / total), ("sq", segmented), ("rq", matches / total):
            scores |= {
                name: each.nanmean(),
                f"{name}_things": each[things].nanmean(),
                f"{name}_stuff": each[~things].nanmean(),
                f"{name}_each": each,
            }
        return scores

    @staticmethod
    def rows(scores: dict[str, Tensor], categories: Segments) -> list[dict[str, Any]]:
        """From `compute()`: the id, name, PQ, SQ and RQ of each of its categories that occurs."""
        return [
            {"id": own["id"], "name": name_of(own)}
            | {name: float(scores[f"{name}_each"][place]) for name in ("pq", "sq", "rq")}
            for place, own in enumerate(categories)
            if scores["rq_each"][place] >= 0
        ]
