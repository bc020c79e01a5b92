"""Detectron2's real models. docs/development.md says how to install it for these tests."""

import pickle

import pytest
import torch

from tests.helpers import assert_same
from tests.ops.samples import random_boxes
from tests.patching import detectors
from tests.patching.pairs import called_operators, stock_and_patched

modeling = pytest.importorskip("detectron2.modeling")

from detectron2.config import get_cfg  # noqa: E402
from detectron2.modeling.poolers import ROIPooler  # noqa: E402
from detectron2.structures import BitMasks, Boxes, Instances  # noqa: E402
from detectron2.utils.events import EventStorage  # noqa: E402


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


def build(architecture):
    config, levels = get_cfg(), ["p2", "p3", "p4", "p5"]
    stages = ["res2", "res3", "res4", "res5"]
    settings = {
        "DEVICE": "cpu",
        "META_ARCHITECTURE": architecture,
        "MASK_ON": True,
        "BACKBONE.NAME": "build_resnet_fpn_backbone",
        "RESNETS.DEPTH": 18,
        "RESNETS.RES2_OUT_CHANNELS": 64,
        "RESNETS.NORM": "GN",
        "RESNETS.OUT_FEATURES": stages,
        "FPN.IN_FEATURES": stages,
        "FPN.OUT_CHANNELS": 32,
        "RPN.IN_FEATURES": levels,
        "RPN.POST_NMS_TOPK_TEST": 30,
        "ROI_HEADS.NAME": "StandardROIHeads",
        "ROI_HEADS.IN_FEATURES": levels,
        "ROI_HEADS.NUM_CLASSES": 5,
        "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
        "ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "ROI_BOX_HEAD.NUM_FC": 1,
        "ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
        "ROI_MASK_HEAD.CONV_DIM": 16,
        "ANCHOR_GENERATOR.SIZES": [[32]],
    }
    config.MODEL.merge_from_list([item for pair in settings.items() for item in pair])
    model = modeling.build_model(config)
    model.roi_heads.mask_head.predictor.weight.data *= 1000
    return model


@pytest.mark.parametrize("architecture", ["GeneralizedRCNN", "PanopticFPN"])
@torch.no_grad()
def test_inference(architecture):
    inputs = [{"image": 255 * detectors.generated()[0][0], "height": 120, "width": 150}]
    stock, patched = stock_and_patched(build(architecture).eval())
    patched = pickle.loads(pickle.dumps(patched))
    expected, actual = [model(inputs)[0]["instances"] for model in (stock, patched)]
    assert {"pyops::paste_masks", "pyops::multiscale_roi_align"} <= called_operators(
        patched, inputs
    )
    assert expected.pred_masks.any()
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor, rtol=0, atol=1e-3
    )
    assert_same(actual.pred_classes, expected.pred_classes)
    assert (actual.pred_masks != expected.pred_masks).sum() < 1e-3 * expected.pred_masks.sum()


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
