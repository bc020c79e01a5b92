"""The NMS, masks and keypoints of torchvision's detectors."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from pyops.ops._arguments import sum_dtype
from pyops.ops.heatmaps import heatmaps_to_keypoints
from pyops.ops.nms import batched_nms
from pyops.ops.paste_masks import paste_masks
from pyops.ops.rle import encode_rle, paste_masks_rle
from pyops.ops.roi_align import roi_align
from pyops.patching.declaration import Function, Place, Swap
from pyops.patching.inputs import are_floating, kernels_take


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    if not are_floating(boxes, scores):
        return NotImplemented
    # Torchvision separates classes by moving their boxes apart, so under a negative threshold they
    # still suppress each other. It also takes NaN, which the kernel refuses.
    if not iou_threshold >= 0:
        return NotImplemented
    return batched_nms(boxes, scores, idxs, iou_threshold)


def _mask_targets(gt_masks: Tensor, boxes: Tensor, matched_idxs: Tensor, M: int) -> Any:
    """Reads the masks as they are; torchvision first copies them all to the boxes' type."""
    if not are_floating(boxes):
        return NotImplemented
    if gt_masks.dtype not in (torch.uint8, torch.bool) or boxes.dtype == torch.float64:
        gt_masks = gt_masks.to(boxes.dtype)
    indices = matched_idxs[:, None].to(sum_dtype(boxes))
    rois = torch.cat([indices, boxes], dim=1)
    return roi_align(gt_masks[:, None].to(boxes.device), rois, M)[:, 0].to(boxes.dtype)


def _keypoints(maps: Tensor, rois: Tensor) -> Any:
    if not are_floating(maps, rois):
        return NotImplemented
    return [result.float() for result in heatmaps_to_keypoints(maps, rois)]


def _paste_probabilities(masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    # Torchvision's result has the type of its resize, which only CUDA's autocast does in float32.
    if masks.is_cuda and torch.is_autocast_enabled("cuda"):
        masks = masks.to(sum_dtype(masks))
    return paste_masks(masks, boxes, size, None, convention="torchvision")[:, None]


def _paste(form: str, masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Any:
    if form == "rle":
        return paste_masks_rle(masks, boxes, size, convention="torchvision")
    if form == "bool":
        return paste_masks(masks, boxes, size, 0.5, convention="torchvision")[:, None]
    return _paste_probabilities(masks, boxes, size)


def _has_square_masks(found: dict[str, Any]) -> bool:
    masks: Any = found.get("masks")
    if not are_floating(masks) or masks.dim() != 4:
        return False
    return bool(masks.shape[1] == 1 and masks.shape[2] == masks.shape[3])


def _postprocess(
    postprocess: Function, self: Any, result: Any, image_shapes: Any, original_image_sizes: Any
) -> Any:
    if self.training or not all(_has_square_masks(found) for found in result):
        return NotImplemented
    others = [{name: found[name] for name in found if name != "masks"} for found in result]
    others = postprocess(self, others, image_shapes, original_image_sizes)
    for found, resized, size in zip(result, others, original_image_sizes, strict=False):
        found.update(resized)
        found["masks"] = _paste(self._pyops["masks"], found["masks"], found["boxes"], size)
    return result


def _in_asked_form(self: Any, result: Any) -> Any:
    """From the full-size probabilities that the stock method gives."""
    form = self._pyops["masks"]
    if self.training or form == "float":
        return result
    for found in result:
        if "masks" in found:
            masks = found["masks"] > 0.5
            if form == "rle":
                masks = encode_rle(masks if kernels_take(masks) else masks.cpu())
            found["masks"] = masks
    return result


def _is_in_mask_rcnn(place: Place) -> bool:
    heads = getattr(place.holder(GeneralizedRCNN), "roi_heads", None)
    return getattr(heads, "mask_predictor", None) is not None


_DETECTION = "torchvision.models.detection"
_HEADS = f"{_DETECTION}.roi_heads"
_NMS_CALLERS = {
    "proposal": f"{_DETECTION}.rpn.RegionProposalNetwork.filter_proposals",
    "final": f"{_HEADS}.RoIHeads.postprocess_detections",
    "retinanet": f"{_DETECTION}.retinanet.RetinaNet.postprocess_detections",
    "fcos": f"{_DETECTION}.fcos.FCOS.postprocess_detections",
    "ssd": f"{_DETECTION}.ssd.SSD.postprocess_detections",
}

SWAPS = (
    Swap(
        "torchvision:mask_targets",
        "RoIAlign of mask targets",
        f"{_HEADS}.RoIHeads.forward",
        replaces={"maskrcnn_loss": {"project_masks_on_boxes": _mask_targets}},
        bypasses=(f"{_HEADS}.roi_align",),
        is_used=lambda place: place.part.has_mask(),
    ),
    Swap(
        "torchvision:keypoints",
        "keypoint decoding",
        f"{_HEADS}.RoIHeads.forward",
        replaces={"keypointrcnn_inference": {"heatmaps_to_keypoints": _keypoints}},
        bypasses=("torch.nn.functional.interpolate",),
        is_used=lambda place: place.part.has_keypoint(),
    ),
    Swap(
        "torchvision:paste_masks",
        "mask paste",
        f"{_DETECTION}.transform.GeneralizedRCNNTransform.postprocess",
        run=_postprocess,
        bypasses=(
            "paste_masks_in_image",
            f"{_HEADS}.expand_masks",
            f"{_HEADS}.expand_boxes",
            f"{_HEADS}.paste_mask_in_image",
            "torch.nn.functional.interpolate",
        ),
        is_used=_is_in_mask_rcnn,
        option="masks",
        convert=_in_asked_form,
    ),
    *[
        Swap(
            f"torchvision:{name}_nms",
            "NMS",
            target,
            replaces={"box_ops.batched_nms": _batched_nms},
            bypasses=(
                "torchvision.ops.boxes.nms",
                "torchvision.ops.boxes._batched_nms_vanilla",
                "torchvision.ops.boxes._batched_nms_coordinate_trick",
            ),
        )
        for name, target in _NMS_CALLERS.items()
    ],
)
