from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from pyops.nn._strides import infer_scales
from pyops.ops._arguments import Boxes, Size, pair
from pyops.ops._tracing import fx_leaf
from pyops.ops.roi_align import multiscale_roi_align

# Torchvision's detectors accept only subclasses of its own pooler.
if TYPE_CHECKING or find_spec("torchvision") is None:
    _Base = nn.Module
else:
    from torchvision.ops import MultiScaleRoIAlign as _Base


@fx_leaf
def _pool(
    maps: Mapping[str, Tensor],
    featmap_names: Sequence[str],
    boxes: Boxes,
    image_shapes: Sequence[Sequence[int]],
    size_divisible: int | None,
    spatial_scales: Sequence[float] | None,
    **options: Any,
) -> Tensor:
    features = [level for name, level in maps.items() if name in featmap_names]
    if not features:
        raise ValueError(
            f"MultiScaleRoIAlign: x must have a map named in {featmap_names}, got {list(maps)}"
        )
    # Under autocast a pyramid's levels can differ in type. The result has the first one's.
    dtype = features[0].dtype
    return multiscale_roi_align(
        [level if level.dtype == dtype else level.to(dtype) for level in features],
        boxes,
        spatial_scales=spatial_scales or infer_scales(features, image_shapes, size_divisible),
        **options,
    )


class MultiScaleRoIAlign(_Base):
    """[`pyops.multiscale_roi_align`][] as a module.

    It replaces `torchvision.ops.MultiScaleRoIAlign`, and torchvision's detectors accept it as a
    pooler. On every call it works out each level's scale, a power of two, from the sizes of the
    maps and the images.

    Args:
        featmap_names: The keys of the maps to pool from.
        output_size: The number of bins, as (height, width) or one integer for both.
        sampling_ratio: The number of samples in a bin along each axis. If it is not positive, it
            follows the bin's size.
        canonical_scale: The side of a square box that goes to `canonical_level`.
        canonical_level: The level for such a box, as the base-2 logarithm of its stride.
        aligned: Whether pixel centres are at half-integer coordinates.
        size_divisible: The multiple to which batches are padded. By default it is taken to be 32 or
            less, unless the sizes rule that out.
        spatial_scales: Each level's scale, finest first. If given, nothing is worked out.

    Raises:
        ValueError: If `size_divisible` is below 1.
    """

    def __init__(
        self,
        featmap_names: list[str],
        output_size: Size,
        sampling_ratio: int,
        *,
        canonical_scale: float = 224,
        canonical_level: float = 4,
        aligned: bool = False,
        size_divisible: int | None = None,
        spatial_scales: Sequence[float] | None = None,
    ) -> None:
        nn.Module.__init__(self)
        if size_divisible is not None and size_divisible < 1:
            raise ValueError(
                f"MultiScaleRoIAlign: size_divisible must be at least 1, got {size_divisible}"
            )
        self.featmap_names = featmap_names
        self.output_size = pair("MultiScaleRoIAlign", "output_size", output_size)
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level
        self.aligned = aligned
        self.size_divisible = size_divisible
        self.spatial_scales = spatial_scales

    def forward(
        self, x: Mapping[str, Tensor], boxes: Boxes, image_shapes: Sequence[Sequence[int]]
    ) -> Tensor:
        """Pools each box from the level that suits its size.

        Args:
            x: Feature maps by name, finest first, each `[N, C, H, W]`.
            boxes: A list with one `[L, 4]` tensor of (x1, y1, x2, y2) for each image, or one
                `[K, 5]` tensor with the batch index first.
            image_shapes: Each image's (height, width), before it was padded into the batch.

        Returns:
            The pooled features, `[K, C, height, width]`, of the first level's type.

        Raises:
            ValueError: If `x` has none of `featmap_names`, or the sizes fit more than one scale.
                Give `size_divisible` or `spatial_scales` in that case.
        """
        return _pool(
            x,
            self.featmap_names,
            boxes,
            image_shapes,
            self.size_divisible,
            self.spatial_scales,
            output_size=self.output_size,
            sampling_ratio=self.sampling_ratio,
            aligned=self.aligned,
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
        )
