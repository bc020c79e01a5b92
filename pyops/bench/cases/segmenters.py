"""A training step of a stock segmenter beside a patched one."""

import copy
from collections.abc import Callable
from functools import partial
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


def _with_own_loss(
    stock: nn.Module, device: torch.device, shape: tuple[int, int, int, int]
) -> Workload:
    images, labels = _batch(device, shape)
    return _training.beside_patched(
        stock.to(device), lambda model: model(images, labels=labels).loss
    )


def segformer(device: torch.device, shape: tuple[int, int, int, int] = _BATCH) -> Workload:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    stock = SegformerForSemanticSegmentation(SegformerConfig(num_labels=shape[1]))
    return _with_own_loss(stock, device, shape)


def upernet(
    device: torch.device, shape: tuple[int, int, int, int] = (2, 150, 256, 256)
) -> Workload:
    from transformers import ConvNextConfig, UperNetConfig, UperNetForSemanticSegmentation

    backbone = ConvNextConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = UperNetConfig(backbone_config=backbone, auxiliary_in_channels=384, num_labels=shape[1])
    return _with_own_loss(UperNetForSemanticSegmentation(config), device, shape)


_TITLE = "training step, 150 classes"
_model_case = partial(Case, is_model=True, is_default=False)
CASES = [_model_case("lraspp", f"MobileNetV3 {_TITLE}, 2x512x512", lraspp)]
if find_spec("transformers"):
    CASES += [
        _model_case("segformer", f"B0 {_TITLE}, 2x512x512", segformer),
        _model_case("upernet", f"ConvNeXt-T {_TITLE}, 2x256x256", upernet),
    ]
