"""Swaps for detectron2's poolers and mask paste."""

from typing import Any

from detectron2.layers import ROIAlign
from detectron2.modeling import poolers, postprocessing
from detectron2.modeling.meta_arch import GeneralizedRCNN, PanopticFPN
from detectron2.structures import BitMasks, Instances, ROIMasks
from torch import Tensor

from pyops.nn import RoIAlign
from pyops.ops.paste_masks import paste_masks
from pyops.ops.roi_align import multiscale_roi_align
from pyops.patching.rebind import is_stock, rebind
from pyops.patching.swap import Method, Place, Swap


def _pool(stock: Method) -> Method:
    def forward(self: Any, x: list[Tensor], box_lists: list[Any]) -> Tensor:
        if not box_lists or len(box_lists) != len(x[0]):  # It has its own answers to these.
            return stock(self, x, box_lists)
        levels = poolers.assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        first = self.level_poolers[0]
        return multiscale_roi_align(
            [level.dequantize() if level.is_quantized else level.to(x[0].dtype) for level in x],
            [boxes.tensor for boxes in box_lists],
            self.output_size,
            [pooler.spatial_scale for pooler in self.level_poolers],
            first.sampling_ratio,
            first.aligned,
            levels=levels.clamp(0, len(x) - 1),  # A box that is not finite has no level.
        )

    return forward


def _other_poolers(place: Place) -> str | None:
    levels = place.part.level_poolers
    if not all(type(level) is ROIAlign for level in levels):
        return "its levels are not all ROIAlign"
    if len({(level.sampling_ratio, level.aligned) for level in levels}) > 1:
        return "its levels differ in their options"
    return None


def _is_alone(place: Place) -> bool:
    """Whether a ROIAlign is called by something other than a pooler that is swapped as a whole."""
    whole = [module for module in place.model.modules() if isinstance(module, poolers.ROIPooler)]
    return not any(
        place.part in pooler.level_poolers and hasattr(pooler, "_pyops_swaps") for pooler in whole
    )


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
    if isinstance(masks, Tensor) or type(masks) is ROIMasks:
        fields["pred_masks"] = _Masks(masks[:, 0] if isinstance(masks, Tensor) else masks.tensor)
    return postprocessing.detector_postprocess(
        Instances(results.image_size, **fields), *args, **kwargs
    )


def _inference(stock: Method) -> Method:
    ours: dict[str, Any] = {"detector_postprocess": _postprocess}
    if "GeneralizedRCNN" in stock.__code__.co_names and is_stock(
        GeneralizedRCNN._postprocess, "detectron2"
    ):
        ours = {"GeneralizedRCNN._postprocess": rebind(GeneralizedRCNN._postprocess, ours)}
    return rebind(stock, ours)


def _has_masks(place: Place) -> bool:
    return bool(getattr(place.part.roi_heads, "mask_on", False))


_MODELS = "detectron2.modeling.meta_arch"

SWAPS = (
    Swap(
        "detectron2:pooler",
        "multi-scale RoIAlign",
        "detectron2.modeling.poolers.ROIPooler.forward",
        _pool,
        obstacle=_other_poolers,
    ),
    Swap(
        "detectron2:roi_align",
        "RoIAlign",
        "detectron2.layers.roi_align.ROIAlign.forward",
        lambda stock: RoIAlign.forward,
        is_used=_is_alone,
    ),
    Swap(
        "detectron2:paste_masks",
        "mask paste",
        f"{_MODELS}.rcnn.GeneralizedRCNN.inference",
        _inference,
        is_used=lambda place: _has_masks(place) and not isinstance(place.part, PanopticFPN),
    ),
    Swap(
        "detectron2:panoptic_paste_masks",
        "mask paste",
        f"{_MODELS}.panoptic_fpn.PanopticFPN.inference",
        _inference,
        is_used=_has_masks,
    ),
)
