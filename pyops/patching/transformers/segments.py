"""From the queries' masks and scores to label maps, by the rules of transformers' processors."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.ops._arguments import sum_dtype
from pyops.ops.mask_statistics import mask_statistics
from pyops.ops.merge_masks import merge_masks

Size = Sequence[int]
#: {"segmentation": a label map, "segments_info": a dict for each segment}.
Result = dict[str, Any]

# Stands for infinity, since the ops take only finite thresholds.
_HUGE = 1e30


class Queries(NamedTuple):
    """Some queries of one image."""

    masks: Tensor  # [N, h, w].
    scores: Tensor
    labels: Tensor

    def select(self, keep: Tensor) -> "Queries":
        rows = keep.nonzero()[:, 0]  # One wait for a GPU serves all three.
        return Queries(*[values[rows] for values in self])


class PanopticRule(NamedTuple):
    #: A pixel is in a query's own mask from this probability on.
    mask_threshold: float
    #: A query is kept if the pixels that it wins are more than this share of its own mask.
    min_share: float
    #: The queries of one of these classes share an id.
    fused_labels: Container[int] = ()


def to_device(
    values: Sequence[int], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Without waiting for the device, as `torch.tensor` would."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def rows_on_host(*columns: Tensor) -> list[list[float]]:
    """The rows of a table, in one wait for the device."""
    rows: list[list[float]] = torch.stack([column.double() for column in columns], dim=1).tolist()
    return rows


def just_below(threshold: float, masks: Tensor) -> float:
    """A value is above the result if it is at least `threshold`."""
    rounded = torch.tensor(threshold, dtype=sum_dtype(masks))
    return rounded.nextafter(rounded.new_tensor(-torch.inf)).item()


def probabilities(
    masks: Tensor, size: Size | None, layout: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """The sigmoid of [N, h, w] logits, after a resize if there is a `size`."""
    if size is None:
        return masks.sigmoid()
    return F.interpolate(masks[None].contiguous(memory_format=layout), size, mode="bilinear")[
        0
    ].sigmoid_()


def class_maps(class_logits: Tensor, masks: Tensor, size: Size | None) -> Tensor:
    """Each class's score at each pixel, [C, h, w], from one image's queries."""
    # On a CPU, torch resizes channels-last maps three times as fast.
    layout = torch.channels_last if masks.is_cpu else torch.contiguous_format
    levels = probabilities(masks, size, layout)
    maps = class_logits.softmax(-1)[:, :-1].T @ levels.flatten(1)
    return maps.unflatten(1, levels.shape[1:])


def best_classes(maps: Tensor, size: Size) -> Tensor:
    """Most of these maps are near 0 everywhere. Unlike `upsample_argmax`, merging skips those."""
    ones = maps.new_ones(len(maps))
    return merge_masks(maps, ones, size, _HUGE, activation="identity").indices


def confident_queries(class_logits: Tensor, masks: Tensor, threshold: float) -> Queries:
    """Those whose best class is not the last, which stands for no object."""
    scores, labels = class_logits.softmax(-1).max(-1)
    is_object = labels != class_logits.shape[-1] - 1
    return Queries(masks, scores, labels).select(is_object & (scores > threshold))


def best_pairs(class_logits: Tensor, masks: Tensor) -> Queries:
    """The best pairs of a query and a class: as many as there are queries."""
    all_scores = class_logits.softmax(-1)[:, :-1]
    count, classes = all_scores.shape
    scores, pairs = all_scores.flatten().topk(count, sorted=False)
    return Queries(masks[pairs // classes], scores, pairs % classes)


def no_segments(size: Size) -> Result:
    return {"segmentation": torch.full(tuple(size), -1.0), "segments_info": []}


def _relabelled(indices: Tensor, ids: Sequence[int], dtype: torch.dtype) -> Tensor:
    table = to_device(ids, indices.device, dtype)
    return table.index_select(0, indices.flatten()).view(indices.shape)


def detr_segments(
    queries: Queries,
    activate: Callable[[Tensor], Tensor],
    size: Size,
    rule: PanopticRule,
) -> Result:
    """The segments of DETR, MaskFormer and their successors. Pixels in no segment are 0.

    `activate` returns a new tensor. Its threshold applies after it is multiplied by the scores.
    """
    masks, scores, labels = queries
    bids = activate(masks).to(sum_dtype(masks)).mul_(scores[:, None, None])
    threshold = just_below(rule.mask_threshold, bids)
    merged = merge_masks(bids, torch.ones_like(scores), size, threshold, activation="identity")
    del bids

    ids, segments, fused_ids, last_id = [], [], dict[int, int](), 0
    rows = rows_on_host(scores, labels, merged.areas, merged.won_areas / merged.areas)
    for score, value, area, share in rows:
        if not (area > 0 and share > max(rule.min_share, 0)):
            ids.append(0)
            continue
        # As in the library, the count goes on from a fused segment's id, so ids can repeat.
        label = int(value)
        last_id = fused_ids.get(label, last_id + 1)
        is_fused = label in rule.fused_labels
        if is_fused:
            fused_ids[label] = last_id
        ids.append(last_id)
        segments.append(
            {"id": last_id, "label_id": label, "was_fused": is_fused, "score": round(score, 6)}
        )
    segmentation = _relabelled(merged.indices, ids, torch.int32)
    return {"segmentation": segmentation, "segments_info": segments}


def eomt_segments(
    queries: Queries,
    size: Size,
    rule: PanopticRule,
    **padding: Any,
) -> Result:
    """EoMT's segments, which keep only those pixels that are in their own mask. The rest are -1."""
    masks, scores, labels = queries
    level = rule.mask_threshold
    logit = math.log(level / (1 - level)) if level > 0 else -_HUGE
    merged = merge_masks(masks, scores, size, just_below(logit, masks), **padding)

    ids, segments, stuff_ids = [], list[dict[str, Any]](), dict[int, int]()
    rows = rows_on_host(scores, labels, merged.won_inside_areas, merged.won_areas / merged.areas)
    for score, value, area, share in rows:
        label = int(value)
        if not (area > 0 and share > rule.min_share):
            ids.append(-1)
        elif label in stuff_ids:
            ids.append(stuff_ids[label])
        else:
            ids.append(len(segments))
            segments.append({"id": ids[-1], "label_id": label, "score": round(score, 6)})
            if label in rule.fused_labels:
                stuff_ids[label] = ids[-1]
    segmentation = _relabelled(merged.indices, ids, torch.int64).masked_fill_(~merged.inside, -1)
    return {"segmentation": segmentation, "segments_info": segments}


