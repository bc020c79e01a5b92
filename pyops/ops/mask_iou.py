"""The IoU of every pair from two sets of masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyops import _native
from pyops.ops._arguments import describe, planes
from pyops.ops._batching import Batch
from pyops.ops._operator import Operator, out_of_memory
from pyops.ops._rle_counts import common_size, counts_of
from pyops.ops._tracing import fx_leaf, outside_graphs
from pyops.ops.rle import Rle, encode_rle


@fx_leaf
def mask_iou(a: Tensor | Sequence[Rle], b: Tensor | Sequence[Rle]) -> Tensor:
    """Computes the IoU of each mask in `a` with each in `b`. Crowds get no special rule.

    Args:
        a: Bool or uint8 masks, `[N, H, W]` or `[N, 1, H, W]`. Or a list of N RLE dicts, as
            [`pyops.decode_rle`][] takes them.
        b: M masks of the same size, in either form.

    Returns:
        The IoUs, float32 `[N, M]`, with 0 where both masks are empty. They are on the CPU unless
        both arguments are tensors.

    Raises:
        ValueError: If the masks differ in size, or an RLE is damaged.
    """
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _mask_iou(planes("mask_iou", "a", a), planes("mask_iou", "b", b))
    return _encoded_iou(a, b)


@outside_graphs
def _encoded_iou(a: Any, b: Any) -> Tensor:
    given: set[tuple[Any, ...]] = set()
    first, second = _counts("a", a, given), _counts("b", b, given)
    size = common_size("mask_iou", given)
    try:
        return torch.from_numpy(_native.rle_iou(first, second, *size))
    except MemoryError:
        raise out_of_memory("mask_iou") from None


def _counts(name: str, masks: Any, sizes: set[tuple[Any, ...]]) -> list[Any]:
    """Each mask's counts. Their sizes are added to `sizes`."""
    if isinstance(masks, Tensor):
        masks = encode_rle(masks)
    if not isinstance(masks, (list, tuple)):
        raise TypeError(
            f"mask_iou: {name} must be a tensor or a list of RLE dicts, got {describe(masks)}"
        )
    return counts_of("mask_iou", name, masks, sizes)


def all_pairs(batch: Batch) -> Tensor:
    """The vmap rule for a table of `a` against `b`. If only one varies, it takes one call."""
    if batch.varies("a"):
        return batch.unfold(batch.call(**batch.fold("a")))
    return batch.unfold(batch.call(**batch.fold("b")).T).mT


_mask_iou = Operator(
    "mask_iou(Tensor a, Tensor b) -> Tensor",
    lambda a, b: a.new_empty((a.shape[0], b.shape[0]), dtype=torch.float32),
    batching=all_pairs,
)
