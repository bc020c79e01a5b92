"""Torchvision's detectors, stock beside patched, on a photo."""

from functools import partial
from pathlib import Path
from typing import Any

import skimage.data
import torch
from torch import Tensor, nn
from torchvision.models import detection

import pyops
from pyops.bench.case import Agreement, Case, Workload
from pyops.bench.cases import _inputs, _models, _training
from pyops.io.images import read_photo
from pyops.io.weights import read_state_dict

# Each of a detector's 100 float masks is as large as the photo, and the stock model holds them
# twice. The network itself sees no more than 1333 pixels a side.
_LONGEST_SIDE = 2048

Detections = dict[str, Tensor]

# Rounding can carry a detection over NMS's threshold, or a box's edge over a whole pixel.
_MIN_AGREEING_FRACTION = 0.95
_TOLERANCES = {"px": 0.1, "in score": 1e-3, "in masks": 1e-2, "px in keypoints": 0.1}

_STD_BY_LAYER = {
    # More would round many proposals' scores to 1, and torchvision's NMS takes ties in any order.
    "rpn.head.cls_logits": 0.5,
    "roi_heads.box_predictor.cls_score": 2.0,
    "roi_heads.box_predictor.bbox_pred": 0.5,
    "roi_heads.mask_predictor.mask_fcn_logits": 3.0,
    "roi_heads.keypoint_predictor.kps_score_lowres": 3.0,
    # SSDlite has a classifier for each of its six maps.
    **{f"head.classification_head.module_list.{level}.1": 2.0 for level in range(6)},
}


def load_heads(model: nn.Module, photo: Tensor) -> None:
    """Scales random weights so that scores and masks spread, as a trained model's do."""
    # SSD's last map has one cell, and a batch norm needs two values.
    photos = [photo, photo.flip(2)] if isinstance(model, detection.ssd.SSD) else [photo]
    _models.calibrate(model, _STD_BY_LAYER, lambda: model(photos))


def trained_model(path: Path) -> nn.Module:
    state = read_state_dict(path)
    try:
        is_v2 = "roi_heads.box_head.0.0.weight" in state
        build = detection.maskrcnn_resnet50_fpn_v2 if is_v2 else detection.maskrcnn_resnet50_fpn
        classes = len(state["roi_heads.box_predictor.cls_score.weight"])
        model = build(weights_backbone=None, num_classes=classes)
        model.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise ValueError(
            f"{path} does not hold torchvision's maskrcnn_resnet50_fpn or its _v2 ({reason})"
        ) from None
    return model.eval()


def _mask_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """The largest difference in probability, or the share of a bool mask that differs."""
    if theirs.dtype == torch.bool:
        return (ours != theirs).sum() / theirs.sum().clamp(min=1)
    return (ours - theirs).abs().max()


def compare(ours: Detections, theirs: Detections) -> Agreement:
    """Pairs each stock detection with our nearest of its class, as near ties may swap places."""
    total = max(len(ours["boxes"]), len(theirs["boxes"]))
    if min(len(ours["boxes"]), len(theirs["boxes"])) == 0:
        return Agreement(total == 0, f"0 of {total} detections agree")
    distance = (theirs["boxes"][:, None] - ours["boxes"]).abs().amax(2)
    distance[theirs["labels"][:, None] != ours["labels"]] = torch.inf
    boxes, match = distance.min(1)
    errors = {"px": boxes, "in score": (theirs["scores"] - ours["scores"][match]).abs()}
    if "masks" in theirs:
        pairs = zip(match, theirs["masks"], strict=True)
        errors["in masks"] = torch.stack([_mask_error(ours["masks"][i], mask) for i, mask in pairs])
    if "keypoints" in theirs:
        offsets = theirs["keypoints"] - ours["keypoints"][match]
        errors["px in keypoints"] = offsets.abs().amax((1, 2))
    same = torch.stack([error <= _TOLERANCES[unit] for unit, error in errors.items()]).all(0)
    detail = f"{int(same.sum())} of {total} detections agree"
    if same.any():
        largest = [f"{error[same].max():.0e} {unit}" for unit, error in errors.items()]
        detail += f", within {', '.join(largest)}"
    return Agreement(int(same.sum()) >= _MIN_AGREEING_FRACTION * total, detail)


