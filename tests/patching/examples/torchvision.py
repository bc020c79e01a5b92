import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection, segmentation
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.segmentation.fcn import FCN

import pyops
from tests.patching.detectors import generated
from tests.patching.examples import Example

WIDTH = 4


def backbone(names=("0", "1"), width=WIDTH):
    """Maps of stride 4 and 8."""
    layers = nn.Sequential(nn.Conv2d(3, width, 4, 4), nn.Conv2d(width, width, 2, 2))
    maps = IntermediateLayerGetter(layers, dict(zip("01", names, strict=True)))
    maps.out_channels = width
    return maps


def pooler():
    return ops.MultiScaleRoIAlign(["0", "1"], 4, 2, canonical_scale=64)


def rcnn(kind="MaskRCNN"):
    """About 1,000 weights, in classes of torch's and torchvision's alone."""
    torch.manual_seed(0)
    head = {
        "MaskRCNN": {"mask_roi_pool": pooler(), "mask_head": nn.Identity()},
        "KeypointRCNN": {"keypoint_roi_pool": pooler(), "keypoint_head": nn.Identity()},
    }[kind]
    if kind == "MaskRCNN":
        head["mask_predictor"] = nn.Conv2d(WIDTH, 4, 1)
    else:
        head["keypoint_predictor"] = nn.Conv2d(WIDTH, 17, 1)
    return getattr(detection, kind)(
        backbone(),
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((16,), (40,)), ((1.0,),) * 2),
        rpn_pre_nms_top_n_test=40,
        rpn_pre_nms_top_n_train=40,
        box_roi_pool=pooler(),
        box_head=nn.Flatten(),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(WIDTH * 16, 4),
        box_detections_per_img=5,
        **head,
    ).eval()


def one_stage(kind):
    torch.manual_seed(0)
    options = {"score_thresh": 0.0, "topk_candidates": 20, "detections_per_img": 5}
    if kind == "SSD":
        maps = backbone()
        maps.out_channels = [WIDTH] * 2
        return detection.ssd.SSD(
            maps, DefaultBoxGenerator([[2]] * 2), (32, 32), 3, **options
        ).eval()
    anchors = AnchorGenerator(((16,), (32,)), ((1.0,),) * 2)
    maps = backbone(width=32)  # FCOS normalises 32 groups of channels.
    return getattr(detection, kind)(maps, 3, 32, 48, anchor_generator=anchors, **options).eval()


def detect(model):
    with torch.no_grad():
        return model.eval()(generated()[0])


def detect_and_train(model):
    torch.manual_seed(1)  # The heads sample their boxes.
    return detect(model), model.train()(*generated())


def pool(module):
    maps = torch.randn(1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    return module(maps, [torch.tensor([[1, 1, 6, 7.0]])])


def segment(model):
    (image,), (target,) = generated()
    logits = model.train()(torch.stack([image, -image]))["out"]
    labels = target["masks"].repeat(2, 1, 1).long()
    if logits.shape[-2:] == labels.shape[-2:]:
        return nn.functional.cross_entropy(logits, labels)
    return pyops.upsample_cross_entropy(logits, labels)


_CHECKS = "_log_api_usage_once", "_assert_has_ops", "_has_ops", "_is_tracing"
_POOLING_CHECKS = (
    *_CHECKS,
    "check_roi_boxes_shape",
    "_cat",
    "_upcast",
    "_roi_align_setup_context",
    "LevelMapper.__init__",
)

EXAMPLES = [
    Example(
        "Mask R-CNN",
        "torchvision",
        rcnn,
        detect_and_train,
        {"nms": 3, "multiscale_roi_align": 4, "roi_align": 1, "paste_masks": 1},
        harmless=_POOLING_CHECKS,
    ),
    Example(
        "Keypoint R-CNN",
        "torchvision",
        lambda: rcnn("KeypointRCNN"),
        detect,
        {"nms": 2, "multiscale_roi_align": 2, "heatmaps_to_keypoints": 1},
        harmless=_POOLING_CHECKS,
    ),
    *[
        Example(
            kind,
            "torchvision",
            lambda kind=kind: one_stage(kind),
            detect,
            {"nms": 1},
            harmless=_CHECKS,
        )
        for kind in ("RetinaNet", "FCOS", "SSD")
    ],
    *[
        Example(name, "torchvision", build, pool, {name: 1}, harmless=_POOLING_CHECKS)
        for name, build in [
            ("roi_align", lambda: ops.RoIAlign(2, 0.5, 2, aligned=True)),
            ("roi_pool", lambda: ops.RoIPool(2, 0.5)),
        ]
    ],
    *[
        Example(name, "torchvision", build, segment, {"cross_entropy": 1}, {"logits": "low_res"})
        for name, build in [
            ("FCN", lambda: FCN(backbone(("aux", "out")), nn.Conv2d(WIDTH, 2, 1))),
            ("LR-ASPP", lambda: segmentation.LRASPP(backbone(("low", "high")), WIDTH, WIDTH, 2, 4)),
        ]
    ],
]
