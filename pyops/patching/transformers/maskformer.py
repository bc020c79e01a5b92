"""The post-processing of DETR, MaskFormer, Mask2Former and OneFormer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.ops.resize_masks import resize_masks
from pyops.patching.declaration import Function
from pyops.patching.transformers import segments
from pyops.patching.transformers.query_processors import (
    PANOPTIC_HELPERS,
    QUERY_FIELDS,
    RLE_HELPERS,
    are_finite_numbers,
    processor_swap,
    query_logits,
    sizes_of,
)
from pyops.patching.transformers.segments import PanopticRule, Queries, Result, Size


@dataclass(frozen=True)
class _Family:
    """How one model's processor differs from the others'."""

    #: The names of the class logits and the mask logits in the model's outputs.
    fields: tuple[str, str] = QUERY_FIELDS
    #: The size that it first resizes the mask logits to.
    working_size: tuple[int, int] | None = None
    #: Whether it antialiases, which changes only a resize that shrinks.
    antialiases: bool = False

    def images(self, outputs: Any, target_sizes: Any) -> list[tuple[Tensor, Tensor, Size]]:
        """Each image's class logits, mask logits and size, or none if the library must run."""
        logits = query_logits(outputs, self.fields)
        if logits is None:
            return []
        class_logits, masks = logits
        sizes = [list(self.working_size or masks.shape[2:])] * len(masks)
        if target_sizes is not None:
            sizes = sizes_of(target_sizes)
        is_antialiased = self.antialiases and any(_shrinks(masks.shape[2:], size) for size in sizes)
        if len(sizes) != len(masks) or is_antialiased:
            return []
        return list(zip(class_logits, masks, sizes, strict=True))

    def probabilities(self, masks: Tensor) -> Tensor:
        return segments.probabilities(masks, self.working_size)


def _shrinks(source: Size, target: Size) -> bool:
    return target[0] < source[0] or target[1] < source[1]


def _nearest(maps: Tensor, size: Size) -> Tensor:
    return F.interpolate(maps[:, None], size, mode="nearest")[:, 0]


def _with_runs(result: Result) -> Result:
    return result | {"segmentation": segments.runs_of_each_id(result["segmentation"])}


def _merged(
    queries: Queries,
    activate: Callable[[Tensor], Tensor],
    size: Size,
    rule: PanopticRule,
    as_runs: Any = False,
) -> Result:
    if len(queries.masks) == 0:
        return segments.no_segments(size)
    result = segments.detr_segments(queries, activate, size, rule)
    return _with_runs(result) if as_runs else result


def _merged_images(
    family: _Family,
    outputs: Any,
    target_sizes: Any,
    threshold: Any,
    rule: PanopticRule,
    as_runs: Any = False,
) -> Any:
    images = family.images(outputs, target_sizes)
    if not (images and are_finite_numbers(threshold, rule.mask_threshold, rule.min_share)):
        return NotImplemented
    results = []
    for class_logits, masks, size in images:
        queries = segments.confident_queries(class_logits, masks, threshold)
        results.append(_merged(queries, family.probabilities, size, rule, as_runs))
    return results


