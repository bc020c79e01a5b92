"""RoIAlign on one feature map or a pyramid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyops.ops import _onnx
from pyops.ops._arguments import (
    Boxes,
    Size,
    describe,
    empty,
    has_channels_last,
    indexed_boxes,
    is_channels_last,
    pair,
)
from pyops.ops._batching import pooling, pooling_backward
from pyops.ops._gradient import Gradient
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf


@fx_leaf
def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pools a grid of bins from each box, by averaging bilinear samples.

    It replaces `torchvision.ops.roi_align`, with the same arguments and arithmetic.

    Args:
        input: Feature maps, `[N, C, H, W]`, of any floating type. Uint8 and bool masks work too.
        boxes: A `[K, 5]` tensor of (batch index, x1, y1, x2, y2), or a list with one `[L, 4]`
            tensor of (x1, y1, x2, y2) for each image.
        output_size: The number of bins, as (height, width) or one integer for both.
        spatial_scale: The factor from box coordinates to `input`'s pixels, such as 1/16 for a map
            of stride 16.
        sampling_ratio: The number of samples in a bin along each axis. If it is not positive, the
            bin's size in pixels is used, rounded up.
        aligned: Whether pixel centres are at half-integer coordinates. If not, they are at
            integers, and boxes are widened to at least one pixel.
        memory_format: The layout of the result: `torch.contiguous_format` or `torch.channels_last`.

    Returns:
        The pooled features, `[K, C, height, width]`, of `input`'s type, or float32 for masks. They
        are differentiable in `input`.

    Raises:
        ValueError: If a batch index is not an integer in `[0, N)`. On CUDA a later call raises
            this.
    """
    op = "roi_align"
    boxes, bins = indexed_boxes(op, boxes, input), pair(op, "output_size", output_size)
    if _onnx.is_exporting():
        return _onnx.roi_align(input, boxes, bins, spatial_scale, sampling_ratio, aligned)
    return _roi_align(
        input,
        boxes,
        *bins,
        spatial_scale,
        sampling_ratio,
        aligned,
        is_channels_last(op, memory_format),
    )


