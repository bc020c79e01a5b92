"""A training step of a stock segmenter beside a patched one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import pyops
from pyops.bench.case import STOCK, Workload
from pyops.bench.cases import _inputs, _models, _training

_BATCH = (2, 150, 512, 512)


def _batch(device: torch.device, shape: tuple[int, int, int, int]) -> tuple[Tensor, Tensor]:
    return torch.randn(shape[0], 3, *shape[2:]).to(device), _inputs.labels(shape).to(device)


def lraspp(device: torch.device, shape: tuple[int, int, int, int] = _BATCH) -> Workload:
    images, labels = _batch(device, shape)
    stock = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=shape[1]).to(device)
    patched = _models.patched_copy(stock, logits="low_res")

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


def _with_criterion(
    network: nn.Module, criterion: nn.Module, images: Tensor, labels: Tensor
) -> Workload:
    """For libraries whose loss is a module of its own, which is the part that `patch` swaps."""
    stock = nn.ModuleDict({"network": network, "criterion": criterion}).to(images.device)
    return _training.beside_patched(
        stock, lambda both: both["criterion"](both["network"](images), labels)
    )


def deeplab(device: torch.device, shape: tuple[int, int, int, int] = (2, 19, 512, 512)) -> Workload:
    import segmentation_models_pytorch as smp

    images, labels = _batch(device, shape)
    network = smp.DeepLabV3Plus("mobilenet_v2", encoder_weights=None, classes=shape[1])
    criterion = smp.losses.FocalLoss("multiclass", ignore_index=_inputs.IGNORED)
    return _with_criterion(network, criterion, images, labels)


def unet(device: torch.device, shape: tuple[int, ...] = (1, 14, 96, 96, 96)) -> Workload:
    """MONAI's residual UNet on a CT patch, with the 14 classes of the BTCV organs."""
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet

    volumes = torch.randn(shape[0], 1, *shape[2:]).to(device)
    labels = torch.randint(shape[1], volumes.shape).to(device)
    network = UNet(3, 1, shape[1], (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)
    criterion = DiceCELoss(to_onehot_y=True, softmax=True)
    return _with_criterion(network, criterion, volumes, labels)


CASES = [
    _models.model_case(
        "lraspp",
        'LR-ASPP, MobileNetV3: training step at 2x512x512, 150 classes, with logits="low_res"',
        lraspp,
    ),
    _models.model_case(
        "segformer", "SegFormer-B0: training step at 2x512x512, 150 classes", segformer
    ),
    _models.model_case(
        "deeplabv3plus",
        "DeepLabV3+, MobileNetV2: training step at 2x512x512, 19 classes, with smp's FocalLoss",
        deeplab,
    ),
    _models.model_case(
        "monai_unet",
        "MONAI's UNet: training step on a 96x96x96 patch, 14 classes, with DiceCELoss",
        unet,
    ),
]
