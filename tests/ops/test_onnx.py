"""RoIAlign and NMS export as standard nodes, and ONNX Runtime agrees at other sizes."""

import pytest
import torch

import pyops
from tests.helpers import export_to_onnx
from tests.ops.samples import random_boxes

AXES = {"features": [2, 3], "boxes": [0], "scores": [0], "classes": [0]}


class Head(torch.nn.Module):
    def forward(self, features, boxes, scores, classes):
        pyramid = [features, features[:, :, ::2, ::2], features[:, :, ::8, ::8]]
        return (
            pyops.roi_align(features, [boxes], (2, 3), 0.5, 2),
            pyops.multiscale_roi_align(
                pyramid, [boxes], 2, [1 / 2, 1 / 4, 1 / 16], aligned=True, canonical_scale=56
            ),
            pyops.nms(boxes, scores, 0.3, max_output=9),
            pyops.batched_nms(boxes, scores, classes, 0.2),
        )


def inputs(side, count, classes):
    boxes = random_boxes(count, 2 * side, 2 * side)
    return (
        torch.randn(1, 3, side, side),
        boxes,
        torch.randn(count),
        torch.randint(-1, classes, (count,)),
    )


@pytest.mark.parametrize("dynamo", [False, True])
def test_standard_nodes(dynamo, tmp_path):
    kinds, run = export_to_onnx(Head().eval(), inputs(24, 20, 2), AXES, tmp_path, dynamo)
    assert {("", "RoiAlign"), ("", "NonMaxSuppression")} <= kinds
    assert {domain for domain, _ in kinds} == {""}
    for arguments in (inputs(24, 20, 2), inputs(40, 70, 5)):
        torch.testing.assert_close(run(*arguments), list(Head()(*arguments)), rtol=1e-4, atol=1e-4)


class Confident(Head):
    def forward(self, features, boxes, scores, classes):
        passed = scores > 0.5
        return super().forward(features, boxes[passed], scores[passed], classes[passed])


@pytest.mark.parametrize("dynamo", [False, True])
def test_exported_where_no_box_is_left_it_runs_on_any_count(dynamo, tmp_path):
    features, boxes, scores, classes = inputs(24, 20, 2)
    none_passes = features, boxes, scores.clamp(max=0), classes
    one_passes = features, boxes, torch.eye(20)[3], classes
    _, run = export_to_onnx(Confident().eval(), none_passes, AXES, tmp_path, dynamo)
    for arguments in (none_passes, one_passes, inputs(40, 70, 5), inputs(24, 0, 2)):
        expected = list(Confident()(*arguments))
        torch.testing.assert_close(run(*arguments), expected, rtol=1e-4, atol=1e-4)
