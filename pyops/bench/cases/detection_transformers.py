"""Transformers' models with deformable attention, stock beside patched, with seeded weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import pyops
from pyops.bench.case import Workload, within
from pyops.bench.cases import _inputs, _models, _training
from pyops.bench.cases._models import Size

_CLASSES, _OBJECTS = 80, 4
_LAST_STAGES = ["stage2", "stage3", "stage4"]


def _deformable_detr() -> nn.Module:
    from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(out_features=_LAST_STAGES)
    config = DeformableDetrConfig(backbone_config=backbone, num_labels=_CLASSES)
    return DeformableDetrForObjectDetection(config)


def _rt_detr() -> nn.Module:
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    widths = [64, 128, 256, 512]
    backbone = RTDetrResNetConfig(
        depths=[2] * 4, hidden_sizes=widths, layer_type="basic", out_features=_LAST_STAGES
    )
    config = RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=_CLASSES,
    )
    return RTDetrForObjectDetection(config)


def _mask2former() -> nn.Module:
    from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation

    return Mask2FormerForUniversalSegmentation(Mask2FormerConfig(num_labels=_CLASSES))


def box_targets(boxes: Tensor, classes: Tensor, size: Size) -> dict[str, Any]:
    corners = boxes / boxes.new_tensor(size[::-1]).repeat(2)
    centres, sides = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    return {"labels": [{"class_labels": classes, "boxes": torch.cat([centres, sides], dim=1)}]}


def mask_targets(boxes: Tensor, classes: Tensor, size: Size) -> dict[str, Any]:
    filled = boxes.new_ones(len(boxes), 28, 28)
    masks = pyops.paste_masks(filled, boxes, size, convention="detectron2")
    return {"mask_labels": [masks.float()], "class_labels": [classes]}


def training(
    device: torch.device,
    build: Callable[[], nn.Module],
    targets: Callable[[Tensor, Tensor, Size], dict[str, Any]],
    size: Size,
) -> Workload:
    image = torch.randn(1, 3, *size).to(device)
    boxes = _inputs.scaled_boxes(_OBJECTS, size).to(device)
    labels = targets(boxes, torch.arange(_OBJECTS, device=device), size)
    return _training.beside_patched(build().to(device), lambda model: model(image, **labels).loss)


def inference(device: torch.device, build: Callable[[], nn.Module], size: Size) -> Workload:
    image = torch.randn(1, 3, *size).to(device)

    def detect(model: nn.Module) -> tuple[Tensor, Tensor]:
        output = model(image)
        return output.logits, output.pred_boxes

    return _models.inference(build().eval().to(device), detect, within(1e-3))


CASES = [
    _models.model_case(
        "deformable_detr",
        "Deformable DETR, ResNet-50: inference at 320x416",
        partial(inference, build=_deformable_detr, size=(320, 416)),
    ),
    _models.model_case(
        "deformable_detr/training",
        "Deformable DETR, ResNet-50: training step at 320x416 with 4 objects",
        partial(training, build=_deformable_detr, targets=box_targets, size=(320, 416)),
    ),
    _models.model_case(
        "rt_detr/training",
        "RT-DETR, ResNet-18: training step at 480x480 with 4 objects",
        partial(training, build=_rt_detr, targets=box_targets, size=(480, 480)),
    ),
    _models.model_case(
        "mask2former/training",
        "Mask2Former, Swin-T: training step at 320x320 with 4 objects",
        partial(training, build=_mask2former, targets=mask_targets, size=(320, 320)),
    ),
]
