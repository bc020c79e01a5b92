"""The IoU of every pair from two sets of masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyops import _native
from pyops.ops._arguments import describe, pair, planes
from pyops.ops._operator import Operator
from pyops.ops.rle import Rle, encode_rle


def mask_iou(a: Tensor | Sequence[Rle], b: Tensor | Sequence[Rle]) -> Tensor:
    """The intersection over union of each mask in `a` with each in `b`, or 0 where both are empty.

    Args:
        a, b: bool or uint8 masks of one size, [N, H, W] or [N, 1, H, W], or lists of COCO RLE.

    Returns:
        [len(a), len(b)], float32; on the CPU unless both are tensors.
    """
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _mask_iou(planes("mask_iou", "a", a), planes("mask_iou", "b", b))
    first, second = _encoded("a", a), _encoded("b", b)
    sizes = sorted({pair("mask_iou", "size", mask["size"]) for mask in (*first, *second)}) or [
        (0, 0)
    ]
    if len(sizes) > 1 or not all(0 <= side <= 2**22 for side in sizes[0]):
        raise ValueError(
            f"mask_iou: the masks must have one height and width, from 0 to {2**22}, got {sizes}"
        )
    counts = [[mask["counts"] for mask in masks] for masks in (first, second)]
    return torch.from_numpy(_native.rle_iou(counts[0], counts[1], sizes[0][0] * sizes[0][1]))


def _encoded(name: str, masks: Any) -> Sequence[Rle]:
    if isinstance(masks, Tensor):
        return encode_rle(masks)
    if not isinstance(masks, (list, tuple)):
        raise TypeError(
            f"mask_iou: {name} must be a tensor or a list of RLE dicts, got {describe(masks)}"
        )
    for index, mask in enumerate(masks):
        counts = mask.get("counts") if isinstance(mask, Mapping) and "size" in mask else None
        is_list = isinstance(counts, list) and all(
            isinstance(n, int) and abs(n) < 2**62 for n in counts
        )
        if not (is_list or isinstance(counts, (str, bytes))):
            raise TypeError(
                f"mask_iou: {name}[{index}] must be an RLE dict with a size and counts, "
                f"got {describe(mask)}"
            )
    return masks


_mask_iou = Operator(
    "mask_iou(Tensor a, Tensor b) -> Tensor",
    lambda a, b: a.new_empty((a.shape[0], b.shape[0]), dtype=torch.float32),
)
