"""Torchvision's segmenters with low-resolution logits."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.models import segmentation

import pyops
from tests.helpers import assert_same
from tests.patching.pairs import assert_same_training, stock_and_patched

MODELS = {
    "fcn_resnet50": {"aux_loss": True},
    "deeplabv3_mobilenet_v3_large": {"aux_loss": True},
    "lraspp_mobilenet_v3_large": {},
}


def build(name="lraspp_mobilenet_v3_large"):
    return getattr(segmentation, name)(
        weights_backbone=None, num_classes=5, **MODELS[name]
    ).double()


def batch(seed=0):
    images = torch.rand(
        2, 3, 49, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
    )
    return images, (images[:, 0] * 6).long().where(images[:, 0] * 6 < 5, 255)


def loss_with(criterion):
    def loss(model, step):
        images, labels = batch(step % 3)
        return sum(criterion(logits, labels, ignore_index=255) for logits in model(images).values())

    return loss


STOCK_LOSS, FUSED_LOSS = loss_with(F.cross_entropy), loss_with(pyops.upsample_cross_entropy)


@pytest.mark.parametrize("name", MODELS)
def test_losses_gradients_and_eval_outputs(name):
    stock, patched = stock_and_patched(build(name), logits="low_res")
    results = []
    for model, loss in (stock, STOCK_LOSS), (patched, FUSED_LOSS):
        torch.manual_seed(1)
        value = loss(model, 0)
        results.append((value, torch.autograd.grad(value, list(model.parameters()))))
    torch.testing.assert_close(*results)
    assert_same(patched.eval()(batch()[0]), stock.eval()(batch()[0]))
    assert all(logits.shape[-1] <= 8 for logits in patched.train()(batch()[0]).values())


@pytest.mark.slow
def test_thirty_training_steps():
    assert_same_training(*stock_and_patched(build(), logits="low_res"), STOCK_LOSS, FUSED_LOSS)


def test_fused_evaluation():
    (images, labels), (stock, patched) = (
        batch(),
        stock_and_patched(build().eval(), logits="low_res_always"),
    )
    small, full = patched(images)["out"], stock(images)["out"]
    assert small.shape == (2, 5, 7, 8)
    assert_same(
        *[pyops.confusion_matrix(logits, labels, 5, ignore_index=255) for logits in (small, full)]
    )


def test_by_default_it_says_what_to_ask_for():
    report = pyops.patch(build())
    assert not report.changed
    assert "logits='low_res'" in str(report)


def test_compiled_whole_under_autocast():
    (images, labels), (_, model) = (
        batch(),
        stock_and_patched(build().float().eval(), logits="low_res_always"),
    )

    @torch.autocast("cpu", torch.bfloat16)
    def loss():
        return pyops.upsample_cross_entropy(model(images.float())["out"], labels, ignore_index=255)

    assert_same(torch.compile(loss, fullgraph=True, backend="eager")(), loss())
