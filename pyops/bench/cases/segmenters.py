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
from pyops.bench.case import STOCK, Agreement, Call, Case, Workload
from pyops.bench.cases import _inputs

_BATCH = (2, 150, 512, 512)


def _step(model: nn.Module, loss: Callable[[Any], Tensor]) -> Call:
    optimiser = torch.optim.SGD(model.train().parameters(), lr=1e-4, momentum=0.9)

    def step() -> tuple[Tensor, list[Any]]:
        torch.manual_seed(0)  # For dropout.
        optimiser.zero_grad()
        value = loss(model)
        value.backward()
        optimiser.step()
        return value.detach(), [parameter.grad for parameter in model.parameters()]

    return step


def _same_step(ours: Any, theirs: Any) -> Agreement:
    loss = float((ours[0] / theirs[0] - 1).abs())
    first, second = [torch.cat([grad.flatten() for grad in step[1]]) for step in (ours, theirs)]
    gradient = float((first - second).norm() / second.norm())
    detail = f"the loss differs by {loss:.0e} of itself, and the gradient by {gradient:.0e}"
    return Agreement(loss < 1e-3 and gradient < 1e-2, detail)


def _batch(device: torch.device, shape: tuple[int, int, int, int]) -> tuple[Tensor, Tensor]:
    return torch.randn(shape[0], 3, *shape[2:]).to(device), _inputs.labels(shape).to(device)


def lraspp(device: torch.device, shape: tuple[int, int, int, int] = _BATCH) -> Workload:
    images, labels = _batch(device, shape)
    stock = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=shape[1]).to(device)
    patched = copy.deepcopy(stock)
    pyops.patch(patched, logits="low_res")

    def loss(criterion: Any) -> Callable[[Any], Tensor]:
        return lambda model: criterion(model(images)["out"], labels, ignore_index=_inputs.IGNORED)

    ours = _step(patched, loss(pyops.upsample_cross_entropy))
    return Workload(ours, {STOCK: _step(stock, loss(F.cross_entropy))}, compare=_same_step)


def segformer(device: torch.device, shape: tuple[int, int, int, int] = _BATCH) -> Workload:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    images, labels = _batch(device, shape)
    stock = SegformerForSemanticSegmentation(SegformerConfig(num_labels=shape[1])).to(device)
    patched = copy.deepcopy(stock)
    pyops.patch(patched)
    ours, theirs = [
        _step(model, lambda model: model(images, labels).loss) for model in (patched, stock)
    ]
    return Workload(ours, {STOCK: theirs}, compare=_same_step)


_TITLE = "training step, 150 classes, 2x512x512"
CASES = [
    Case(
        "lraspp", f"MobileNetV3 {_TITLE}", lraspp, cpu={STOCK: 1.8}, is_model=True, is_default=False
    )
]
if find_spec("transformers"):
    CASES.append(
        Case(
            "segformer",
            f"B0 {_TITLE}",
            segformer,
            cpu={STOCK: 1.4},
            is_model=True,
            is_default=False,
        )
    )
