"""Swaps for torchvision's R-CNN detectors and poolers."""

import math
from collections.abc import Mapping, Sequence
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
from pyops.patching.swap import Swap, rebind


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


def _chosen_scales(pooler: Any) -> str | None:
    """Torchvision caches its guess in `scales`. Any but powers of two there are the user's."""
    if pooler.map_levels is not None and type(pooler.map_levels) is not ops.poolers.LevelMapper:
        return "it has a level mapper of its own"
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


def _postprocess(
    self: Any,
    result: list[dict[str, Tensor]],
    image_shapes: Sequence[tuple[int, int]],
    original_image_sizes: Sequence[tuple[int, int]],
) -> list[dict[str, Tensor]]:
    if self.training:
        return result
    threshold = 0.5 if self._pyops["masks"] == "bool" else None
    # Torchvision resizes the boxes and keypoints, and is not shown the masks.
    rest = [{key: value for key, value in found.items() if key != "masks"} for found in result]
    rest = GeneralizedRCNNTransform.postprocess(self, rest, image_shapes, original_image_sizes)
    for found, resized, size in zip(result, rest, original_image_sizes, strict=False):
        found.update(resized)
        if "masks" in found:
            found["masks"] = paste_masks(
                found["masks"], found["boxes"], size, threshold, convention="torchvision"
            )[:, None]
    return result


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
        obstacle=_chosen_scales,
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
