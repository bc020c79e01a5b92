"""Ultralytics' own choice of candidates, with pyops' NMS at its end."""

import functools
import sys
from typing import Any

from torch import Tensor
from ultralytics.utils import nms as library

from pyops.ops.nms import nms, nms_rotated
from pyops.patching.checks import names_read
from pyops.patching.declaration import Function, Place
from pyops.patching.inputs import are_floating
from pyops.patching.libraries import release
from pyops.patching.methods import or_stock
from pyops.patching.rebind import Overlay, rebind

BYPASSES = (
    "ultralytics.utils.nms.non_max_suppression",
    "ultralytics.utils.nms.TorchNMS.nms",
    "ultralytics.utils.nms.TorchNMS.fast_nms",
    "ultralytics.utils.nms.batch_probiou",
    "ultralytics.utils.metrics._get_covariance_matrix",
    "torchvision.ops.nms",
)


def unknown_release(place: Place) -> str | None:
    if names_read(library.non_max_suppression) >= {"sys", "TorchNMS", "nms", "fast_nms"}:
        return None
    return f"pyops does not recognise {release('ultralytics')}: it suppresses boxes in another way"


@functools.lru_cache(maxsize=16)
def _stopping_at(max_det: int | None) -> Function:
    def upright(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Any:
        if not are_floating(boxes, scores):
            return NotImplemented
        return nms(boxes, scores, iou_threshold, max_output=max_det)

    def rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, **options: Any) -> Any:
        if not are_floating(boxes, scores) or options != {"iou_func": library.batch_probiou}:
            return NotImplemented
        return nms_rotated(
            boxes, scores, iou_threshold, overlap="probiou", greedy=False, max_output=max_det
        )

    replacements: dict[str, Any] = {
        # It prefers torchvision's NMS to its own whenever it finds that module imported.
        "sys": Overlay(sys, modules={}),
        "TorchNMS.nms": or_stock(upright, library.TorchNMS.nms),
        "TorchNMS.fast_nms": or_stock(rotated, library.TorchNMS.fast_nms),
    }
    return rebind(library.non_max_suppression, replacements)


def non_max_suppression(prediction: Any, *args: Any, **kwargs: Any) -> Any:
    """The library cuts the kept boxes to `max_det` afterwards, so no more need be found."""
    max_det = kwargs.get("max_det")
    is_count = isinstance(max_det, int) and max_det >= 0
    return _stopping_at(max_det if is_count else None)(prediction, *args, **kwargs)
