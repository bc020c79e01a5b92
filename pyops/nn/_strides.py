"""Working out a pyramid's scales from its sizes and its images'."""

from collections.abc import Sequence

from torch import Tensor

# Detectors pad their batches to a multiple of this unless told otherwise.
_USUAL_PADDING = 32


def _nearest_stride(image: int, feature: int) -> float:
    """The power of two nearest to image / feature. Comparisons keep compiled sizes dynamic."""
    up, down = 1, 1
    while 2 * (feature * up) ** 2 < image**2 and feature > 0:
        up *= 2
    while 2 * (image * down) ** 2 < feature**2 and image > 0:
        down *= 2
    return up / down


def infer_scales(
    features: Sequence[Tensor], image_shapes: Sequence[Sequence[int]], size_divisible: int | None
) -> list[float]:
    """Each level's scale, a power of two, given the sizes of the images before they were padded."""
    if not image_shapes:
        raise ValueError("MultiScaleRoIAlign: image_shapes must have one size per image, got none")
    # Padding and rounding distort the longer side less.
    dim = -2 if features[0].shape[-2] >= features[0].shape[-1] else -1
    image = max([shape[dim] for shape in image_shapes])
    if size_divisible is None:
        # A map that falls short of its image at the nearest stride shows that there was padding.
        finest = features[0].shape[dim]
        short = (finest + 1) * _nearest_stride(image, finest) <= image
        size_divisible = _USUAL_PADDING if short else 1
    padded = (image + size_divisible - 1) // size_divisible * size_divisible
    return [1 / _nearest_stride(padded, level.shape[dim]) for level in features]
