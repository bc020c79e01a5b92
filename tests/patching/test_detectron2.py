"""Detectron2's real models. docs/development.md says how to install it for these tests."""

import pytest
import torch

import pyops
from tests.helpers import assert_same
from tests.ops.samples import random_boxes
from tests.patching import detectors
from tests.patching.examples.detectron2 import build
from tests.patching.pairs import called_operators, stock_and_patched

pytest.importorskip("detectron2.modeling")

from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage


@pytest.mark.parametrize("kind", ["ROIAlign", "ROIAlignV2", "ROIPool"])
@pytest.mark.parametrize("strides", [[4, 8, 16, 32], [16]])
def test_poolers(kind, strides):
    maps = [
        torch.randn(2, 3, 640 // s, 640 // s, dtype=torch.float64, requires_grad=True)
        for s in strides
    ]
    # Detectron2's level rule differs from torchvision's just below these sides.
    edges = torch.tensor([[0, 0, side, side] for side in (111.99995, 112, 223.9999, 448)])
    boxes = [Boxes(random_boxes(30, 640, 640)), Boxes(edges)]
    if kind == "ROIPool":
        maps = [level.detach().float().requires_grad_() for level in maps]
    stock, patched = stock_and_patched(ROIPooler(3, [1 / s for s in strides], 0, kind))
    results = [
        (out := pooler(maps, boxes), torch.autograd.grad(out.square().sum(), maps))
        for pooler in (stock, patched)
    ]
    torch.testing.assert_close(*results)
    assert not [
        name for name in called_operators(patched, maps, boxes) if name.startswith("torchvision")
    ]


@pytest.mark.parametrize("is_hooked_later", [False, True])
def test_hooks_on_the_levels(is_hooked_later):
    poolers = stock_and_patched(ROIPooler(3, [1 / 4, 1 / 8], 0, "ROIAlignV2"))
    for pooler in poolers:
        pooler.level_poolers[0].register_forward_hook(lambda *args: args[-1] + 1)
    if not is_hooked_later:
        report = pyops.patch(poolers[1])
        assert [entry.reason for entry in report.entries] == ["its levels have hooks", None, None]
    arguments = (
        [torch.randn(1, 2, 16, 16), torch.randn(1, 2, 8, 8)],
        [Boxes(random_boxes(5, 64, 64))],
    )
    torch.testing.assert_close(*[pooler(*arguments) for pooler in poolers])


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_integer_boxes_and_quantized_maps():
    maps, rois = torch.rand(1, 2, 8, 8), torch.tensor([[0, 1, 1, 6, 7]])
    quantized = torch.quantize_per_tensor(maps, 0.01, 0, torch.quint8)
    for arguments in (maps, rois), (quantized, rois.float()):
        assert_same(*[own(*arguments) for own in stock_and_patched(ROIAlign(2, 0.5, 2))])


def test_losses_and_gradients():
    (image,), (target,) = detectors.generated()
    truth = Instances(
        (80, 100),
        gt_boxes=Boxes(target["boxes"]),
        gt_classes=target["labels"],
        gt_masks=BitMasks(target["masks"]),
    )
    results = []
    for model in stock_and_patched(build("GeneralizedRCNN")):
        torch.manual_seed(1)
        with EventStorage():
            losses = model([{"image": 255 * image, "instances": truth}])
        sum(losses.values()).backward()
        results.append((losses, [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
