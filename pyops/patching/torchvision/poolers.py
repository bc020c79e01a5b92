"""Torchvision's RoIAlign, RoIPool and MultiScaleRoIAlign."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.ops.poolers import LevelMapper

from pyops.nn._strides import regular_scales
from pyops.ops.roi_align import multiscale_roi_align, roi_align
from pyops.ops.roi_pool import roi_pool
from pyops.patching.declaration import Function, Place, Swap
from pyops.patching.pooling import can_pool, pool_or_zeros

# What the kernels add to a box's level before they round it down.
_LEVEL_EPSILON = 1e-6


def _roi_align(
    input: Any,
    boxes: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Any:
    if not can_pool([input], boxes, [spatial_scale], sampling_ratio):
        return NotImplemented
    return roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)


def _roi_pool(input: Any, boxes: Any, output_size: Any, spatial_scale: float = 1.0) -> Any:
    if not can_pool([input], boxes, [spatial_scale]):
        return NotImplemented
    return roi_pool(input, boxes, output_size, spatial_scale)


def _is_the_kernels_rule(mapper: Any, scales: Sequence[float]) -> bool:
    """Whether the kernels would choose the level that `mapper` chooses, for every box."""
    if type(mapper) is not LevelMapper or mapper.eps != _LEVEL_EPSILON:
        return False
    return list(scales) == [2.0**-level for level in range(mapper.k_min, mapper.k_max + 1)]


def _pool_levels(
    x_filtered: list[Tensor],
    boxes: list[Tensor],
    output_size: Any,
    sampling_ratio: int,
    scales: Any,
    mapper: Any,
) -> Any:
    if not can_pool(x_filtered, boxes, scales, sampling_ratio):
        return NotImplemented
    # Under autocast a pyramid's levels can differ in type. The result has the first one's.
    maps = [level.to(x_filtered[0].dtype) for level in x_filtered]
    arguments = maps, boxes, output_size, scales, sampling_ratio
    if len(maps) == 1:
        return multiscale_roi_align(*arguments)
    if _is_the_kernels_rule(mapper, scales):
        return multiscale_roi_align(
            *arguments, canonical_scale=mapper.s0, canonical_level=mapper.lvl0
        )
    return pool_or_zeros(*arguments, levels=mapper(boxes))


def _pool_pyramid(forward: Function, self: Any, x: Any, boxes: Any, image_shapes: Any) -> Any:
    """Torchvision keeps the scales that it guesses first, and padding can mislead that guess."""
    if self.scales is None or self.map_levels is None:
        maps = [level for name, level in x.items() if name in self.featmap_names]
        if scales := regular_scales(maps, image_shapes, self._pyops["size_divisible"]):
            first = round(-math.log2(scales[0]))
            self.scales = scales
            self.map_levels = LevelMapper(
                first, first + len(scales) - 1, self.canonical_scale, self.canonical_level
            )
    return forward(self, x, boxes, image_shapes)


def _padding(place: Place) -> dict[str, Any]:
    """How the detector pads its batches, which settles the pyramid's scales."""
    transform = getattr(place.holder(GeneralizedRCNN), "transform", None)
    return {"size_divisible": getattr(transform, "size_divisible", None)}


_POOLERS = "torchvision.ops.poolers"

SWAPS = (
    Swap(
        "torchvision:roi_align",
        "RoIAlign",
        "torchvision.ops.roi_align.RoIAlign.forward",
        replaces={"roi_align": _roi_align},
        bypasses=("torchvision.ops.roi_align.convert_boxes_to_roi_format",),
    ),
    Swap(
        "torchvision:roi_pool",
        "RoIPool",
        "torchvision.ops.roi_pool.RoIPool.forward",
        replaces={"roi_pool": _roi_pool},
        bypasses=("torchvision.ops.roi_pool.convert_boxes_to_roi_format",),
    ),
    Swap(
        "torchvision:multiscale_roi_align",
        "multi-scale RoIAlign",
        f"{_POOLERS}.MultiScaleRoIAlign.forward",
        run=_pool_pyramid,
        replaces={"_multiscale_roi_align": _pool_levels},
        bypasses=(
            "_setup_scales",
            f"{_POOLERS}._infer_scale",
            f"{_POOLERS}.initLevelMapper",
            f"{_POOLERS}.LevelMapper",
            f"{_POOLERS}.LevelMapper.__call__",
            f"{_POOLERS}.box_area",
            f"{_POOLERS}._convert_to_roi_format",
            f"{_POOLERS}.roi_align",
        ),
        settings=_padding,
    ),
)
