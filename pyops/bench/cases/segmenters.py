"""A training step of a stock segmenter beside a patched one."""

import copy
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import pyops
from pyops.bench.case import STOCK, Case, Workload
from pyops.bench.cases import _inputs, _training

_BATCH = (2, 150, 512, 512)


def _batch(device: torch.device, shape: tuple[int, int, int, int]) -> tuple[Tensor, Tensor]:
    return torch.randn(shape[0], 3, *shape[2:]).to(device), _inputs.labels(shape).to(device)


def lraspp(device: torch.device, shape: tuple[int, int, int, int] = _BATCH) -> Workload:
    images, labels = _batch(device, shape)
    stock = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=shape[1]).to(device)
    patched = copy.deepcopy(stock)
    pyops.patch(patched, logits="low_res")

    def loss(criterion: Any) -> Callable[[Any], Tensor]:
        return lambda model: criterion(model(images)["out"], labels, ignore_index=_inputs.IGNORED)

    ours = _training.step(patched, loss(pyops.upsample_cross_entropy))
    return Workload(
        ours, {STOCK: _training.step(stock, loss(F.cross_entropy))}, compare=_training.same_step
    )


def segformer(device: torch.device, shape: tuple[int, int, int, int] = _BATCH) -> Workload:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    images, labels = _batch(device, shape)
    stock = SegformerForSemanticSegmentation(SegformerConfig(num_labels=shape[1])).to(device)
    return _training.beside_patched(stock, lambda model: model(images, labels).loss)


def deeplab(device: torch.device, shape: tuple[int, int, int, int] = (2, 19, 512, 512)) -> Workload:
    import segmentation_models_pytorch as smp

    images, labels = _batch(device, shape)
    network = smp.DeepLabV3Plus("mobilenet_v2", encoder_weights=None, classes=shape[1])
    criterion = smp.losses.FocalLoss("multiclass", ignore_index=_inputs.IGNORED)
    stock = nn.ModuleDict({"network": network, "criterion": criterion}).to(device)
    return _training.beside_patched(
        stock, lambda both: both["criterion"](both["network"](images), labels)
    )


_TITLE = "training step, 150 classes, 2x512x512"
CASES = [Case("lraspp", f"MobileNetV3 {_TITLE}", lraspp, is_model=True, is_default=False)]
if find_spec("transformers"):
    CASES.append(
        Case(
            "segformer",
            f"B0 {_TITLE}",
            segformer,
            is_model=True,
            is_default=False,
        )
    )
if find_spec("segmentation_models_pytorch"):
    _FOCAL = "MobileNetV2 training step with smp's focal loss, 19 classes, 2x512x512"
    CASES.append(Case("deeplabv3plus", _FOCAL, deeplab, is_model=True, is_default=False))
