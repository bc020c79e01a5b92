"""The pooling modules, against torchvision's."""

import math
from itertools import product

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import pyops
from pyops.nn._strides import infer_scales
from tests.helpers import assert_matches, assert_same
from tests.ops.samples import random_boxes

NAMES, STRIDES = ["0", "1", "2", "3"], [4, 8, 16, 32]


def pyramid(height, width, images=1, channels=2):
    return {
        name: torch.randn(images, channels, -(-height // stride), -(-width // stride))
        for name, stride in zip(NAMES, STRIDES, strict=True)
    }


def at_true_strides(maps, boxes):
    scales = [1 / stride for stride in STRIDES]
    return pyops.multiscale_roi_align(list(maps.values()), boxes, 3, scales, 2)


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(aligned):
    input, boxes = torch.randn(2, 3, 9, 9), random_boxes(5, 18, 18, 2)
    ours, theirs = [lib.RoIAlign((2, 3), 0.5, 2, aligned) for lib in (pyops.nn, torchvision.ops)]
    assert_matches(ours(input, rois=boxes), theirs(input, boxes))
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("names", [NAMES, ["1", "2"], ["2"]])
def test_multiscale_roi_align(names):
    maps, shapes = pyramid(608, 800, images=2), [(600, 777), (500, 800)]
    boxes = [random_boxes(20, *shape) for shape in shapes]
    ours, theirs = [lib.MultiScaleRoIAlign(names, 7, 2) for lib in (pyops.nn, torchvision.ops)]
    assert_matches(ours(maps, boxes, shapes), theirs(maps, boxes, shapes), 4)
    assert repr(ours) == repr(theirs)


def test_scales_are_not_cached_from_a_small_first_image():
    pooler = pyops.nn.MultiScaleRoIAlign(NAMES, 3, 2)
    for shape, padded in [((20, 100), (32, 128)), ((800, 1333), (800, 1344))]:
        maps, boxes = pyramid(*padded), [random_boxes(9, *shape)]
        assert_same(pooler(maps, boxes, [shape]), at_true_strides(maps, boxes))


@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from([32, 64, 128]))
def test_true_strides_for_any_image_and_padding(height, width, multiple):
    maps = pyramid(*[-(-side // multiple) * multiple for side in (height, width)])
    boxes = [random_boxes(9, height, width)]
    pooler = pyops.nn.MultiScaleRoIAlign(NAMES, 3, 2, size_divisible=multiple)
    assert_same(pooler(maps, boxes, [(height, width)]), at_true_strides(maps, boxes))


def _sizes(height, width, strides, rounding):
    return [
        torch.empty(1, 1, rounding(height / s), rounding(width / s), device="meta") for s in strides
    ]


@pytest.mark.parametrize("strides", [(4, 8, 16, 32, 64, 128), (8, 32), (16,), (32, 32)], ids=str)
@pytest.mark.parametrize(
    ("multiple", "rounding", "smallest"),
    [
        (32, math.ceil, 1),
        (64, math.ceil, 33),
        (128, math.ceil, 65),
        (1, math.ceil, 32),
        (1, math.floor, 128),
    ],
)
def test_scales_are_true_or_asked_for(strides, multiple, rounding, smallest):
    """And for a batch of ordinary size and padding, they are never asked for."""
    sides = [*range(smallest, 200, 3), 255, 257, 600, 801, 1333]
    for height, width in product(sides[::4], sides):
        padded = [-(-side // multiple) * multiple for side in (height, width)]
        if max(padded) <= strides[0] == strides[-1]:
            continue  # Maps of one cell show no ratio.
        maps = _sizes(*padded, strides, rounding)
        try:
            scales = infer_scales(maps, [(height, width)], None)
        except ValueError:
            assert max(height, width) < 160, (height, width)
        else:
            assert scales == [1 / stride for stride in strides], (height, width)


def test_a_nearly_full_side_gives_the_scale_away():
    maps, boxes = pyramid(64, 64), [random_boxes(9, 33, 62)]
    pooled = pyops.nn.MultiScaleRoIAlign(NAMES, 3, 2)(maps, boxes, [(33, 62)])
    assert_same(pooled, at_true_strides(maps, boxes))


@pytest.mark.parametrize(("image", "cells"), [(16, 8), (33, 16), (800, 67), (600, 256)])
def test_scales_in_doubt_are_asked_for(image, cells):
    """Two strides fit the first two. No power of two fits the others under a usual padding."""
    with pytest.raises(ValueError, match=r"cannot tell the scale .* Pass spatial_scales"):
        pyops.nn.MultiScaleRoIAlign(["0"], 3, 2)(
            {"0": torch.ones(1, 1, cells, cells)}, [], [(image, image)]
        )


def test_given_scales_and_alignment():
    maps, boxes = pyramid(64, 64), [random_boxes(4, 64, 64)]
    pooler = pyops.nn.MultiScaleRoIAlign(["0"], 3, 2, aligned=True, spatial_scales=[0.3])
    assert_same(pooler(maps, boxes, [(64, 64)]), pyops.roi_align(maps["0"], boxes, 3, 0.3, 2, True))


def test_no_map_has_a_wanted_name():
    with pytest.raises(ValueError, match=r"map named in \['p2'\], got \['0', '1', '2', '3'\]"):
        pyops.nn.MultiScaleRoIAlign(["p2"], 3, 2)(pyramid(64, 64), [], [(64, 64)])


def test_torchvisions_detectors_accept_it():
    pooler = pyops.nn.MultiScaleRoIAlign(NAMES, 7, 2)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = FasterRCNN(backbone, 3, min_size=64, box_roi_pool=pooler, rpn_post_nms_top_n_test=9)
    assert len(model.eval()([torch.rand(3, 64, 64)])[0]["boxes"]) > 0


def test_roi_pool():
    input, boxes = torch.randn(2, 3, 9, 9), random_boxes(5, 18, 18, 2)
    ours, theirs = [lib.RoIPool((2, 3), 0.5) for lib in (pyops.nn, torchvision.ops)]
    assert_same(ours(input, rois=boxes), theirs(input, boxes))
    assert repr(ours) == repr(theirs)


def test_mmcvs_constructor_as_mmdetection_calls_it():
    config = {"type": pyops.nn.MMCVRoIAlign, "output_size": 7, "sampling_ratio": 0}
    layer = config.pop("type")(spatial_scale=1 / 4, **config)
    input, boxes = torch.randn(2, 3, 9, 9), random_boxes(5, 36, 36, 2)
    assert layer.output_size == (7, 7)
    assert_matches(layer(input, boxes), torchvision.ops.roi_align(input, boxes, 7, 0.25, 0, True))
    with pytest.raises(ValueError, match="pool_mode must be 'avg', got 'max'"):
        pyops.nn.MMCVRoIAlign(7, pool_mode="max")


def test_symbolic_trace_of_the_pyramid_pooler():
    pooler = pyops.nn.MultiScaleRoIAlign(["0", "1"], 3, 2)
    graph = torch.fx.symbolic_trace(pooler)
    for side in 64, 256:
        maps = {str(i): torch.rand(1, 2, side // s, side // s) for i, s in enumerate((8, 16))}
        arguments = maps, [torch.tensor([[2.0, 3, side - 1, side - 9]])], [(side, side)]
        assert torch.equal(graph(*arguments), pooler(*arguments))
