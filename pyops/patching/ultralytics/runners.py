"""The post-processing of Ultralytics' predictors and validators."""

import functools
from typing import Any

from ultralytics.models.yolo.detect import DetectionPredictor, DetectionValidator
from ultralytics.utils import ops as library

from pyops.patching.declaration import Function, Place, Swap, full_name
from pyops.patching.methods import or_stock
from pyops.patching.rebind import rebind
from pyops.patching.ultralytics import _masks, _nms

_NMS = {"nms.non_max_suppression": _nms.non_max_suppression}


def _mask_function(validator: Any) -> Function:
    """A validator stores the library's function, and later tells by it what size the masks have."""
    stock = vars(validator)["process"]
    if stock is library.process_mask:
        return or_stock(_masks.process_mask, stock)
    if stock is library.process_mask_native:
        return or_stock(_masks.process_mask_native, stock)
    return stock


@functools.cache
def _with_swapped_base(kind: type) -> type:
    """A subclass of `kind` in which `super().postprocess` comes to pyops' NMS."""
    base: Any = DetectionPredictor if issubclass(kind, DetectionPredictor) else DetectionValidator
    members: dict[str, Any] = {"postprocess": rebind(base.postprocess, _NMS, or_stock)}
    if base is DetectionValidator:
        members["process"] = property(_mask_function)
    return type(kind.__name__, (kind, type(base.__name__, (base,), members)), {})


def _postprocess(postprocess: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """For a method that gets its NMS from `super()`. It runs on a twin that shares all state."""
    kind: Any = type(self)
    twin: Any = object.__new__(_with_swapped_base(kind))
    twin.__dict__ = self.__dict__
    return postprocess(twin, *args, **kwargs)


def _unknown_release(place: Place) -> str | None:
    return _nms.unknown_release(place) or _masks.unknown_release(place)


_TASKS = "ultralytics.models.yolo"
_PREDICTOR, _VALIDATOR = [
    f"{full_name(base)}.postprocess" for base in (DetectionPredictor, DetectionValidator)
]
_SEGMENTATION_PREDICTOR = f"{_TASKS}.segment.predict.SegmentationPredictor"
# Of the swaps that share this key, a class gets the one that is nearest to it.
_nms_swap = functools.partial(
    Swap, "ultralytics:nms", what="NMS", skip=_nms.unknown_release, is_pickled=False
)

SWAPS = (
    _nms_swap(target=_PREDICTOR, replaces=_NMS, bypasses=_nms.BYPASSES),
    _nms_swap(target=_VALIDATOR, replaces=_NMS, bypasses=_nms.BYPASSES),
    *[
        _nms_swap(target=f"{owner}.postprocess", run=_postprocess, bypasses=(base, *_nms.BYPASSES))
        for owner, base in [
            (_SEGMENTATION_PREDICTOR, _PREDICTOR),
            (f"{_TASKS}.pose.val.PoseValidator", _VALIDATOR),
            (f"{_TASKS}.obb.val.OBBValidator", _VALIDATOR),
        ]
    ],
    _nms_swap(
        what="NMS and masks",
        target=f"{_TASKS}.segment.val.SegmentationValidator.postprocess",
        run=_postprocess,
        bypasses=(_VALIDATOR, *_nms.BYPASSES, *_masks.BYPASSES),
        skip=_unknown_release,
    ),
    Swap(
        "ultralytics:masks",
        "masks",
        f"{_SEGMENTATION_PREDICTOR}.construct_result",
        replaces={
            "ops.process_mask": _masks.process_mask,
            "ops.process_mask_native": _masks.process_mask_native,
        },
        bypasses=_masks.BYPASSES,
        skip=_masks.unknown_release,
        is_pickled=False,
    ),
)