def _semantic(
    family: _Family,
    post_process: Function,
    self: Any,
    outputs: Any,
    target_sizes: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    images = family.images(outputs, target_sizes)
    # The further arguments ask for the resized scores themselves.
    if not images or any([*args, *kwargs.values()]):
        return NotImplemented
    return [
        segments.best_classes(segments.class_maps(class_logits, masks, family.working_size), size)
        for class_logits, masks, size in images
    ]


def _panoptic(
    family: _Family,
    post_process: Function,
    self: Any,
    outputs: Any,
    threshold: Any = 0.5,
    mask_threshold: Any = 0.5,
    overlap_mask_area_threshold: Any = 0.8,
    label_ids_to_fuse: Any = None,
    target_sizes: Any = None,
) -> Any:
    fused_labels = () if label_ids_to_fuse is None else label_ids_to_fuse
    rule = PanopticRule(mask_threshold, overlap_mask_area_threshold, fused_labels)
    return _merged_images(family, outputs, target_sizes, threshold, rule)


def _detr_instances(
    post_process: Function,
    self: Any,
    outputs: Any,
    threshold: Any = 0.5,
    mask_threshold: Any = 0.5,
    overlap_mask_area_threshold: Any = 0.8,
    target_sizes: Any = None,
    return_coco_annotation: Any = False,
) -> Any:
    rule = PanopticRule(mask_threshold, overlap_mask_area_threshold)
    return _merged_images(_DETR, outputs, target_sizes, threshold, rule, return_coco_annotation)


def _oneformer_instances(
    post_process: Function,
    self: Any,
    outputs: Any,
    task_type: str = "instance",
    is_demo: bool = True,
    threshold: Any = 0.5,
    mask_threshold: Any = 0.5,
    overlap_mask_area_threshold: Any = 0.8,
    target_sizes: Any = None,
    return_coco_annotation: Any = False,
) -> Any:
    """These compete by their logits, and not by their probabilities."""
    images = _ONEFORMER.images(outputs, target_sizes)
    if not (images and are_finite_numbers(threshold, mask_threshold, overlap_mask_area_threshold)):
        return NotImplemented
    rule, results = PanopticRule(mask_threshold, overlap_mask_area_threshold), []
    for class_logits, masks, size in images:
        queries = segments.best_pairs(class_logits, masks)
        if is_demo:
            queries = queries.select(queries.scores > threshold)
        if task_type == "panoptic":
            things = segments.to_device(self.metadata["thing_ids"], masks.device)
            queries = queries.select((queries.labels[:, None] == things).any(1))
        # ADE20K numbers its instances' classes among its things alone.
        if not is_demo and "instance" in task_type and "ade20k" in self.class_info_file:
            places = [self.metadata["thing_ids"].index(label) for label in queries.labels.tolist()]
            queries = queries._replace(labels=segments.to_device(places, masks.device))
        results.append(_merged(queries, torch.clone, size, rule, return_coco_annotation))
    return results


def _painted_instances(
    queries: Queries, working_size: Size, size: Size, threshold: float, as_binary_maps: Any
) -> Result:
    """The masks are thresholded at `working_size`, and then resized by their nearest pixels."""

    def binary_maps(masks: Tensor, dtype: torch.dtype) -> Tensor:
        return _nearest(resize_masks(masks, working_size).to(dtype), size)

    def is_visible(masks: Tensor) -> Tensor:
        return binary_maps(masks, torch.uint8).flatten(1).any(1)

    masks, records = segments.instances(
        queries, working_size, threshold, is_visible if _shrinks(working_size, size) else None
    )
    if as_binary_maps and records:
        segmentation = binary_maps(masks, torch.float32)
    else:  # The library makes this map on the CPU, wherever the masks are.
        segmentation = _nearest(segments.painted(masks, working_size)[None], size)[0].cpu()
    records = [record | {"was_fused": False} for record in records]
    return {"segmentation": segmentation, "segments_info": records}


def _maskformer_instances(
    family: _Family,
    post_process: Function,
    self: Any,
    outputs: Any,
    threshold: Any = 0.5,
    mask_threshold: Any = 0.5,
    overlap_mask_area_threshold: Any = 0.8,
    target_sizes: Any = None,
    return_coco_annotation: Any = False,
    return_binary_maps: Any = False,
) -> Any:
    images = family.images(outputs, target_sizes)
    asks_for_both = return_coco_annotation and return_binary_maps
    if not (images and are_finite_numbers(threshold)) or asks_for_both:
        return NotImplemented
    results = []
    for class_logits, masks, size in images:
        queries = segments.best_pairs(class_logits, masks)
        working_size = family.working_size or masks.shape[1:]
        result = _painted_instances(queries, working_size, size, threshold, return_binary_maps)
        results.append(_with_runs(result) if return_coco_annotation else result)
    return results


_DETR = _Family(fields=("logits", "pred_masks"))
_MASKFORMER, _MASK2FORMER = _Family(), _Family(working_size=(384, 384))
_ONEFORMER = _Family(antialiases=True)
_FAMILIES = {
    "detr": _DETR,
    "maskformer": _MASKFORMER,
    "mask2former": _MASK2FORMER,
    "oneformer": _ONEFORMER,
}

_STEPS: dict[str, dict[str, tuple[Function, tuple[str, ...]]]] = {
    "semantic": {model: (partial(_semantic, family), ()) for model, family in _FAMILIES.items()},
    "instance": {
        "detr": (_detr_instances, PANOPTIC_HELPERS + RLE_HELPERS),
        "maskformer": (partial(_maskformer_instances, _MASKFORMER), RLE_HELPERS),
        "mask2former": (partial(_maskformer_instances, _MASK2FORMER), RLE_HELPERS),
        "oneformer": (_oneformer_instances, PANOPTIC_HELPERS + RLE_HELPERS),
    },
    "panoptic": {
        model: (partial(_panoptic, family), PANOPTIC_HELPERS) for model, family in _FAMILIES.items()
    },
}

SWAPS = tuple(partial(processor_swap, task=task, steps=steps) for task, steps in _STEPS.items())
