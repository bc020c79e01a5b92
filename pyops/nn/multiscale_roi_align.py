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
    """`pyops.multiscale_roi_align` as a module, in place of torchvision's.

    Each level's scale is worked out on every call from its size and the images' sizes, and is a
    power of two. Where the sizes leave it in doubt, the call raises. The arguments beyond
    torchvision's are:

    Args:
        aligned: as for `pyops.roi_align`.
        size_divisible: the multiple to which batches are padded. Without it, padding is
            taken to be to a multiple of 32 or less, unless the sizes rule that out.
        spatial_scales: the scales themselves, finest first.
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
