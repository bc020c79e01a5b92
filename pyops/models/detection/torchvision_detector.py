"""Torchvision's detectors, with pyops' ops swapped in."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision import models

import pyops
from pyops.io.weights import read_state_dict
from pyops.models.common.model import (
    BACKBONE,
    Detections,
    Detector,
    Example,
    Loss,
    at_least,
    checked,
)
from pyops.models.common.resizing import DEFAULT_SIZE

_COCO_CLASSES = 90
# The layers whose size depends on the number of classes or keypoints.
_LAST_LAYERS = "_predictor.", "classification_head."
# These feed coordinates or losses, for which 16 bits are too few.
_HEADS = "rpn.head", "head", *[f"roi_heads.{n}_predictor" for n in ("box", "mask", "keypoint")]


class FromTorchvision(Detector):
    """`net` is torchvision's model, on a backbone from timm or as torchvision builds it.

    Args:
        size: the longer side at which it sees photos.
        backbone: a name in timm, or that of one of torchvision's detectors.
        weights: for the latter, a checkpoint file in place of the download.
    """

    #: Whether it was given all its weights, and so can predict without training.
    has_all_weights = False
    #: How the names of torchvision's detectors of this kind begin.
    family: ClassVar[str]
    #: Further arguments for torchvision's builder.
    head_options: Mapping[str, Any] = {}

    def __init__(
        self,
        num_classes: int | None = None,
        size: int | None = None,
        backbone: str = BACKBONE,
        pretrained: bool = True,
        weights: Path | str | None = None,
    ) -> None:
        super().__init__()
        at_least(1, num_classes=1 if num_classes is None else num_classes)
        builders = models.list_models(models.detection)
        if backbone in builders and backbone.startswith(self.family):
            state = _load_state(backbone, pretrained, weights)
            self._build_stock(backbone, state, num_classes, size, weights or backbone)
        elif weights or backbone in builders:
            choices = ", ".join(name for name in builders if name.startswith(self.family))
            raise ValueError(
                f"for torchvision's weights, backbone must be one of "
                f"{choices or 'a timm network'}, got {backbone!r}"
            )
        else:
            num_labels = (num_classes or _COCO_CLASSES) + 1
            self.net = self.build(num_labels, size or DEFAULT_SIZE, backbone, pretrained)
        for name, part in self.net.named_modules():
            if name in _HEADS:
                part.register_forward_hook(_in_float32)
            elif name.endswith("anchor_generator"):
                part.register_forward_pre_hook(_for_float32_maps)
        pyops.patch(self, masks="rle")

    def build(self, num_labels: int, size: int, backbone: str, pretrained: bool) -> Any:
        """On a backbone from timm. `num_labels` counts the background."""
        raise NotImplementedError

    def _build_stock(
        self,
        name: str,
        state: dict[str, Tensor] | None,
        num_classes: int | None,
        size: int | None,
        origin: Path | str,
    ) -> None:
        sizes = {"min_size": size, "max_size": size} if size and "rcnn" in name else {}
        options = {**self.head_options, **sizes}
        meta = models.get_model_weights(name).DEFAULT.meta
        labels = len(meta["categories"]) if num_classes is None else num_classes + 1

        def build(labels: int) -> Any:
            return models.get_model(name, weights_backbone=None, num_classes=labels, **options)

        self.net = build(labels)
        if state is None:
            return
        if num_classes is None and (mismatched := _mismatched_keys(self.net, state)):
            labels = labels * len(state[mismatched[0]]) // len(self.net.state_dict()[mismatched[0]])
            self.net = build(labels)
        mismatched = _mismatched_keys(self.net, state)
        try:
            self.net.load_state_dict(state | {k: self.net.state_dict()[k] for k in mismatched})
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            raise ValueError(f"{origin} does not hold the weights of {name}: {reason}") from None
        self.has_all_weights = not mismatched
        numbers = list(map(str, range(labels)))
        names = meta["categories"] if labels == len(meta["categories"]) else numbers
        self.names = [label.replace("N/A", "") for label in names[1:]]
        self.keypoint_names = meta.get("keypoint_names", [])

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return getattr(self.net.backbone, "body", self.net.backbone).parameters()

    def forward(self, photos: Sequence[Tensor], targets: Sequence[Example] | None = None) -> Any:
        """As torchvision's: losses by name in training mode, and otherwise detections."""
        return self.net(checked(photos), targets)

    def loss(self, batch: Sequence[Example]) -> Loss:
        losses = self([example["photo"] for example in batch], batch)
        return Loss.of_mean(torch.stack(list(losses.values())).sum(), len(batch))

    def predict(self, photos: Sequence[Tensor]) -> list[Detections]:
        return self(photos)


def _in_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32)).contiguous()
    if isinstance(outputs, dict):
        return {key: _in_float32(module, inputs, output) for key, output in outputs.items()}
    return [_in_float32(module, inputs, output) for output in outputs]


def _for_float32_maps(module: nn.Module, inputs: tuple[Any, list[Tensor]]) -> tuple[Any, ...]:
    """Keeps anchors in float32. The generator reads only its maps' type and spatial size."""
    images, maps = inputs
    return images, [_in_float32(module, inputs, features[:0]) for features in maps]


def _mismatched_keys(net: nn.Module, state: dict[str, Tensor]) -> list[str]:
    """The last layers that were saved for other classes or keypoints."""
    return [
        key
        for key, tensor in net.state_dict().items()
        if any(part in key for part in _LAST_LAYERS)
        and getattr(state.get(key), "shape", tensor.shape) != tensor.shape
    ]


def _load_state(name: str, pretrained: bool, path: Path | str | None) -> dict[str, Tensor] | None:
    published = models.get_model_weights(name)
    if path:
        state = read_state_dict(Path(path))
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        is_published = Path(published.COCO_V1.url).stem.endswith(digest[:8])
    elif pretrained:
        try:
            state, is_published = published.COCO_V1.get_state_dict(check_hash=True), True
        except OSError as error:
            raise ValueError(
                f"{name}'s weights could not be downloaded (`weights` takes a file): {error}"
            ) from error
    else:
        return None
    return without_epsilon(state) if is_published and name.endswith("resnet50_fpn") else state


def without_epsilon(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights with which batch normalisation acts as it would with no epsilon.

    Torchvision's first three R-CNNs were trained so, and it builds them so only when it downloads.
    """
    norms = [key.removesuffix("running_var") for key in state if key.endswith("running_var")]
    gains = {f"{norm}weight": (1 + 1e-5 / state[f"{norm}running_var"]).sqrt() for norm in norms}
    return state | {key: state[key] * gain for key, gain in gains.items()}