def instances(
    queries: Queries,
    size: Size,
    threshold: float,
    is_visible: Callable[[Tensor], Tensor] | None = None,
    **padding: Any,
) -> tuple[Tensor, list[dict[str, Any]]]:
    """The masks and records of the queries whose score, times their mask's, reaches `threshold`.

    Empty masks are left out, and so are those for which `is_visible` gives False.
    """
    # A mask's score is at most 1, so the others need not be measured.
    masks, scores, labels = queries.select(queries.scores.double() >= threshold)
    areas, _, mask_scores, _ = mask_statistics(masks, size, **padding)
    scores = scores * (mask_scores * areas / (areas + 1e-6))
    has_pixels = areas > 0 if is_visible is None else is_visible(masks)

    kept, segments = [], list[dict[str, Any]]()
    for row, (score, label, is_set) in enumerate(rows_on_host(scores, labels, has_pixels)):
        if is_set and score >= threshold:
            kept.append(row)
            segments.append({"id": len(segments), "label_id": int(label), "score": round(score, 6)})
    return masks[to_device(kept, masks.device)], segments


def painted(masks: Tensor, size: Size, **padding: Any) -> Tensor:
    """A floating map of the last mask that is set at each pixel, or -1."""
    order = torch.arange(1.0, len(masks) + 1, dtype=torch.float32, device=masks.device)
    merged = merge_masks(masks, order, size, activation="step", **padding)
    return merged.indices.to(torch.get_default_dtype()).masked_fill_(~merged.inside, -1)


def runs_of_each_id(segmentation: Tensor) -> list[list[int]]:
    """For `return_coco_annotation`: each run's start, counted from 1 along the rows, and length."""
    ids, lengths = segmentation.cpu().flatten().unique_consecutive(return_counts=True)
    runs = torch.stack([lengths.cumsum(0) - lengths + 1, lengths], dim=1)
    return [runs[ids == value].flatten().tolist() for value in ids.unique()]
