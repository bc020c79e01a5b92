"""Infers the scales of a feature pyramid from the sizes of its maps and images."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

# Detectors pad their batches to a multiple of this unless told otherwise.
_USUAL_PADDING = 32
_WIDER_PADDINGS = 64, 128
# Convolutions without padding leave a map up to this many cells short of its image.
_MAX_LOST_CELLS = 4
# A side of fewer cells than this says little about the stride.
_THIN_MAP = 16


def _nearest_stride(image: int, feature: int) -> float:
    """The power of two nearest to image / feature. Comparisons keep compiled sizes dynamic."""
    up, down = 1, 1
    while 2 * (feature * up) ** 2 < image**2 and feature > 0:
        up *= 2
    while 2 * (image * down) ** 2 < feature**2 and image > 0:
        down *= 2
    return up / down


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _possible_strides(image: int, cells: int) -> list[float]:
    """The power-of-two strides at which `image` pixels, padded in a usual way, give `cells`."""
    nearest = _nearest_stride(image, cells)
    strides = [nearest * 2**doublings for doublings in range(6)]
    padded = _round_up(image, _USUAL_PADDING)
    # A network rounds a map's size either up or down.
    candidates = [stride for stride in strides if (cells - 1) * stride < padded]
    candidates = [stride for stride in candidates if (cells + 1) * stride > image]
    if any(cells * stride >= image for stride in candidates):
        return candidates
    padded_sizes = [_round_up(image, multiple) for multiple in _WIDER_PADDINGS]
    candidates += [
        stride for stride in strides if any(cells * stride == size for size in padded_sizes)
    ]
    if not candidates and cells * nearest < image < (cells + _MAX_LOST_CELLS) * nearest:
        return [nearest]
    return candidates


def _first_stride(
    map_size: Sequence[int], image_size: Sequence[int], size_divisible: int | None
) -> float:
    if size_divisible is not None:
        image_size = [_round_up(side, size_divisible) for side in image_size]
    (map_height, map_width), (height, width) = map_size, image_size
    # The side with more pixels to a cell has less padding. Rounding hides that on a thin map.
    if min(map_height, map_width) < _THIN_MAP < max(map_height, map_width):
        by_height = map_height > map_width
    else:
        by_height = height * map_width > width * map_height
    axes = (height, map_height), (width, map_width)
    (image, cells), other_axis = axes if by_height else axes[::-1]
    if size_divisible is not None or cells == 0:
        return _nearest_stride(image, cells)
    strides = _possible_strides(image, cells)
    if len(strides) > 1:
        strides = [stride for stride in strides if stride in _possible_strides(*other_axis)]
    if len(strides) != 1:
        raise ValueError(
            f"MultiScaleRoIAlign: cannot tell the scale of a {map_height} x {map_width} map from "
            f"images of up to {height} x {width}. Pass spatial_scales, or size_divisible, the "
            "multiple to which batches are padded (1 if they are not)"
        )
    return strides[0]


def _step(finer: Sequence[int], coarser: Sequence[int]) -> float:
    """The ratio of two maps' strides. Small maps fit several, and then the usual one is taken."""
    axes = list(zip(finer, coarser, strict=True))
    for step in 2, 1, 4, 8:
        if all(abs(step * after - before) < step for before, after in axes):
            return step
    return _nearest_stride(max(finer), max(coarser))


def infer_scales(
    features: Sequence[Tensor], image_shapes: Sequence[Sequence[int]], size_divisible: int | None
) -> list[float]:
    """Each level's scale, a power of two, given the sizes of the images before they were padded."""
    if not image_shapes:
        raise ValueError("MultiScaleRoIAlign: image_shapes must have one size per image, got none")
    largest = [max([shape[dim] for shape in image_shapes]) for dim in (-2, -1)]
    strides = [_first_stride(features[0].shape[-2:], largest, size_divisible)]
    for finer, coarser in pairwise(features):
        strides.append(strides[-1] * _step(finer.shape[-2:], coarser.shape[-2:]))
    return [1 / stride for stride in strides]


def regular_scales(
    features: Sequence[Tensor], image_shapes: Sequence[Sequence[int]], size_divisible: int | None
) -> list[float] | None:
    """The scales, if the maps have just the sizes that a run of powers of two would give them."""
    if not features or not image_shapes:
        return None
    largest = [max([shape[dim] for shape in image_shapes]) for dim in (-2, -1)]
    for multiple in [size_divisible] if size_divisible else [1, _USUAL_PADDING]:
        height, width = [_round_up(side, multiple) for side in largest]
        stride = _nearest_stride(height + width, features[0].shape[-2] + features[0].shape[-1])
        scales = [1 / (stride * 2**level) for level in range(len(features))]
        if all(
            abs(level.shape[-2] - height * scale) < 1 and abs(level.shape[-1] - width * scale) < 1
            for level, scale in zip(features, scales, strict=True)
        ):
            return scales
    return None
