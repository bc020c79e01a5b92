"""SAM's automatic masks. Most candidates are dropped, so none is resized before it is judged."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from pyops.ops.decode_rle import decode_rle
from pyops.ops.mask_statistics import mask_statistics
from pyops.ops.nms import nms
from pyops.ops.resize_masks import resize_masks
from pyops.ops.rle import Rle, encode_rle, resize_masks_rle
from pyops.patching.declaration import Function, Place, Swap, full_name
from pyops.patching.inputs import are_floating
from pyops.patching.libraries import release
from pyops.patching.rebind import Overlay
from pyops.patching.transformers.query_processors import are_finite_numbers
from pyops.patching.transformers.segments import Size, rows_on_host, to_device

# A mask that comes this near a side of its crop, in pixels, is taken to be cut off there.
_EDGE_MARGIN = 20


class _Unresized(NamedTuple):
    """What stands for a crop's resized logits."""

    logits: Tensor  # [points, masks, h, w].
    size: Size
    padding: dict[str, Any]


def _resize_later(
    processor: Any,
    is_padded: bool,
    masks: Any,
    sizes: Any,
    *,
    mask_threshold: Any,
    reshaped_input_sizes: Any,
    **options: Any,
) -> Any:
    """In place of the processor's `post_process_masks`, as the pipeline calls it."""
    if options != {"binarize": False}:  # The call that fills holes or removes specks.
        options |= {"mask_threshold": mask_threshold, "reshaped_input_sizes": reshaped_input_sizes}
        return processor.post_process_masks(masks, sizes, **options)
    padding = {}
    if is_padded:
        padded = processor.pad_size["height"], processor.pad_size["width"]
        kept = list(map(min, reshaped_input_sizes[0], padded))
        padding = {"padded_size": padded, "input_size": kept}
    return [_Unresized(masks[0], sizes[0], padding)]


def _is_cut_off(box: list[float], crop: list[float], image_size: Size) -> bool:
    image = 0, 0, image_size[1], image_size[0]
    return any(
        abs(side - crop_side) <= _EDGE_MARGIN < abs(side - image_side)
        for side, crop_side, image_side in zip(box, crop, image, strict=True)
    )


def _filter_masks(
    masks: _Unresized,
    iou_scores: Tensor,
    image_size: Size,
    crop_box: Tensor,
    min_score: float,
    min_stability: float,
    threshold: float,
    stability_offset: float,
) -> tuple[list[Rle], Tensor, Tensor]:
    """The RLE, scores and boxes, in the whole image, of a crop's good masks."""
    logits, size, padding = masks
    logits, scores = logits.flatten(0, 1), iou_scores.flatten(0, 1).to(logits.device)
    if min_score > 0:
        rows = (scores > min_score).nonzero()[:, 0]
        logits, scores = logits[rows], scores[rows]
    found = mask_statistics(logits, size, threshold, stability_offset=stability_offset, **padding)
    is_stable = (found.stability.float() > min_stability) | (min_stability <= 0)

    crop = crop_box.to(logits.device, non_blocking=True).expand_as(found.boxes)
    boxes = found.boxes + crop[:, :2].repeat(1, 2)
    table = rows_on_host(is_stable, *boxes.unbind(1), *crop.unbind(1))
    stable = [row for row, values in enumerate(table) if values[0]]
    kept = [row for row in stable if not _is_cut_off(table[row][1:5], table[row][5:], image_size)]
    rows = to_device(kept, logits.device)

    if not kept:
        rles = []
    elif list(size) == list(image_size):
        rles = resize_masks_rle(logits[rows], size, threshold, compressed=False, **padding)
    else:
        left, top, right, bottom = map(int, table[0][5:])
        margins = left, image_size[1] - right, top, image_size[0] - bottom
        dense = resize_masks(logits[rows], size, threshold, **padding)
        rles = encode_rle(F.pad(dense, margins), compressed=False)
    # The library's boxes are integers, except where no mask was stable.
    return rles, scores[rows], boxes[rows].long() if stable else boxes[rows]


