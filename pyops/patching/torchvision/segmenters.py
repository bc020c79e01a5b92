"""Leaving the last resize out of torchvision's segmenters."""

from typing import Any

from torch import Tensor

from pyops.patching.declaration import Function, Place, Swap


def _no_resize(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def _forward(without_resize: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.training or self._pyops["logits"] == "low_res_always":
        return without_resize(self, *args, **kwargs)
    return NotImplemented


def _full_logits(place: Place) -> str | None:
    if place.options["logits"] != "full":
        return None
    return "the loss is outside the model; pass logits='low_res' and use upsample_cross_entropy"


SWAPS = tuple(
    Swap(
        f"torchvision:{name}_logits",
        "low-resolution logits",
        f"torchvision.models.segmentation.{kind}.forward",
        run=_forward,
        replaces={"F.interpolate": _no_resize},
        skip=_full_logits,
        option="logits",
        needs_kernels=False,
    )
    for name, kind in [("simple", "_utils._SimpleSegmentationModel"), ("lraspp", "lraspp.LRASPP")]
)