def inference(
    device: torch.device, build: Any, photo: Tensor, trained: nn.Module | None = None
) -> Workload:
    pixels = photo.to(device)
    stock = (trained or build(weights_backbone=None)).to(device)
    if trained is None:
        load_heads(stock, pixels)
    return _models.inference(stock, lambda model: model([pixels])[0], compare)


def _sort_proposals(rpn: nn.Module, inputs: Any, output: Any) -> Any:
    """Fixes the proposals' order. Torchvision breaks ties freely, and the heads sample by index."""
    proposals, losses = output
    return [boxes.unique(dim=0) for boxes in proposals], losses


def training(device: torch.device, build: Any, photo: Tensor, objects: int = 4) -> Workload:
    """A step with seeded weights and a few drawn objects."""
    pixels, size = photo.to(device), (photo.shape[1], photo.shape[2])
    stock = build(weights_backbone=None).to(device)
    load_heads(stock, pixels)
    boxes = _inputs.scaled_boxes(objects, size).to(device)
    target = {"boxes": boxes, "labels": torch.arange(1, objects + 1, device=device)}
    if isinstance(stock, detection.MaskRCNN):
        filled = torch.ones(objects, 1, 28, 28, device=device)
        target["masks"] = pyops.paste_masks(filled, boxes, size, convention="detectron2").byte()
        stock.rpn.register_forward_hook(_sort_proposals)

    def loss(model: nn.Module) -> Tensor:
        return torch.stack(list(model([pixels], [target]).values())).sum()

    return _training.beside_patched(stock, loss)


def cases(image: Path | None = None, weights: Path | None = None) -> list[Case]:
    """Reads the user's files at once, so that a wrong one is refused before any timing."""
    photo = read_photo(image or Path(skimage.data.data_dir, "astronaut.png"), _LONGEST_SIDE)
    trained = trained_model(weights) if weights else None
    on_photo = f"on a {photo.shape[1]}x{photo.shape[2]} photo"
    detect, train = partial(inference, photo=photo), partial(training, photo=photo)
    mask_rcnn = detection.maskrcnn_resnet50_fpn
    faster_rcnn = detection.fasterrcnn_mobilenet_v3_large_fpn
    keypoint_rcnn = partial(detection.keypointrcnn_resnet50_fpn, box_detections_per_img=10)
    case = _models.model_case
    return [
        case(
            "mask_rcnn",
            f"Mask R-CNN, ResNet-50{', trained weights' if weights else ''}: inference {on_photo}",
            partial(detect, build=mask_rcnn, trained=trained),
            is_default=True,
        ),
        case(
            "mask_rcnn/training",
            f"Mask R-CNN, ResNet-50: training step {on_photo} with 4 objects",
            partial(train, build=mask_rcnn),
        ),
        case(
            "faster_rcnn",
            f"Faster R-CNN, MobileNetV3: inference {on_photo}",
            partial(detect, build=faster_rcnn),
        ),
        case(
            "faster_rcnn/no_threshold",
            f"Faster R-CNN, MobileNetV3: inference {on_photo}, with box_score_thresh=0",
            partial(detect, build=partial(faster_rcnn, box_score_thresh=0)),
        ),
        case(
            "keypoint_rcnn",
            f"Keypoint R-CNN, ResNet-50: inference {on_photo}, 10 people",
            partial(detect, build=keypoint_rcnn),
        ),
        case(
            "retinanet/training",
            f"RetinaNet, ResNet-50: training step {on_photo} with 4 objects, min_size=512",
            partial(train, build=partial(detection.retinanet_resnet50_fpn, min_size=512)),
        ),
        case(
            "ssdlite",
            f"SSDlite320, MobileNetV3: inference {on_photo}",
            partial(detect, build=detection.ssdlite320_mobilenet_v3_large),
        ),
    ]
