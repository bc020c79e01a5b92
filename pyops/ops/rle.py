"""Masks as COCO's run-length encoding."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from pyops import _native
from pyops.ops._arguments import Size, constant, pair, planes
from pyops.ops._batching import Batch
from pyops.ops._operator import Operator, out_of_memory
from pyops.ops._resize_sizes import (
    RESIZE_SCHEMA,
    as_batch,
    mask_logits,
    per_mask,
    resize_arguments,
)
from pyops.ops._torch import is_plain_eager
from pyops.ops._tracing import fx_leaf, outside_graphs, refuse_tracing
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


@fx_leaf
@outside_graphs
def paste_masks_rle(
    masks: Tensor,
    boxes: Tensor,
    image_size: Size,
    threshold: float = 0.5,
    *,
    convention: Convention,
) -> list[Rle]:
    """Pastes masks straight into COCO's RLE, without making full-size masks.

    The result equals [`pyops.encode_rle`][] of the result of [`pyops.paste_masks`][].

    Args:
        masks: Probabilities, `[N, h, w]` or `[N, 1, h, w]`.
        boxes: `[N, 4]` rows of (x1, y1, x2, y2), in the image's pixels.
        image_size: The image's (H, W).
        threshold: The probability at which a pixel is set.
        convention: The library that trained the model: `"torchvision"` or `"detectron2"`.

    Returns:
        A list of N dicts. In each, `"size"` is `[H, W]` and `"counts"` is bytes.

    Raises:
        TypeError: If `threshold` is None.
        ValueError: If `threshold` is not finite.
    """
    op = "paste_masks_rle"
    masks, boxes = planes(op, "masks", masks).detach(), constant(op, "boxes", boxes)
    size = pair(op, "image_size", image_size)
    if threshold is None:
        raise TypeError(f"{op}: threshold must be a number, got None")
    return _encode(
        op,
        lambda room: _pasted_edges(masks, boxes, *size, threshold, convention, room),
        (*masks.shape[:1], *size),
    )


@fx_leaf
@outside_graphs
def resize_masks_rle(
    masks: Tensor,
    image_size: Size,
    threshold: float = 0.0,
    *,
    boxes: Tensor | None = None,
    padded_size: Size | None = None,
    input_size: Size | None = None,
    input_offset: Size | None = None,
    compressed: bool = True,
) -> list[Rle]:
    """Resizes mask logits straight into COCO's RLE, without making full-size masks.

    The result equals [`pyops.encode_rle`][] of the result of [`pyops.resize_masks`][].

    Args:
        masks: Logits, `[..., h, w]`, with at least three dimensions.
        image_size: The (H, W) of the encoded masks.
        threshold: A pixel is set if its resized logit is above this.
        boxes: A box to cut each mask to, `[..., 4]`, as in `resize_masks`.
        padded_size: The size of the model's padded input, as in `resize_masks`.
        input_size: The size of the image within that input.
        input_offset: The (top, left) of the image within that input.
        compressed: Whether the counts are bytes. If False, they are a list of the runs' lengths.

    Returns:
        One flat list with a dict for each mask, whose `"size"` is `[H, W]` and whose `"counts"`
        are the runs.

    Raises:
        ValueError: As `resize_masks` does.
    """
    op = "resize_masks_rle"
    masks = mask_logits(op, masks)
    resize = resize_arguments(op, image_size, threshold, padded_size, input_size, input_offset)
    if boxes is not None:
        boxes = per_mask(op, "boxes", boxes, masks, 4)
    return _encode(
        op,
        lambda room: _resized_edges(as_batch(masks), boxes, room, *resize),
        (math.prod(masks.shape[:-2]), *resize[:2]),
        compressed,
    )


@fx_leaf
@outside_graphs
def encode_rle(masks: Tensor, *, compressed: bool = True) -> list[Rle]:
    """Encodes masks as COCO's RLE, byte for byte as `pycocotools.mask.encode` does.

    Args:
        masks: Bool or uint8 masks, `[N, H, W]` or `[N, 1, H, W]`. Any value but 0 is set.
        compressed: Whether the counts are bytes. If False, they are a list of the runs' lengths, as
            in COCO's crowds and SAM's automatic masks.

    Returns:
        A list of N dicts. In each, `"size"` is `[H, W]` and `"counts"` has the runs.
    """
    masks = planes("encode_rle", "masks", masks)
    return _encode("encode_rle", lambda room: _dense_edges(masks, room), masks.shape, compressed)


def _encode(
    op: str, trace: Callable[[int], Tensor], shape: tuple[int, ...], compressed: bool = True
) -> list[Rle]:
    count, height, width = map(int, shape) if len(shape) == 3 else (0, 0, 0)  # Else `trace` raises.
    room = max(min(count * width * _USUAL_EDGES, 2**26), 0)

    def read(traced: Tensor, edges: int) -> list[Rle] | int:
        """The masks, or the number of their edges if that is more than `edges`."""
        try:
            fetched = _fetch(traced, 2 * count + edges)
            return _native.rle_dicts(fetched, count, height, width, bool(compressed))
        except MemoryError:
            raise out_of_memory(op) from None

    traced = trace(room)
    if not is_plain_eager(traced):
        refuse_tracing(op)
    found = read(traced, max(room // _USUAL_EDGES, _FEWEST_FETCHED))
    if isinstance(found, int):
        found = read(traced if found <= room else trace(found), found)
    if isinstance(found, int):
        raise ValueError(f"{op}: the masks changed while they were being encoded")
    return found


def _fetch(values: Tensor, length: int) -> Any:
    """The first `length` of `values`, as a NumPy array. A GPU copies fastest to pinned memory."""
    values = values[:length]
    if not values.is_cpu:
        host = torch.empty_like(values, device="cpu", pin_memory=len(values) <= _MOST_PINNED)
        values = host.copy_(values)
    if is_plain_eager(values):
        return values.numpy(force=True)
    # Inside `torch.func` a tensor is a wrapper, whose own memory does not hold its values.
    return np.array(torch.func.debug_unwrap(values).tolist(), np.int32)


def _fake(masks: Tensor, *rest: Any) -> Tensor:
    return masks.new_empty(2 * masks.shape[0] + rest[-1], dtype=torch.int32)


def _fake_resized(masks: Tensor, boxes: Tensor | None, capacity: int, *sizes: Any) -> Tensor:
    return masks.new_empty(2 * masks.shape[0] * masks.shape[1] + capacity, dtype=torch.int32)


def _refuse_vmap(batch: Batch) -> NoReturn:
    raise NotImplementedError(
        "RLE is a list of dicts, which vmap cannot batch. Encode the masks outside vmap"
    )


_dense_edges = Operator(
    "dense_edges(Tensor masks, int capacity) -> Tensor", _fake, batching=_refuse_vmap
)
_pasted_edges = Operator(
    "pasted_edges(Tensor masks, Tensor boxes, int height, int width, float threshold, "
    "str convention, int capacity) -> Tensor",
    _fake,
    batching=_refuse_vmap,
)
_resized_edges = Operator(
    f"resized_edges(Tensor masks, Tensor? boxes, int capacity, {RESIZE_SCHEMA}) -> Tensor",
    _fake_resized,
    batching=_refuse_vmap,
)
