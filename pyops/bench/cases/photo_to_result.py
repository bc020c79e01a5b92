"""Transformers' models with their processors, from a photo to the result. Weights are seeded."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyops.bench.case import Agreement, Workload, within
from pyops.bench.cases import _inputs, _models, post_processing
from pyops.bench.cases._models import HD, Size

# A seeded heatmap can be almost flat at its peak, where the refinement magnifies rounding.
_MIN_AGREEING_FRACTION, _KEYPOINT_TOLERANCE = 0.95, 0.1


def _centre_classes(layer: nn.Linear, inputs: Any, logits: Tensor) -> Tensor:
    """Seeded queries are much alike. Without their mean, each prefers a class of its own."""
    mean = logits.mean((0, 1))
    layer.bias.sub_(mean)
    return logits - mean


def mask2former(device: torch.device, size: Size = HD, side: int = 384, **config: Any) -> Workload:
    """The network sees `side` by `side` pixels. The published COCO checkpoints use 384."""
    from transformers import (
        Mask2FormerConfig,
        Mask2FormerForUniversalSegmentation,
        Mask2FormerImageProcessor,
    )

    photo = _models.astronaut(size)
    model = Mask2FormerForUniversalSegmentation(Mask2FormerConfig(num_labels=80, **config))
    stock = [model.to(device), Mask2FormerImageProcessor(size={"height": side, "width": side})]

    def segment(parts: list[Any]) -> Any:
        model, processor = parts
        outputs = model(**processor(photo, return_tensors="pt").to(device))
        return processor.post_process_instance_segmentation(outputs, target_sizes=[size])

    with model.class_predictor.register_forward_hook(_centre_classes):
        _models.calibrate(model, {"class_predictor": 3.0}, partial(segment, stock))
    return _models.inference(stock, segment, post_processing.same_segments)


def sam2(device: torch.device, size: Size = HD, prompts: int = 8) -> Workload:
    from transformers import Sam2Config, Sam2ImageProcessor, Sam2Model, Sam2Processor

    photo, boxes = _models.astronaut(size), _inputs.scaled_boxes(prompts, size).tolist()
    stock = [Sam2Model(Sam2Config()).to(device).eval(), Sam2Processor(Sam2ImageProcessor())]

    def segment(parts: list[Any]) -> Tensor:
        model, processor = parts
        inputs = processor(photo, input_boxes=[boxes], return_tensors="pt").to(device)
        return processor.post_process_masks(model(**inputs).pred_masks, [size])[0]

    return _models.inference(stock, segment, within(1e-5))


def _same_keypoints(ours: Any, theirs: Any) -> Agreement:
    mine, stock = [torch.cat([person["keypoints"] for person in found]) for found in (ours, theirs)]
    agreeing = int(((mine - stock).norm(dim=1) <= _KEYPOINT_TOLERANCE).sum())
    detail = f"{agreeing} of {len(stock)} keypoints agree within {_KEYPOINT_TOLERANCE} px"
    return Agreement(agreeing >= _MIN_AGREEING_FRACTION * len(stock), detail)


def vitpose(
    device: torch.device, size: Size = (480, 640), people: int = 4, **backbone: Any
) -> Workload:
    from transformers import (
        VitPoseBackboneConfig,
        VitPoseConfig,
        VitPoseForPoseEstimation,
        VitPoseImageProcessor,
    )

    photo, corners = _models.astronaut(size), _inputs.scaled_boxes(people, size)
    boxes = [torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1).tolist()]
    backbone_config = VitPoseBackboneConfig(out_indices=[-1], **backbone)
    model = VitPoseForPoseEstimation(VitPoseConfig(backbone_config=backbone_config, num_labels=17))
    stock = [model.to(device).eval(), VitPoseImageProcessor()]

    def estimate(parts: list[Any]) -> Any:
        model, processor = parts
        outputs = model(**processor(photo, boxes=boxes, return_tensors="pt").to(device))
        return processor.post_process_pose_estimation(outputs, boxes)[0]

    return _models.inference(stock, estimate, _same_keypoints)


CASES = [
    _models.model_case(
        "mask2former",
        "Mask2Former, Swin-T: from a 1080x1920 photo to its map of instances",
        mask2former,
    ),
    _models.model_case(
        "sam2", "SAM 2, Hiera-T: from a 1080x1920 photo and 8 boxes to their 24 masks", sam2
    ),
    _models.model_case(
        "vitpose", "ViTPose-B: from a 480x640 photo and 4 boxes to their keypoints", vitpose
    ),
]
