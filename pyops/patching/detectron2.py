"""Swaps for detectron2's poolers and mask paste."""

from typing import Any

from detectron2.layers import ROIAlign
from detectron2.modeling import poolers, postprocessing
from detectron2.modeling.meta_arch import PanopticFPN
from detectron2.structures import BitMasks, Instances, ROIMasks
from torch import Tensor

from pyops.ops.paste_masks import paste_masks
from pyops.ops.roi_align import multiscale_roi_align, roi_align
from pyops.patching.declaration import Function, Place, Swap
from pyops.patching.inputs import are_floating, is_observed, kernels_take
from pyops.patching.pooling import can_pool, pool_or_zeros


def _roi_align(forward: Function, self: Any, input: Tensor, rois: Tensor) -> Any:
    if not isinstance(rois, Tensor):
        return NotImplemented
    if not can_pool([input], rois, [self.spatial_scale], self.sampling_ratio):
        return NotImplemented
    return roi_align(
        input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
    )


def _pool(forward: Function, self: Any, x: list[Tensor], box_lists: list[Any]) -> Any:
    first, boxes = self.level_poolers[0], [own.tensor for own in box_lists]
    scales = [pooler.spatial_scale for pooler in self.level_poolers]
    if not can_pool(x, boxes, scales, first.sampling_ratio):
        return NotImplemented
    if not boxes or len(boxes) != len(x[0]):  # It has its own answers to these.
        return NotImplemented
    maps = [level.to(x[0].dtype) for level in x]
    arguments = maps, boxes, first.output_size, scales, first.sampling_ratio, first.aligned
    if len(maps) == 1:
        return multiscale_roi_align(*arguments)
    levels = poolers.assign_boxes_to_levels(
        box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
    )
    if self.max_level - self.min_level >= len(maps):
        return pool_or_zeros(*arguments, levels=levels)
    # A box that is not finite has no level.
    return multiscale_roi_align(*arguments, levels=levels.clamp(0, len(maps) - 1))


def _other_levels(pooler: Any) -> str | None:
    levels = list(pooler.level_poolers)
    if not all(type(level) is ROIAlign for level in levels):
        return "its levels are not all ROIAlign"
    options = [(level.output_size, level.sampling_ratio, level.aligned) for level in levels]
    if any(own != options[0] for own in options):
        return "its levels differ in their options"
    if any(is_observed(level) for level in levels):
        return "its levels have hooks"
    return None


def _is_alone(place: Place) -> bool:
    """Whether a ROIAlign is called by something other than a pooler that is swapped as a whole."""
    return not hasattr(place.holder(poolers.ROIPooler), "_pyops_swaps")


class _Masks(ROIMasks):
    def __getitem__(self, item: Any) -> "_Masks":
        return _Masks(super().__getitem__(item).tensor)

    def to_bitmasks(self, boxes: Any, height: int, width: int, threshold: float = 0.5) -> Any:
        size = int(height), int(width)
        return BitMasks(
            paste_masks(self.tensor, boxes.tensor, size, threshold, convention="detectron2")
        )


def _postprocess(results: Any, *args: Any, **kwargs: Any) -> Any:
    fields = dict(results.get_fields())
    masks: Any = fields.get("pred_masks")
    if type(masks) is ROIMasks:
        masks = masks.tensor[:, None]
    if not (are_floating(masks) and kernels_take(masks)):
        return NotImplemented
    fields["pred_masks"] = _Masks(masks[:, 0])
    return postprocessing.detector_postprocess(
        Instances(results.image_size, **fields), *args, **kwargs
    )


def _has_masks(place: Place) -> bool:
    return bool(getattr(place.part.roi_heads, "mask_on", False))


_MODELS = "detectron2.modeling.meta_arch"
_ROI_ALIGN = "detectron2.layers.roi_align"
_PASTE = (
    "detectron2.modeling.postprocessing.detector_postprocess",
    "detectron2.modeling.postprocessing.ROIMasks",
    "detectron2.structures.masks.ROIMasks.to_bitmasks",
    "detectron2.structures.masks.retry_if_cuda_oom",
    "detectron2.layers.paste_masks_in_image",
    "detectron2.layers.mask_ops._do_paste_mask",
)

SWAPS = (
    Swap(
        "detectron2:pooler",
        "multi-scale RoIAlign",
        "detectron2.modeling.poolers.ROIPooler.forward",
        run=_pool,
        bypasses=(
            "convert_boxes_to_pooler_format",
            f"{_ROI_ALIGN}.ROIAlign.forward",
            f"{_ROI_ALIGN}.roi_align",
        ),
        obstacle=_other_levels,
    ),
    Swap(
        "detectron2:roi_align",
        "RoIAlign",
        f"{_ROI_ALIGN}.ROIAlign.forward",
        run=_roi_align,
        bypasses=("roi_align",),
        is_used=_is_alone,
    ),
    Swap(
        "detectron2:paste_masks",
        "mask paste",
        f"{_MODELS}.rcnn.GeneralizedRCNN.inference",
        replaces={"GeneralizedRCNN._postprocess": {"detector_postprocess": _postprocess}},
        bypasses=_PASTE,
        is_used=lambda place: _has_masks(place) and not isinstance(place.part, PanopticFPN),
    ),
    Swap(
        "detectron2:panoptic_paste_masks",
        "mask paste",
        f"{_MODELS}.panoptic_fpn.PanopticFPN.inference",
        replaces={"detector_postprocess": _postprocess},
        bypasses=_PASTE,
        is_used=_has_masks,
    ),
)
