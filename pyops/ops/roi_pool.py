"""RoIPool."""

from typing import Any

import torch
from torch import Tensor

from pyops.ops._arguments import (
    Boxes,
    Size,
    empty,
    has_channels_last,
    indexed_boxes,
    is_channels_last,
    pair,
)
from pyops.ops._batching import pooling, pooling_backward
from pyops.ops._gradient import FOR_BACKWARD, Gradient
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf


@fx_leaf
def roi_pool(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pools a grid of bins from each box, by taking the largest pixel of each bin.

    It replaces `torchvision.ops.roi_pool`, with the same arguments and arithmetic. Boxes are
    rounded to whole pixels, NaN pixels are passed over, and a bin off the map is 0.

    Args:
        input: Feature maps, `[N, C, H, W]`, of any floating type.
        boxes: A `[K, 5]` tensor of (batch index, x1, y1, x2, y2), or a list with one `[L, 4]`
            tensor of (x1, y1, x2, y2) for each image.
        output_size: The number of bins, as (height, width) or one integer for both.
        spatial_scale: The factor from box coordinates to `input`'s pixels.
        memory_format: The layout of the result: `torch.contiguous_format` or `torch.channels_last`.

    Returns:
        The pooled features, `[K, C, height, width]`, of `input`'s type. They are differentiable in
        `input`. Where a bin has equal pixels, the first gets the gradient.

    Raises:
        ValueError: If a batch index is not an integer in `[0, N)`. On CUDA a later call raises
            this.
    """
    op = "roi_pool"
    bins, channels_last = pair(op, "output_size", output_size), is_channels_last(op, memory_format)
    boxes = indexed_boxes(op, boxes, input)
    return _roi_pool(input, boxes, *bins, spatial_scale, channels_last, False)[0]


def _fake(
    input: Tensor,
    boxes: Tensor,
    height: int,
    width: int,
    scale: float,
    channels_last: bool,
    for_backward: bool = True,
) -> tuple[Tensor, Tensor]:
    count, channels = boxes.shape[0], input.shape[1]
    sources = input.new_empty(
        (count if for_backward else 0, height, width, channels), dtype=torch.int32
    )
    return empty(input, (count, channels, height, width), channels_last), sources


def _fake_backward(
    grad: Tensor,
    sources: Tensor,
    boxes: Tensor,
    images: int,
    height: int,
    width: int,
    scale: float,
    channels_last: bool,
) -> Tensor:
    return empty(grad, (images, grad.shape[1], height, width), channels_last)


def _save(output: tuple[Tensor, Tensor], arguments: Any) -> dict[str, Any]:
    images, _, height, width = arguments.input.shape
    return {
        "sources": output[1],
        "boxes": arguments.boxes,
        "images": images,
        "height": height,
        "width": width,
        "spatial_scale": arguments.spatial_scale,
        "channels_last": has_channels_last(arguments.input),
    }


_backward = Operator(
    "roi_pool_backward(Tensor grad, Tensor sources, Tensor boxes, SymInt images, SymInt height, "
    "SymInt width, float spatial_scale, bool channels_last) -> Tensor",
    _fake_backward,
    batching=pooling_backward("grad", saved=("sources",)),
)
_roi_pool = Operator(
    "roi_pool(Tensor input, Tensor boxes, SymInt height, SymInt width, float spatial_scale, "
    f"bool channels_last, {FOR_BACKWARD}) -> (Tensor, Tensor)",
    _fake,
    batching=pooling("input"),
    gradient=Gradient(of=("input",), save=_save, backward=_backward),
)
