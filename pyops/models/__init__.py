"""Thin reference models that show the ops at work. Photos are RGB in [0, 1], channels first."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

from pyops._extras import require
from pyops.models.base import Model

# Each is in the module of its name unless it has another, imported only when it is asked for.
_CLASSES = {
    "fcn": "FCN",
    "unet": "UNet",
    "segnet": "SegNet",
    "sliding_classifier": "SlidingClassifier",
    "deeppose": "DeepPose",
    "heatmap_pose": "HeatmapPose",
    "depth": "Depth",
    "fast_rcnn": "FastRCNN",
    "faster_rcnn": "FasterRCNN",
    "mask_rcnn": "MaskRCNN",
    "keypoint_rcnn": "KeypointRCNN",
    "ssd": "SSD",
    "yolo": "YOLO",
    "centernet": "CenterNet",
    "panoptic": "PanopticFPN",
    "sam": "SAM",
    "clip": "CLIP",
    "kmeans": "classical.kmeans.KMeans",
    "gmm": "classical.gmm.GMM",
    "mean_shift": "classical.mean_shift.MeanShift",
    "hog_svm": "classical.hog_svm.HogSvm",
    "dpm": "classical.dpm.DPM",
    "linemod": "classical.linemod.Linemod",
    "selective_search": "classical.proposals.SelectiveSearch",
    "edge_boxes": "classical.proposals.EdgeBoxes",
    "bing": "classical.proposals.Bing",
    "rcnn": "classical.rcnn.RCNN",
    "sds": "classical.sds.SDS",
}


def require_all() -> None:
    require("models", "timm", "lightning", "scipy", "matplotlib")


def available() -> list[str]:
    """The names that `create` takes."""
    return list(_CLASSES)


def model_class(name: str) -> type[Model]:
    if name not in _CLASSES:
        raise ValueError(f"the model must be one of {', '.join(_CLASSES)}, got {name!r}")
    require_all()
    module, _, kind = _CLASSES[name].rpartition(".")
    if module.startswith("classical."):
        require("classical", "cv2", "skimage", "sklearn")
    elif name in ("sam", "clip"):
        require("models", "transformers")
    return getattr(import_module(f"pyops.models.{module or name}"), kind)


def option_names(name: str) -> list[str]:
    return list(inspect.signature(model_class(name)).parameters)


def all_options(name: str, **options: Any) -> dict[str, Any]:
    """`options` and the model's defaults for the rest, so that a later default changes no run."""
    signature = inspect.signature(model_class(name))
    try:
        bound = signature.bind(**options)
    except TypeError as error:
        raise ValueError(f"{name} takes {', '.join(signature.parameters)}, and {error}") from None
    bound.apply_defaults()
    for key, value in bound.arguments.items():
        kind = signature.parameters[key].annotation
        if not isinstance(value, int | float if kind is float else kind):
            raise ValueError(f"{name}: an option has the wrong type: {key} is {value!r}")
    return bound.arguments


def create(name: str, **options: Any) -> Model:
    """A model by name, with the options that the docs list for it."""
    return model_class(name)(**all_options(name, **options))


def ready(name: str, **options: Any) -> Model:
    """`create`, in eval mode, for a model that has all its weights without training."""
    kind = model_class(name)
    model = create(name, **options).eval() if kind.is_ready or kind.may_be_ready else None
    if model is None or not model.is_ready:
        other = ", or set backbone to torchvision's name for its weights" * kind.may_be_ready
        raise ValueError(f"{name} has not been trained. Give a run of `pyops train {name}`{other}")
    return model


def load(path: Path | str) -> Model:
    """The model of a run of `pyops train`, or of its checkpoint file, in eval mode on the CPU."""
    require_all()
    return import_module("pyops.training.runs").load(path)[0]


__all__ = ["Model", "available", "create", "load", "ready"]
