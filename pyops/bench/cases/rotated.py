"""The IoU and non-maximum suppression of rotated boxes."""

import math
from functools import partial

import torch
import torchvision
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import (
    COMPILED,
    OURS,
    PLAIN,
    Agreement,
    Case,
    Lazy,
    Workload,
    compiled,
    within,
)
from pyops.bench.cases import _inputs
from pyops.bench.style import USUAL, Function, Style
from pyops.ops.rotated_iou import Overlap
from pyops.reference.rotated import suppress

_SIDE = 1024
#: A detector's candidates gather round objects, this many for each.
_CANDIDATES = 20
_HAS_TORCHVISION = hasattr(torch.ops.torchvision, "box_iou_rotated")


def aerial_boxes(count: int, longest: float, clustered: bool) -> Tensor:
    """[count, 5] boxes at any angle, up to three times as long as wide, on an aerial photo."""
    if clustered:
        objects = aerial_boxes(math.ceil(count / _CANDIDATES), longest, False)
        boxes = objects[torch.randint(len(objects), (count,))]
        spread = torch.cat([boxes[:, [3, 3, 2, 3]], torch.ones(count, 1)], dim=1)
        return boxes + (torch.rand(count, 5) - 0.5) * 0.4 * spread
    length = longest * torch.empty(count).uniform_(0.15, 1)
    width = length / torch.empty(count).uniform_(1, 3)
    angle = math.pi * torch.rand(count)
    return torch.stack([*torch.rand(2, count) * _SIDE, length, width, angle], dim=1)


def _torchvision_iou(a: Tensor, b: Tensor) -> Tensor:
    """Its angles are in degrees, and turn the other way."""
    a, b = [torch.cat([boxes[:, :4], -boxes[:, 4:].rad2deg()], dim=1) for boxes in (a, b)]
    return torchvision.ops.box_iou(a, b, fmt="cxcywhr")


def _widened(peer: Function, style: Style) -> Function:
    return (lambda a, b: peer(a.float(), b.float())) if style.is_16_bit else peer


def overlaps(
    device: torch.device,
    style: Style = USUAL,
    *,
    counts: tuple[int, int] = (2000, 2000),
    longest: float = 200,
    overlap: Overlap = "exact",
) -> Workload:
    a, b = [style.place(aerial_boxes(count, longest, False), device) for count in counts]
    functions: dict[str, Function] = {OURS: partial(pyops.box_iou_rotated, overlap=overlap)}
    if overlap == "probiou":
        plain = partial(reference.box_iou_rotated, overlap=overlap)
        functions |= style.torch_peers(_widened(plain, style))
    elif _HAS_TORCHVISION:
        functions["torchvision"] = style.uncompiled(_widened(_torchvision_iou, style))
    written = math.prod(counts) * max(style.dtype.itemsize, 4)

    def compare(ours: Tensor, theirs: Tensor) -> Agreement:
        """An IoU's scale is 1, even where every pair is far apart."""
        return within(1e-3)(ours + 1, theirs + 1)

    return Workload.of(style.calls(functions, a, b), written, compare)


def _same_boxes(ours: Tensor, theirs: Tensor) -> Agreement:
    """Rounding can carry an IoU over the threshold."""
    differing = len(set(ours.tolist()) ^ set(theirs.tolist()))
    return Agreement(differing <= len(theirs) / 500, f"{differing} of {len(theirs)} boxes differ")


def _is_unbeaten(ranked: Tensor, threshold: float) -> Tensor:
    """Fast NMS with ProbIoU, as Ultralytics defines it. A compiler can fuse all of this."""
    iou = reference.box_iou_rotated(ranked, ranked, overlap="probiou")
    return ~(iou > threshold).triu(1).any(0)


def suppression(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 4000,
    longest: float = 200,
    threshold: float = 0.7,
    clustered: bool = True,
    overlap: Overlap = "exact",
) -> Workload:
    """Greedy with the exact overlap, and not greedy with ProbIoU, as the peers have them."""
    boxes = style.place(aerial_boxes(count, longest, clustered), device)
    scores = _inputs.beside(torch.randperm(count) / count, boxes)
    greedy = overlap == "exact"
    ours = partial(pyops.nms_rotated, iou_threshold=threshold, overlap=overlap, greedy=greedy)
    calls = style.calls({OURS: ours}, boxes, scores)
    wide = boxes.to(scores.dtype)

    def fast_nms(is_unbeaten: Function) -> Tensor:
        order = scores.argsort(descending=True)
        return order[is_unbeaten(wide[order], threshold)]

    if not greedy:
        calls[PLAIN] = partial(fast_nms, _is_unbeaten)
        calls[COMPILED] = Lazy(fast_nms, compiled(_is_unbeaten))
    elif _HAS_TORCHVISION:
        calls["torchvision"] = lambda: suppress(
            _torchvision_iou(wide, wide) > threshold, scores, greedy=True
        )
    return Workload.of(calls, None, _same_boxes)


CASES = (
    Case("box_iou_rotated", "2,000 by 2,000 boxes", overlaps),
    Case(
        "box_iou_rotated/crowded",
        "2,000 by 2,000 boxes, of which most pairs overlap",
        partial(overlaps, longest=2000),
        is_default=False,
    ),
    Case(
        "box_iou_rotated/probiou",
        "2,000 by 2,000 boxes, ProbIoU",
        partial(overlaps, overlap="probiou"),
        is_default=False,
    ),
    Case(
        "nms_rotated",
        "2,000 boxes, threshold 0.3",
        partial(suppression, count=2000, threshold=0.3),
        is_default=False,
    ),
    Case(
        "nms_rotated/probiou",
        "4,000 boxes, threshold 0.7, ProbIoU, not greedy",
        partial(suppression, overlap="probiou"),
    ),
)
