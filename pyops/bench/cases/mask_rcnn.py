"""A stock Mask R-CNN beside a patched one, on a photo."""

import copy
from pathlib import Path

import skimage.data
import torch
from torch import Tensor, nn
from torchvision.models import detection

import pyops
from pyops.bench.case import Agreement, Case, Workload
from pyops.bench.files import read_photo, read_state_dict

Detections = dict[str, Tensor]

# Rounding can carry a detection over NMS's threshold, or a box's edge over a whole pixel.
_SHARE_THAT_MUST_AGREE = 0.95
_BOX_TOLERANCE, _SCORE_TOLERANCE, _MASK_TOLERANCE = 0.1, 1e-3, 1e-2


@torch.no_grad()
def load_heads(model: nn.Module, photo: Tensor) -> None:
    """Scales random weights so that scores and masks spread, as a trained model's do."""

    def standardise(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        factor = spreads[layer] / output.std()
        for parameter in layer.parameters():
            parameter.mul_(factor)
        return output * factor

    layers = dict(model.named_modules())
    wanted = {
        "rpn.head.cls_logits": 2.0,
        "roi_heads.box_predictor.cls_score": 2.0,
        "roi_heads.box_predictor.bbox_pred": 0.5,
        "roi_heads.mask_predictor.mask_fcn_logits": 3.0,
    }
    spreads = {layers[name]: spread for name, spread in wanted.items() if name in layers}
    hooks = [layer.register_forward_hook(standardise) for layer in spreads]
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
    masks = torch.stack(
        [
            (mask - ours["masks"][i]).abs().max()
            for mask, i in zip(theirs["masks"], match, strict=True)
        ]
    )
    same = (boxes <= _BOX_TOLERANCE) & (scores <= _SCORE_TOLERANCE) & (masks <= _MASK_TOLERANCE)
    detail = f"{int(same.sum())} of {total} detections agree"
    if same.any():
        detail += (
            f", within {boxes[same].max():.0e} px, {scores[same].max():.0e} in score and "
            f"{masks[same].max():.0e} in mask probability"
        )
    return Agreement(int(same.sum()) >= _SHARE_THAT_MUST_AGREE * total, detail)


def case(image: Path | None = None, weights: Path | None = None) -> Case:
    """Reads the user's files at once, so that a wrong one is refused before any timing."""
    photo = read_photo(image or Path(skimage.data.data_dir, "astronaut.png"))
    trained = trained_model(weights) if weights else None

    def build(device: torch.device) -> Workload:
        pixels = photo.to(device)
        stock = (trained or detection.maskrcnn_resnet50_fpn(weights_backbone=None)).to(device)
        if trained is None:
            load_heads(stock, pixels)
        patched = copy.deepcopy(stock)
        pyops.patch(patched)
        detect = torch.no_grad()(lambda model: model([pixels])[0])
        return Workload(
            lambda: detect(patched), {"stock model": lambda: detect(stock)}, compare=compare
        )

    title = (
        f"inference with ResNet-50 FPN on a {photo.shape[1]}x{photo.shape[2]} photo, "
        f"{'trained' if weights else 'seeded'} weights"
    )
    return Case("mask_rcnn", title, build, is_model=True)
