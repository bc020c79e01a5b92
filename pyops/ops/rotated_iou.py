"""The IoU of every pair from two sets of rotated boxes."""

from typing import Literal

import torch
from torch import Tensor

from pyops.ops._arguments import constant, sum_dtype
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf
from pyops.ops.mask_iou import all_pairs

Overlap = Literal["exact", "probiou"]


@fx_leaf
def box_iou_rotated(a: Tensor, b: Tensor, *, overlap: Overlap = "exact") -> Tensor:
    """Computes the IoU of each rotated box in `a` with each in `b`.

    A positive angle turns the x axis towards the y axis, which in an image is clockwise.

    Args:
        a: `[N, 5]` rows of (centre x, centre y, width, height, angle in radians).
        b: `[M, 5]` rows of the same form.
        overlap: `"exact"` is the area of the rectangles' intersection over that of their union.
            `"probiou"` is one minus the Hellinger distance between the Gaussians that have the
            rectangles' means and covariances.

    Returns:
        The IoUs, `[N, M]`, with no gradient. They are float64 if either argument is, and otherwise
        float32.
    """
    op = "box_iou_rotated"
    return _box_iou_rotated(constant(op, "a", a), constant(op, "b", b), overlap)


def _fake(a: Tensor, b: Tensor, overlap: str) -> Tensor:
    dtype = torch.promote_types(sum_dtype(a), sum_dtype(b))
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


_box_iou_rotated = Operator(
    "box_iou_rotated(Tensor a, Tensor b, str overlap) -> Tensor", _fake, batching=all_pairs
)