def _forward(
    is_padded: bool,
    forward: Function,
    self: Any,
    model_inputs: Any,
    pred_iou_thresh: Any = 0.88,
    stability_score_thresh: Any = 0.95,
    mask_threshold: Any = 0,
    stability_score_offset: Any = 1,
    *args: Any,
    **kwargs: Any,
) -> Any:
    numbers = pred_iou_thresh, stability_score_thresh, mask_threshold, stability_score_offset
    is_known = "full_image_size" in model_inputs  # A pickle may be opened under an older release.
    if not (is_known and are_finite_numbers(*numbers) and stability_score_offset >= 0):
        return NotImplemented
    resize = partial(_resize_later, self.image_processor, is_padded)
    processor = Overlay(self.image_processor, post_process_masks=resize, filter_masks=_filter_masks)
    return forward(
        Overlay(self, image_processor=processor), model_inputs, *numbers, *args, **kwargs
    )


def _older_release(place: Place) -> str | None:
    """Releases that give no full size place the masks of crops in another way."""
    if "full_image_size" in inspect.unwrap(type(place.part)._forward).__code__.co_consts:
        return None
    return f"pyops does not recognise {release('transformers')}: it places crops in another way"


def _distinct_masks(
    as_arrays: bool,
    post_process: Function,
    self: Any,
    all_masks: Any,
    all_scores: Any,
    all_boxes: Any,
    crops_nms_thresh: Any,
) -> Any:
    if not (are_floating(all_scores) and are_finite_numbers(crops_nms_thresh)):
        return NotImplemented
    kept = nms(all_boxes.float(), all_scores, crops_nms_thresh)
    rles = [all_masks[row] for row in kept.tolist()]
    masks = list(decode_rle(rles, "cpu"))
    if as_arrays:
        return [mask.numpy() for mask in masks], all_scores[kept], rles, all_boxes[kept]
    return masks, all_scores[kept], rles, all_boxes[kept]


_FILTER_METHODS = "post_process_masks", "filter_masks"
_FILTER_HELPERS = (
    "_compute_stability_score",
    "_batched_mask_to_box",
    "_is_box_near_crop_edge",
    "_pad_masks",
    "_mask_to_rle",
)


def _swaps(key: str, module: str, name: str, is_padded: bool) -> list[Swap]:
    """For one class of processor, and for a pipeline that has one."""
    module = f"transformers.models.{module}"
    owner = f"{module}.{name}"

    def has_processor(place: Place) -> bool:
        return owner in map(full_name, type(place.part.image_processor).__mro__)

    def own_method(pipeline: Any) -> str | None:
        for method in _FILTER_METHODS:
            found = getattr(pipeline.image_processor, method, None)
            if getattr(found, "__qualname__", "") != f"{name}.{method}":
                return f"its image processor has a {method} of its own"
        return None

    return [
        Swap(
            f"transformers:{key}_filter",
            "fused resize, stability, boxes and RLE",
            "transformers.pipelines.mask_generation.MaskGenerationPipeline._forward",
            run=partial(_forward, is_padded),
            bypasses=(
                *[f"{owner}.{method}" for method in _FILTER_METHODS],
                *[f"{module}.{helper}" for helper in _FILTER_HELPERS],
            ),
            is_used=has_processor,
            skip=_older_release,
            obstacle=own_method,
        ),
        Swap(
            f"transformers:{key}_distinct_masks",
            "NMS and RLE decoding of automatic masks",
            f"{owner}.post_process_for_mask_generation",
            run=partial(_distinct_masks, name.endswith("Pil")),
            bypasses=("_post_process_for_mask_generation", f"{module}._rle_to_mask"),
        ),
    ]


SWAPS = (
    *_swaps("sam", "sam.image_processing_sam", "SamImageProcessor", is_padded=True),
    *_swaps("sam_pil", "sam.image_processing_pil_sam", "SamImageProcessorPil", is_padded=True),
    *_swaps("sam2", "sam2.image_processing_sam2", "Sam2ImageProcessor", is_padded=False),
)
