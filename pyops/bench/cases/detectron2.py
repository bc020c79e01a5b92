"""Detectron2's Mask R-CNN, stock beside patched, with seeded weights."""

from pathlib import Path
from typing import Any

import torch
from torchvision.transforms.functional import pil_to_tensor

from pyops.bench.case import Agreement, Workload
from pyops.bench.cases import _models, detectors

_CONFIG = "model_zoo/configs/COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
_STD_BY_LAYER = {
    "proposal_generator.rpn_head.objectness_logits": 2.0,
    "proposal_generator.rpn_head.anchor_deltas": 0.1,
    "roi_heads.box_predictor.cls_score": 2.0,
    "roi_heads.box_predictor.bbox_pred": 0.5,
    "roi_heads.mask_head.predictor": 3.0,
}


def _same_instances(ours: Any, theirs: Any) -> Agreement:
    mine, stock = [
        {
            "boxes": found.pred_boxes.tensor,
            "labels": found.pred_classes,
            "scores": found.scores,
            "masks": found.pred_masks,
        }
        for found in (ours, theirs)
    ]
    return detectors.compare(mine, stock)


def mask_rcnn(
    device: torch.device, size: _models.Size = (800, 800), settings: tuple[Any, ...] = ()
) -> Workload:
    """The network sees `size`. `settings` are keys of the config, each followed by its value."""
    import detectron2
    from detectron2.config import get_cfg
    from detectron2.layers import FrozenBatchNorm2d
    from detectron2.modeling import build_model

    config = get_cfg()
    # `detectron2.model_zoo` would find the file, but it needs the retired pkg_resources.
    config.merge_from_file(str(Path(detectron2.__file__).parent / _CONFIG))
    # The batch norms are frozen again once they have their statistics.
    config.merge_from_list(["MODEL.DEVICE", str(device), "MODEL.RESNETS.NORM", "BN"])
    config.merge_from_list(["MODEL.BACKBONE.FREEZE_AT", 0, *settings])
    inputs = [{"image": pil_to_tensor(_models.astronaut(size)), "height": 512, "width": 512}]
    stock = build_model(config)
    _models.calibrate(stock, _STD_BY_LAYER, lambda: stock(inputs))
    stock = FrozenBatchNorm2d.convert_frozen_batchnorm(stock).to(device).eval()
    return _models.inference(stock, lambda model: model(inputs)[0]["instances"], _same_instances)


CASES = [
    _models.model_case(
        "detectron2",
        "Detectron2's Mask R-CNN, ResNet-50: inference on a 512x512 photo resized to 800x800",
        mask_rcnn,
    )
]
