"""Swaps for torchvision's R-CNN detectors and poolers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import ops
from torchvision.models.detection import roi_heads
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from pyops.nn.multiscale_roi_align import pool_named_levels
from pyops.nn.roi_align import RoIAlign
from pyops.ops.paste_masks import paste_masks
from pyops.ops.roi_align import roi_align
from pyops.patching.rebind import is_stock, rebind
from pyops.patching.swap import Swap


def _pool(
    self: Any, x: Mapping[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
) -> Tensor:
    size_divisible = self._pyops["size_divisible"]
    return pool_named_levels(self, x, boxes, image_shapes, size_divisible=size_divisible)


def _padding(model: nn.Module, pooler: nn.Module, options: Mapping[str, Any]) -> dict[str, Any]:
    """How the detector that owns `pooler` pads its batches, which settles the pyramid's scales."""
    for detector in model.modules():
        if isinstance(detector, GeneralizedRCNN) and pooler in detector.modules():
            return {"size_divisible": getattr(detector.transform, "size_divisible", None)}
    return {"size_divisible": None}


def _users_pooling(pooler: Any) -> str | None:
    if not is_stock(ops.poolers.roi_align, "torchvision"):
        return "the program has replaced torchvision.ops.poolers.roi_align"
    if pooler.map_levels is not None and type(pooler.map_levels) is not ops.poolers.LevelMapper:
        return "it has a level mapper of its own"
    # Torchvision caches its guess in `scales`. Any but powers of two there are the user's.
    if any(math.frexp(scale)[0] != 0.5 for scale in pooler.scales or ()):
        return "it has scales of its own"
    return None


def _mask_targets(masks: Tensor, boxes: Tensor, matches: Tensor, size: int) -> Tensor:
    """Reads the masks as they are; torchvision first copies them all to the boxes' type."""
    if masks.dtype not in (torch.uint8, torch.bool) or boxes.dtype == torch.float64:
        masks = masks.to(boxes.dtype)
    indices = matches[:, None].to(torch.promote_types(boxes.dtype, torch.float32))
    rois = torch.cat([indices, boxes], dim=1)
    return roi_align(masks[:, None].to(boxes.device), rois, size)[:, 0].to(boxes.dtype)


_heads_forward = rebind(
    roi_heads.RoIHeads.forward,
    maskrcnn_loss=rebind(roi_heads.maskrcnn_loss, project_masks_on_boxes=_mask_targets),
)


def _paste(threshold: float | None) -> Callable[..., Tensor]:
    return lambda masks, boxes, size: paste_masks(
        masks, boxes, size, threshold, convention="torchvision"
    )[:, None]


_POSTPROCESS = {
    kind: rebind(GeneralizedRCNNTransform.postprocess, paste_masks_in_image=_paste(threshold))
    for kind, threshold in [("float", None), ("bool", 0.5)]
}


def _postprocess(self: Any, *args: Any, **kwargs: Any) -> list[dict[str, Tensor]]:
    return _POSTPROCESS[self._pyops["masks"]](self, *args, **kwargs)


def _has_masks(model: nn.Module, transform: Any) -> bool:
    return any(
        isinstance(detector, GeneralizedRCNN)
        and detector.transform is transform
        and getattr(detector.roi_heads, "mask_predictor", None) is not None
        for detector in model.modules()
    )


SWAPS = (
    Swap("torchvision:roi_align", "RoIAlign", ops.RoIAlign, "forward", RoIAlign.forward),
    Swap(
        "torchvision:multiscale_roi_align",
        "multi-scale RoIAlign",
        ops.MultiScaleRoIAlign,
        "forward",
        _pool,
        settings=_padding,
        obstacle=_users_pooling,
    ),
    Swap(
        "torchvision:mask_targets",
        "RoIAlign of mask targets",
        roi_heads.RoIHeads,
        "forward",
        _heads_forward,
        is_used=lambda model, heads: heads.has_mask(),
    ),
    Swap(
        "torchvision:paste_masks",
        "mask paste",
        GeneralizedRCNNTransform,
        "postprocess",
        _postprocess,
        is_used=_has_masks,
        settings=lambda model, transform, options: {"masks": options["masks"]},
    ),
)
