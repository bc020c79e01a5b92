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
    """Averages bilinear samples over a grid of bins in each box, as torchvision's op does.

    Args:
        input: [N, C, H, W], of any floating type, or uint8 or bool masks.
        boxes: [K, 5] rows of (batch index, x1, y1, x2, y2), or a list of [L, 4] per image.
        output_size: bins per box, as one integer or (height, width).
        spatial_scale: the factor from box coordinates to `input`'s pixels.
        sampling_ratio: samples per bin along each axis. If not positive, the bin's size in
            pixels, rounded up.
        aligned: whether pixel centres are at half-integer coordinates. If not, they are at
            integers, and boxes are widened to at least one pixel.
        memory_format: the layout of the result.

    Returns:
        [K, C, height, width], of `input`'s type, or float32 for masks.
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
    """`roi_align` on a feature pyramid, with each box pooled from the level that suits its size.

    Args:
        features: the levels, finest first, each [N, C, H, W].
        spatial_scales: each level's factor from box coordinates to its pixels.
        canonical_scale, canonical_level: a square box of side `canonical_scale` goes to the level
            of stride `2 ** canonical_level`, and one of twice that side to the next.
        levels: [K] integers that index `features`, in place of that rule.

    The other arguments and the result are those of `roi_align`.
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
