"""Swaps for torchvision's detectors, segmenters and poolers."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision import ops
from torchvision.models.detection import roi_heads
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from pyops.nn import RoIAlign, RoIPool
from pyops.nn.multiscale_roi_align import pool_named_levels
from pyops.ops._arguments import sum_dtype
from pyops.ops.heatmaps import heatmaps_to_keypoints
from pyops.ops.nms import batched_nms
from pyops.ops.paste_masks import paste_masks
from pyops.ops.rle import Rle, paste_masks_rle
from pyops.ops.roi_align import roi_align
from pyops.patching.rebind import is_stock, rebind
from pyops.patching.swap import Method, Place, Swap


def _detector(place: Place) -> Any:
    """The R-CNN that holds the part, if any."""
    detectors = (module for module in place.model.modules() if isinstance(module, GeneralizedRCNN))
    return next((detector for detector in detectors if place.part in detector.modules()), None)


def _pool(
    self: Any, x: Mapping[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
) -> Tensor:
    size_divisible = self._pyops["size_divisible"]
    return pool_named_levels(self, x, boxes, image_shapes, size_divisible=size_divisible)


def _padding(place: Place) -> dict[str, Any]:
    """How the detector pads its batches, which settles the pyramid's scales."""
    transform = getattr(_detector(place), "transform", None)
    return {"size_divisible": getattr(transform, "size_divisible", None)}


def _users_pooling(place: Place) -> str | None:
    pooler = place.part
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
    indices = matches[:, None].to(sum_dtype(boxes))
    rois = torch.cat([indices, boxes], dim=1)
    return roi_align(masks[:, None].to(boxes.device), rois, size)[:, 0].to(boxes.dtype)


def _keypoints(maps: Tensor, rois: Tensor) -> list[Tensor]:
    return [result.float() for result in heatmaps_to_keypoints(maps, rois)]


def _heads_forward(stock: Method) -> Method:
    inner: dict[str, dict[str, Any]] = {
        "maskrcnn_loss": {"project_masks_on_boxes": _mask_targets},
        "keypointrcnn_inference": {"heatmaps_to_keypoints": _keypoints},
    }
    functions = {name: getattr(roi_heads, name) for name in inner}
    return rebind(
        stock,
        {
            name: rebind(f, inner[name])
            for name, f in functions.items()
            if is_stock(f, "torchvision")
        },
    )


def _paste_probabilities(masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    # Torchvision's result has the type of its resize, which only CUDA's autocast does in float32.
    if masks.is_cuda and torch.is_autocast_enabled("cuda"):
        masks = masks.to(sum_dtype(masks))
    return paste_masks(masks, boxes, size, None, convention="torchvision")[:, None]


def _paste_bools(masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    return paste_masks(masks, boxes, size, 0.5, convention="torchvision")[:, None]


def _paste_rle(masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> list[Rle]:
    return paste_masks_rle(masks, boxes, size, convention="torchvision")


_PASTES = {"float": _paste_probabilities, "bool": _paste_bools, "rle": _paste_rle}
_PASTES_WITHOUT_KERNELS: dict[str, Callable[..., Any]] = {
    "float": roi_heads.paste_masks_in_image,
    "bool": lambda *args: roi_heads.paste_masks_in_image(*args) > 0.5,
    "rle": lambda masks, boxes, size: _paste_rle(masks.cpu(), boxes.cpu(), size),
}


def _postprocess(pastes: Mapping[str, Callable[..., Any]], stock: Method) -> Method:
    methods = {
        kind: rebind(stock, {"paste_masks_in_image": paste}) for kind, paste in pastes.items()
    }
    return lambda self, *args, **kwargs: methods[self._pyops["masks"]](self, *args, **kwargs)


def _has_masks(detector: Any) -> bool:
    return getattr(getattr(detector, "roi_heads", None), "mask_predictor", None) is not None


def _option(name: str, default: str, place: Place) -> dict[str, Any]:
    value = place.options[name]
    return {name: value, "changes_outputs": None if value == default else f"{name}={value!r}"}


def _segment(stock: Method) -> Method:
    low_res = rebind(stock, {"F.interpolate": lambda logits, **options: logits})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        wanted = self.training or self._pyops["logits"] == "low_res_always"
        return (low_res if wanted else stock)(self, *args, **kwargs)

    return forward


def _full_logits(place: Place) -> str | None:
    if place.options["logits"] != "full":
        return None
    return "the loss is outside the model; pass logits='low_res' and use upsample_cross_entropy"


_DETECTION, _SEGMENTATION = "torchvision.models.detection", "torchvision.models.segmentation"
_HEADS = f"{_DETECTION}.roi_heads.RoIHeads"

SWAPS = (
    Swap(
        "torchvision:roi_align",
        "RoIAlign",
        "torchvision.ops.roi_align.RoIAlign.forward",
        lambda stock: RoIAlign.forward,
    ),
    Swap(
        "torchvision:roi_pool",
        "RoIPool",
        "torchvision.ops.roi_pool.RoIPool.forward",
        lambda stock: RoIPool.forward,
    ),
    Swap(
        "torchvision:multiscale_roi_align",
        "multi-scale RoIAlign",
        "torchvision.ops.poolers.MultiScaleRoIAlign.forward",
        lambda stock: _pool,
        settings=_padding,
        obstacle=_users_pooling,
    ),
    Swap(
        "torchvision:mask_targets",
        "RoIAlign of mask targets",
        f"{_HEADS}.forward",
        _heads_forward,
        is_used=lambda place: place.part.has_mask(),
    ),
    Swap(
        "torchvision:keypoints",
        "keypoint decoding",
        f"{_HEADS}.forward",
        _heads_forward,
        is_used=lambda place: place.part.has_keypoint(),
    ),
    Swap(
        "torchvision:paste_masks",
        "mask paste",
        f"{_DETECTION}.transform.GeneralizedRCNNTransform.postprocess",
        partial(_postprocess, _PASTES),
        is_used=lambda place: _has_masks(_detector(place)),
        settings=partial(_option, "masks", "float"),
        without_kernels=partial(_postprocess, _PASTES_WITHOUT_KERNELS),
    ),
    *[
        Swap(
            f"torchvision:{name}_nms",
            "NMS",
            target,
            lambda stock: rebind(stock, {"box_ops.batched_nms": batched_nms}),
        )
        for name, target in {
            "proposal": f"{_DETECTION}.rpn.RegionProposalNetwork.filter_proposals",
            "final": f"{_HEADS}.postprocess_detections",
            "retinanet": f"{_DETECTION}.retinanet.RetinaNet.postprocess_detections",
            "fcos": f"{_DETECTION}.fcos.FCOS.postprocess_detections",
            "ssd": f"{_DETECTION}.ssd.SSD.postprocess_detections",
        }.items()
    ],
    *[
        Swap(
            f"torchvision:{name}_logits",
            "low-resolution logits",
            f"{_SEGMENTATION}.{kind}.forward",
            _segment,
            settings=partial(_option, "logits", "full"),
            obstacle=_full_logits,
            without_kernels=_segment,  # It only leaves a resize out.
        )
        for name, kind in [
            ("simple", "_utils._SimpleSegmentationModel"),
            ("lraspp", "lraspp.LRASPP"),
        ]
    ],
)
