"""One record for each model. A model's code is imported only when it is asked for."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal

from pyops._extras import require
from pyops.models.common.model import Model
from pyops.models.common.task import Task

_EXTRAS = {
    "models": ("timm", "lightning", "scipy", "matplotlib", "transformers"),
    "classical": ("cv2", "skimage", "sklearn"),
}


def require_extra(extra: str = "models") -> None:
    for name in "models", extra:
        require(name, *_EXTRAS[name])


@dataclass(frozen=True)
class ModelSpec:
    #: The model's class and its `Task`, as paths below `pyops.models`.
    class_path: str
    task_path: str
    extra: Literal["models", "classical"] = "models"
    #: By gradient descent on `loss`, by one call of `fit`, or not at all.
    training: Literal["gradients", "fit", "none"] = "gradients"
    #: When it can predict without a training run.
    is_ready: Literal["never", "always", "with_torchvision_weights", "with_checkpoint"] = "never"
    #: The options that it takes beyond those of its task.
    takes: tuple[str, ...] = ()

    def _import(self, path: str) -> Any:
        require_extra(self.extra)
        return resolve_name(f"pyops.models.{path}")

    @property
    def model_class(self) -> type[Model]:
        return self._import(self.class_path)

    @property
    def task(self) -> Task:
        return self._import(self.task_path)


_BOXES, _MASKS = "detection.task:BOXES", "detection.task:MASKS"
_PROPOSALS = ("proposals",)
_segmenter = partial(ModelSpec, task_path="segmentation.task:SEGMENTATION")
_torchvision = partial(ModelSpec, is_ready="with_torchvision_weights")
_pretrained = partial(ModelSpec, training="none", is_ready="always")
_classical = partial(ModelSpec, extra="classical", training="fit")
_clustering = partial(_classical, task_path="classical.task:CLUSTERING", is_ready="always")
_proposer = partial(_pretrained, task_path="detection.recall:PROPOSALS", extra="classical")

MODELS = {
    "fcn": _segmenter("segmentation.fcn:FCN"),
    "unet": _segmenter("segmentation.unet:UNet"),
    "segnet": _segmenter("segmentation.segnet:SegNet"),
    "sliding_classifier": _segmenter("segmentation.sliding_classifier:SlidingClassifier"),
    "deeppose": ModelSpec("pose.deeppose:DeepPose", "pose.task:POSE"),
    "heatmap_pose": ModelSpec("pose.heatmap_pose:HeatmapPose", "pose.task:POSE"),
    "depth": ModelSpec("depth.model:Depth", "depth.task:DEPTH"),
    "fast_rcnn": ModelSpec("detection.rcnn:FastRCNN", _BOXES, takes=_PROPOSALS),
    "faster_rcnn": _torchvision("detection.rcnn:FasterRCNN", _BOXES),
    "mask_rcnn": _torchvision("detection.rcnn:MaskRCNN", _MASKS),
    "keypoint_rcnn": _torchvision("detection.rcnn:KeypointRCNN", "detection.task:POSES"),
    "ssd": _torchvision("detection.ssd:SSD", _BOXES),
    "yolo": ModelSpec("detection.yolo:YOLO", _BOXES),
    "centernet": ModelSpec("detection.centernet:CenterNet", _BOXES),
    "panoptic": ModelSpec("panoptic.model:PanopticFPN", "panoptic.task:PANOPTIC"),
    "sam": _pretrained("prompted.sam:SAM", "prompted.task:PROMPTED_MASKS"),
    "sam_video": _pretrained("prompted.sam_video:SAMVideo", "prompted.video_task:TRACKING"),
    "clip": ModelSpec(
        "prompted.clip:CLIP", "prompted.clip_task:LABELS", is_ready="with_checkpoint"
    ),
    "kmeans": _clustering("classical.clustering:KMeans"),
    "gmm": _clustering("classical.clustering:GMM"),
    "mean_shift": _clustering("classical.clustering:MeanShift"),
    "hog_svm": _classical("classical.hog_svm:HogSvm", _BOXES),
    "dpm": _classical("classical.dpm:DPM", _BOXES),
    "linemod": _classical("classical.linemod:Linemod", "classical.task:TEMPLATES"),
    "selective_search": _proposer("detection.proposers:SelectiveSearch"),
    "edge_boxes": _proposer("detection.proposers:EdgeBoxes"),
    "bing": _proposer("detection.proposers:Bing"),
    "objectness": _classical("detection.objectness:Objectness", "detection.recall:PROPOSALS"),
    "rcnn": _classical("classical.rcnn:RCNN", _BOXES, takes=_PROPOSALS),
    "sds": _classical("classical.sds:SDS", _MASKS, takes=_PROPOSALS),
}


def available() -> list[str]:
    """Returns the names of all the reference models, as [`pyops.models.create`][] takes them."""
    return list(MODELS)


def lookup(name: str) -> ModelSpec:
    if name not in MODELS:
        raise ValueError(f"the model must be one of {', '.join(MODELS)}, got {name!r}")
    return MODELS[name]


def refuse_options(name: str, unused: Iterable[str]) -> None:
    if option := min(unused, default=None):
        raise ValueError(f"{name} has no use for --{option.replace('_', '-')}")


def require_options_apply(name: str, given: Iterable[str]) -> None:
    """Refuses the options that are for other models."""
    spec = lookup(name)
    refuse_options(name, set(given) - {"items", "exif", *spec.task.options, *spec.takes})


def option_names(name: str) -> list[str]:
    return list(inspect.signature(lookup(name).model_class).parameters)


def with_defaults(name: str, **options: Any) -> dict[str, Any]:
    """All of a model's options. A run saves them all, so that a later default cannot change it."""
    signature = inspect.signature(lookup(name).model_class)
    try:
        bound = signature.bind(**options)
    except TypeError as error:
        raise ValueError(f"{name} takes {', '.join(signature.parameters)}, and {error}") from None
    bound.apply_defaults()
    for key, value in bound.arguments.items():
        expected = signature.parameters[key].annotation
        if not isinstance(value, int | float if expected is float else expected):
            raise ValueError(f"{name}: an option has the wrong type: {key} is {value!r}")
    return bound.arguments


def create(name: str, **options: Any) -> Model:
    """Builds a reference model by name.

    Args:
        name: One of the names that [`pyops.models.available`][] returns.
        **options: The model's own options, such as `num_classes`.

    Returns:
        The new model.

    Raises:
        ValueError: If the name is unknown, or an option is unknown, missing or of the wrong type.
        ModuleNotFoundError: If the extra that the model needs is not installed.
    """
    return lookup(name).model_class(**with_defaults(name, **options))


def ready(name: str, **options: Any) -> Model:
    """Builds a model that can predict without training, such as SAM or a pretrained detector.

    Args:
        name: One of the names that [`pyops.models.available`][] returns.
        **options: The model's own options, as for [`pyops.models.create`][].

    Returns:
        The model, in eval mode.

    Raises:
        ValueError: If the model would have untrained weights with these options, or as `create`
            does.
    """
    untrained = f"{name} has not been trained. Give a run of `pyops train {name}`"
    if lookup(name).is_ready == "never":
        raise ValueError(untrained)
    model = create(name, **options).eval()
    if lookup(name).is_ready == "with_torchvision_weights" and not model.has_all_weights:
        raise ValueError(f"{untrained}, or set backbone to torchvision's name for its weights")
    if lookup(name).is_ready == "with_checkpoint" and not model.has_all_weights:
        raise ValueError(f"{untrained}, or a pretrained checkpoint in place of a backbone")
    return model
