"""The ops as modules, with the constructors of the modules that they replace."""

from typing import TYPE_CHECKING, Any

from pyops.nn.cross_entropy import CrossEntropyLoss, UpsampleCrossEntropyLoss
from pyops.nn.deformable_attention import MultiScaleDeformableAttention
from pyops.nn.losses import BinaryCrossEntropyLoss, DiceLoss
from pyops.nn.roi_align import MMCVRoIAlign, RoIAlign
from pyops.nn.roi_pool import RoIPool

if TYPE_CHECKING:
    from pyops.nn.multiscale_roi_align import MultiScaleRoIAlign

__all__ = [
    "BinaryCrossEntropyLoss",
    "CrossEntropyLoss",
    "DiceLoss",
    "MMCVRoIAlign",
    "MultiScaleDeformableAttention",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "RoIPool",
    "UpsampleCrossEntropyLoss",
]


def __getattr__(name: str) -> Any:
    if name == "MultiScaleRoIAlign":  # Only on demand, because it imports torchvision.
        from pyops.nn.multiscale_roi_align import MultiScaleRoIAlign

        return MultiScaleRoIAlign
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