@fx_leaf
def multiscale_roi_align(
    features: Sequence[Tensor],
    boxes: Boxes,
    output_size: Size,
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    canonical_scale: float = 224,
    canonical_level: float = 4,
    levels: Tensor | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """RoIAlign on a feature pyramid. Each box is pooled from the level that suits its size.

    A box goes to the level of stride `2 ** floor(canonical_level + log2(sqrt(area) /
    canonical_scale) + 1e-6)`, or to the nearest level that there is.

    Args:
        features: The levels, finest first. Each is `[N, C, H, W]`, with the same N, C and type.
        boxes: A `[K, 5]` tensor of (batch index, x1, y1, x2, y2), or a list with one `[L, 4]`
            tensor of (x1, y1, x2, y2) for each image.
        output_size: The number of bins, as (height, width) or one integer for both.
        spatial_scales: For each level, the factor from box coordinates to its pixels.
        sampling_ratio: The number of samples in a bin along each axis, as in [`pyops.roi_align`][].
        aligned: Whether pixel centres are at half-integer coordinates, as in [`pyops.roi_align`][].
        canonical_scale: The side of a square box that goes to `canonical_level`. A box of twice
            that side goes to the next level.
        canonical_level: The level for such a box, as the base-2 logarithm of its stride.
        levels: Each box's index into `features`, as `[K]` integers. They replace the choice by
            size.
        memory_format: The layout of the result: `torch.contiguous_format` or `torch.channels_last`.

    Returns:
        The pooled features, `[K, C, height, width]`, in the boxes' order. They are differentiable
        in `features`.

    Raises:
        ValueError: If a batch index or a level is out of range. On CUDA a later call raises this.
    """
    op = "multiscale_roi_align"
    if not isinstance(features, (list, tuple)) or len(features) == 0:
        raise TypeError(
            f"{op}: features must be a list of one or more tensors, got {describe(features)}"
        )
    boxes, bins = indexed_boxes(op, boxes, features[0]), pair(op, "output_size", output_size)
    if _onnx.is_exporting():
        if levels is None:
            levels = _onnx.levels(boxes, spatial_scales, canonical_scale, canonical_level)
        return _onnx.multiscale_roi_align(
            features, boxes, levels, bins, spatial_scales, sampling_ratio, aligned
        )
    return _multiscale_roi_align(
        list(features),
        boxes,
        levels,
        *bins,
        spatial_scales,
        sampling_ratio,
        aligned,
        canonical_scale,
        canonical_level,
        is_channels_last(op, memory_format),
    )


def _fake(input: Tensor, boxes: Tensor, height: int, width: int, *options: Any) -> Tensor:
    return empty(input, (boxes.shape[0], input.shape[1], height, width), options[-1])


def _fake_multiscale(features: list[Tensor], boxes: Tensor, levels: Any, *options: Any) -> Tensor:
    return _fake(features[0], boxes, *options)


def _fake_backward(
    grad: Tensor,
    boxes: Tensor,
    levels: Tensor | None,
    images: int,
    sides: list[int],
    channels_last: list[bool],
    *options: Any,
) -> list[Tensor]:
    return [
        empty(grad, (images, grad.shape[1], sides[2 * i], sides[2 * i + 1]), layout)
        for i, layout in enumerate(channels_last)
    ]


def _describe_maps(maps: Sequence[Tensor]) -> dict[str, Any]:
    """What the backward operator needs to know of the maps, which are not kept themselves."""
    return {
        "images": maps[0].shape[0],
        "sides": [side for level in maps for side in level.shape[2:]],
        "channels_last": [has_channels_last(level) for level in maps],
    }


def _save_multiscale(output: Tensor, arguments: Any) -> dict[str, Any]:
    return {
        **_describe_maps(arguments.features),
        "boxes": arguments.boxes,
        "levels": arguments.levels,
        "spatial_scales": tuple(arguments.spatial_scales),
        "sampling_ratio": arguments.sampling_ratio,
        "aligned": arguments.aligned,
        "canonical_scale": arguments.canonical_scale,
        "canonical_level": arguments.canonical_level,
    }


def _save(output: Tensor, arguments: Any) -> dict[str, Any]:
    return {
        **_describe_maps([arguments.input]),
        "boxes": arguments.boxes,
        "spatial_scales": (arguments.spatial_scale,),
        "sampling_ratio": arguments.sampling_ratio,
        "aligned": arguments.aligned,
    }


def _single_map_gradient(grad: Tensor, **saved: Any) -> Tensor:
    """One map is a pyramid of one level, to which every box goes whatever its size."""
    return _backward(grad, levels=None, canonical_scale=1.0, canonical_level=0.0, **saved)[0]


_backward = Operator(
    "roi_align_backward(Tensor grad, Tensor boxes, Tensor? levels, SymInt images, SymInt[] sides, "
    "bool[] channels_last, float[] spatial_scales, int sampling_ratio, bool aligned, "
    "float canonical_scale, float canonical_level) -> Tensor[]",
    _fake_backward,
    batching=pooling_backward("grad", "levels"),
)
_roi_align = Operator(
    "roi_align(Tensor input, Tensor boxes, SymInt height, SymInt width, float spatial_scale, "
    "int sampling_ratio, bool aligned, bool channels_last) -> Tensor",
    _fake,
    batching=pooling("input"),
    gradient=Gradient(of=("input",), save=_save, backward=_single_map_gradient),
)
_multiscale_roi_align = Operator(
    "multiscale_roi_align(Tensor[] features, Tensor boxes, Tensor? levels, SymInt height, "
    "SymInt width, float[] spatial_scales, int sampling_ratio, bool aligned, "
    "float canonical_scale, float canonical_level, bool channels_last) -> Tensor",
    _fake_multiscale,
    batching=pooling("features", "levels"),
    gradient=Gradient(of=("features",), save=_save_multiscale, backward=_backward),
)
