"""Stock detectors beside patched ones, on a photo."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import skimage.data
import torch
from torch import Tensor, nn
from torchvision.models import detection

import pyops
from pyops.bench.case import STOCK, Agreement, Case, Workload
from pyops.bench.cases import _inputs, _training
from pyops.io.images import read_photo
from pyops.io.weights import read_state_dict

# Each of a detector's 100 float masks is as large as the photo, and the stock model holds them
# twice. The network itself sees no more than 1333 pixels a side.
_LONGEST_SIDE = 2048

Detections = dict[str, Tensor]

# Rounding can carry a detection over NMS's threshold, or a box's edge over a whole pixel.
_MIN_AGREEING_FRACTION = 0.95
_BOX_TOLERANCE, _SCORE_TOLERANCE, _MASK_TOLERANCE = 0.1, 1e-3, 1e-2


@torch.no_grad()
def load_heads(model: nn.Module, photo: Tensor) -> None:
    """Scales random weights so that scores and masks spread, as a trained model's do."""

    def standardise(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        factor = target_std[layer] / output.std()
        for parameter in layer.parameters():
            parameter.mul_(factor)
        return output * factor

    layers = dict(model.named_modules())
    std_by_name = {
        "rpn.head.cls_logits": 2.0,
        "roi_heads.box_predictor.cls_score": 2.0,
        "roi_heads.box_predictor.bbox_pred": 0.5,
        "roi_heads.mask_predictor.mask_fcn_logits": 3.0,
    }
    target_std = {layers[name]: std for name, std in std_by_name.items() if name in layers}
    hooks = [layer.register_forward_hook(standardise) for layer in target_std]
    model.eval()
    for layer in layers.values():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    model([photo])
    model.eval()
    for hook in hooks:
        hook.remove()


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


def compare(ours: Detections, theirs: Detections) -> Agreement:
    """Pairs each stock detection with our nearest of its class, as near ties may swap places."""
    total = max(len(ours["boxes"]), len(theirs["boxes"]))
    if min(len(ours["boxes"]), len(theirs["boxes"])) == 0:
        return Agreement(total == 0, f"0 of {total} detections agree")
    distance = (theirs["boxes"][:, None] - ours["boxes"]).abs().amax(2)
    distance[theirs["labels"][:, None] != ours["labels"]] = torch.inf
    boxes, match = distance.min(1)
    scores = (theirs["scores"] - ours["scores"][match]).abs()
    masks = torch.zeros_like(scores)
    for row, mask in enumerate(theirs.get("masks", ())):
        masks[row] = (mask - ours["masks"][match[row]]).abs().max()
    same = (boxes <= _BOX_TOLERANCE) & (scores <= _SCORE_TOLERANCE) & (masks <= _MASK_TOLERANCE)
    detail = f"{int(same.sum())} of {total} detections agree"
    if same.any():
        detail += f", within {boxes[same].max():.0e} px, {scores[same].max():.0e} in score"
        if "masks" in theirs:
            detail += f" and {masks[same].max():.0e} in mask probability"
    return Agreement(int(same.sum()) >= _MIN_AGREEING_FRACTION * total, detail)


def _inference(
    device: torch.device, build: Any, photo: Tensor, trained: nn.Module | None
) -> Workload:
    pixels = photo.to(device)
    stock = (trained or build(weights_backbone=None)).to(device)
    if trained is None:
        load_heads(stock, pixels)
    patched = copy.deepcopy(stock)
    pyops.patch(patched)
    detect = torch.no_grad()(lambda model: model([pixels])[0])
    return Workload(lambda: detect(patched), {STOCK: lambda: detect(stock)}, compare=compare)


def _sort_proposals(rpn: nn.Module, inputs: Any, output: Any) -> Any:
    """Fixes the proposals' order. Torchvision breaks ties freely, and the heads sample by index."""
    proposals, losses = output
    return [boxes.unique(dim=0) for boxes in proposals], losses


def training(device: torch.device, photo: Tensor, objects: int = 4) -> Workload:
    """A step of Mask R-CNN, with seeded weights and a few drawn objects."""
    pixels, size = photo.to(device), (photo.shape[1], photo.shape[2])
    stock = detection.maskrcnn_resnet50_fpn(weights_backbone=None).to(device)
    load_heads(stock, pixels)
    boxes = _inputs.scaled_boxes(objects, size).to(device)
    filled = torch.ones(objects, 1, 28, 28, device=device)
    target = {
        "boxes": boxes,
        "labels": torch.arange(1, objects + 1, device=device),
        "masks": pyops.paste_masks(filled, boxes, size, convention="detectron2").byte(),
    }
    stock.rpn.register_forward_hook(_sort_proposals)

    def loss(model: nn.Module) -> Tensor:
        return torch.stack(list(model([pixels], [target]).values())).sum()

    return _training.beside_patched(stock, loss)


def cases(image: Path | None = None, weights: Path | None = None) -> list[Case]:
    """Reads the user's files at once, so that a wrong one is refused before any timing."""
    photo = read_photo(image or Path(skimage.data.data_dir, "astronaut.png"), _LONGEST_SIDE)
    trained = trained_model(weights) if weights else None
    job = f"FPN inference on a {photo.shape[1]}x{photo.shape[2]} photo"
    mobilenet = detection.fasterrcnn_mobilenet_v3_large_fpn
    return [
        Case(
            "mask_rcnn",
            f"ResNet-50 {job}, {'trained' if weights else 'seeded'} weights",
            partial(
                _inference, build=detection.maskrcnn_resnet50_fpn, photo=photo, trained=trained
            ),
            is_model=True,
        ),
        Case(
            "mask_rcnn/training",
            "its training step on that photo with 4 objects, seeded weights",
            partial(training, photo=photo),
            is_model=True,
            is_default=False,
        ),
        Case(
            "faster_rcnn",
            f"MobileNetV3 {job}, seeded weights",
            partial(_inference, build=mobilenet, photo=photo, trained=None),
            is_model=True,
            is_default=False,
        ),
        Case(
            "faster_rcnn/no_threshold",
            "the same with box_score_thresh=0, so that 90,000 boxes reach NMS",
            partial(
                _inference, build=partial(mobilenet, box_score_thresh=0), photo=photo, trained=None
            ),
            is_model=True,
            is_default=False,
        ),
    ]
