from functools import partial
from importlib import import_module

import torch

from tests.patching.detectors import generated
from tests.patching.examples import Example
from tests.patching.examples.torchvision import one_stage

SMP = "segmentation_models_pytorch"


def build(library, name, **options):
    return getattr(import_module(f"{library}.losses"), name)(**options)


def loss_and_gradient(loss, label_shape=(2, 5, 6)):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 3, 5, 6, generator=generator).requires_grad_()
    value = loss(logits, torch.randint(3, label_shape, generator=generator))
    return value.detach(), torch.autograd.grad(value, logits)


def train(model):
    images, (target,) = generated()
    return model.train()(images, [target | {"labels": target["labels"] % 3}])


_BOTH_PASSES = {"class_sums": 1, "class_sums_backward": 1}

EXAMPLES = [
    *[
        Example(
            f"smp {name}",
            SMP,
            partial(build, SMP, name, mode="multiclass"),
            loss_and_gradient,
            _BOTH_PASSES,
        )
        for name in ("DiceLoss", "JaccardLoss", "TverskyLoss", "FocalLoss")
    ],
    *[
        Example(
            f"MONAI {name}",
            "monai",
            partial(build, "monai", name, softmax=True, to_onehot_y=True),
            partial(loss_and_gradient, label_shape=(2, 1, 5, 6)),
            _BOTH_PASSES,
        )
        for name in ("DiceLoss", "DiceCELoss")
    ],
    *[
        Example(
            f"{kind} training",
            "torchvision",
            partial(one_stage, kind),
            train,
            {"class_sums": 1, "loss_from_sums": 1},
            harmless=("_log_api_usage_once",),
        )
        for kind in ("RetinaNet", "FCOS")
    ],
]
