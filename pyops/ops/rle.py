"""Masks as COCO's run-length encoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyops import _native
from pyops.ops._arguments import Size, constant, pair, planes
from pyops.ops._operator import Operator, outside_graphs
from pyops.ops.paste_masks import Convention

#: {"size": [H, W], "counts": bytes}, as pycocotools has it.
Rle = dict[str, Any]

# Room for this many edges in each column is tried first. Masks that need more are traced twice.
_USUAL_EDGES = 6
# Objects fill little of that room, so one edge for each column is fetched first, or this many if
# that is more: a smaller copy from a GPU is no quicker.
_FEWEST_FETCHED = 2**14
# Torch keeps pinned memory for reuse, so copies of more values than this go to ordinary memory.
_MOST_PINNED = 2**22


@outside_graphs
def paste_masks_rle(
    masks: Tensor,
    boxes: Tensor,
    image_size: Size,
    threshold: float = 0.5,
    *,
    convention: Convention,
) -> list[Rle]:
    """`encode_rle(paste_masks(...))`, without the full-size masks."""
    op = "paste_masks_rle"
    masks, boxes = planes(op, "masks", masks).detach(), constant(op, "boxes", boxes)
    size = pair(op, "image_size", image_size)
    if threshold is None:
        raise TypeError(f"{op}: threshold must be a number, got None")
    return _encode(
        lambda room: _pasted_edges(masks, boxes, *size, threshold, convention, room),
        (*masks.shape[:1], *size),
    )


@outside_graphs
def encode_rle(masks: Tensor) -> list[Rle]:
    """What pycocotools' `encode` gives for [N, H, W] or [N, 1, H, W] bool or uint8 masks."""
    masks = planes("encode_rle", "masks", masks)
    return _encode(lambda room: _dense_edges(masks, room), masks.shape)


def _encode(trace: Callable[[int], Tensor], shape: tuple[int, ...]) -> list[Rle]:
    count, height, width = map(int, shape) if len(shape) == 3 else (0, 0, 0)  # Else `trace` raises.
    room = max(min(count * width * _USUAL_EDGES, 2**26), 0)

    def read(traced: Tensor, edges: int) -> list[Rle] | int:
        """The masks, or the number of their edges if that is more than `edges`."""
        return _native.rle_dicts(_fetch(traced, 2 * count + edges), count, height, width)

    traced = trace(room)
    found = read(traced, max(room // _USUAL_EDGES, _FEWEST_FETCHED))
    if isinstance(found, int):
        found = read(traced if found <= room else trace(found), found)
    if isinstance(found, int):
        raise ValueError("encode_rle: the masks changed while they were being encoded")
    return found


def _fetch(values: Tensor, length: int) -> Any:
    """The first `length` of `values`, as a NumPy array. A GPU copies fastest to pinned memory."""
    if values.is_cpu:
        return values.numpy(force=True)[:length]
    values = values[:length]
    host = torch.empty_like(values, device="cpu", pin_memory=len(values) <= _MOST_PINNED)
    return host.copy_(values).numpy(force=True)


def _fake(masks: Tensor, *rest: Any) -> Tensor:
    return masks.new_empty(2 * masks.shape[0] + rest[-1], dtype=torch.int32)


_dense_edges = Operator("dense_edges(Tensor masks, int capacity) -> Tensor", _fake)
_pasted_edges = Operator(
    "pasted_edges(Tensor masks, Tensor boxes, int height, int width, float threshold, "
    "str convention, int capacity) -> Tensor",
    _fake,
)
