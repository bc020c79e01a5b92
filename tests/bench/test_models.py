"""The cases of whole models, at small sizes."""

from functools import partial

import pytest
import torch
from torch import nn
from torchvision.models import detection

from pyops.bench.cases import _models, detectors, detectron2, photo_to_result, segmenters
from tests.bench.test_cases import CPU, needs

_SIZE = (48, 64)
_SMALL = {"min_size": 64, "max_size": 64}
_KEYPOINT_RCNN = partial(
    detection.keypointrcnn_resnet50_fpn,
    rpn_post_nms_top_n_test=8,
    box_detections_per_img=2,
    **_SMALL,
)
_RETINANET = partial(detection.retinanet_resnet50_fpn, **_SMALL)
_DETECTRON2 = (
    *("MODEL.RPN.POST_NMS_TOPK_TEST", 8),
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0),
    *("TEST.DETECTIONS_PER_IMAGE", 3),
)
_VIT = {"hidden_size": 24, "num_hidden_layers": 1, "part_features": 8}

BUILDS = {
    "keypoint_rcnn": ([], lambda: detectors.inference(CPU, _KEYPOINT_RCNN, torch.rand(3, *_SIZE))),
    "retinanet": ([], lambda: detectors.training(CPU, _RETINANET, torch.rand(3, *_SIZE))),
    "detectron2": (["detectron2"], lambda: detectron2.mask_rcnn(CPU, (128, 128), _DETECTRON2)),
    "mask2former": (["transformers"], lambda: photo_to_result.mask2former(CPU, _SIZE, side=64)),
    "vitpose": (["transformers"], lambda: photo_to_result.vitpose(CPU, _SIZE, 2, **_VIT)),
    "monai_unet": (["monai"], lambda: segmenters.unet(CPU, (1, 3, 32, 32, 32))),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        pytest.param(build, id=name, marks=needs(*libraries))
        for name, (libraries, build) in BUILDS.items()
    ],
)
def test_the_patched_model_agrees(build):
    torch.manual_seed(0)
    workload = build()
    (stock,) = workload.peers.values()
    agreement = workload.compare(workload.ours(), stock())
    assert agreement.ok, agreement.detail
    assert not agreement.detail.startswith("0 "), "the model found nothing"


def test_a_model_in_which_nothing_is_swapped_is_not_timed():
    with pytest.raises(RuntimeError, match="nothing was swapped"):
        _models.patched_copy(nn.Linear(1, 1))


def test_bool_masks_may_differ_only_in_a_few_pixels():
    masks = torch.ones(1, 20, 20, dtype=torch.bool)
    found = {"boxes": torch.ones(1, 4), "labels": torch.ones(1), "scores": torch.ones(1)}
    for pixels, ok in (1, True), (20, False):
        changed = masks.clone()
        changed[0, 0, :pixels] = False
        assert detectors.compare(found | {"masks": changed}, found | {"masks": masks}).ok == ok
