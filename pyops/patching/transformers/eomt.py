"""EoMT's post-processing. Its masks cover a padded input, or for semantic maps a square patch."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import image_transforms

from pyops.patching.declaration import Function
from pyops.patching.transformers import segments
from pyops.patching.transformers.query_processors import (
    PANOPTIC_HELPERS,
    are_finite_numbers,
    processor_swap,
    query_logits,
    sizes_of,
)
from pyops.patching.transformers.segments import PanopticRule, Queries, Size


class _Edges(NamedTuple):
    """The lengths to which the processor scales an image's sides."""

    shortest: int
    longest: int | None

    @classmethod
    def of(cls, processor: Any, size: Any) -> "_Edges":
        size = processor.size if size is None else size
        return cls(size["shortest_edge"], size["longest_edge"])

    @property
    def padded_size(self) -> tuple[int, int]:
        return self.shortest, self.longest or self.shortest

    def scaled_size(self, size: Size) -> Size:
        """That of an image before it is padded, or cut into patches."""
        return image_transforms.get_size_with_aspect_ratio((size[0], size[1]), *self)

    def padding(self, size: Size) -> dict[str, Any]:
        # The library's crop is a slice, which stops at the edge.
        kept = list(map(min, self.scaled_size(size), self.padded_size))
        return {"padded_size": self.padded_size, "input_size": kept}


def _images(outputs: Any, target_sizes: Any) -> list[tuple[Tensor, Tensor, Size]]:
    """Each image's class logits, mask logits and size, or none if the library must run."""
    logits = query_logits(outputs)
    if logits is None or target_sizes is None or len(target_sizes) != len(logits[0]):
        return []
    return list(zip(logits[0], logits[1], sizes_of(target_sizes), strict=True))


def _semantic(
    post_process: Function,
    self: Any,
    outputs: Any,
    target_sizes: Any,
    size: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    logits = query_logits(outputs)
    # The further arguments ask for the resized scores themselves.
    if logits is None or target_sizes is None or any([*args, *kwargs.values()]):
        return NotImplemented
    (class_logits, masks), edges = logits, _Edges.of(self, size)
    sizes, patches = sizes_of(target_sizes), sizes_of(outputs.patch_offsets or [])
    if len(patches or sizes) != len(masks):
        return NotImplemented

    def patch_maps(patch: int) -> Tensor:
        return segments.class_maps(class_logits[patch], masks[patch], edges.padded_size)

    def image_maps(image: int) -> Tensor:
        """The mean of the patches, which overlap along the image's longer side."""
        shape = edges.scaled_size(sizes[image])
        axis = -2 if sizes[image][0] > sizes[image][1] else -1
        totals = torch.zeros(class_logits.shape[-1] - 1, *shape, device=masks.device)
        counts = torch.zeros(shape, device=masks.device)
        for patch, (owner, start, end) in enumerate(patches):
            if owner == image:
                totals.narrow(axis, start, end - start).add_(patch_maps(patch))
                counts.narrow(axis, start, end - start).add_(1)
        return totals.div_(counts.clamp_(min=1))

    maps = image_maps if patches else patch_maps
    return [segments.best_classes(maps(image), target) for image, target in enumerate(sizes)]


def _panoptic(
    post_process: Function,
    self: Any,
    outputs: Any,
    target_sizes: Any,
    threshold: Any = 0.8,
    mask_threshold: Any = 0.5,
    overlap_mask_area_threshold: Any = 0.8,
    stuff_classes: Any = None,
    size: Any = None,
) -> Any:
    images = _images(outputs, target_sizes)
    are_numbers = are_finite_numbers(threshold, mask_threshold, overlap_mask_area_threshold)
    if not (images and are_numbers and mask_threshold < 1):
        return NotImplemented
    rule = PanopticRule(mask_threshold, overlap_mask_area_threshold, stuff_classes or ())
    edges, results = _Edges.of(self, size), []
    for class_logits, masks, target in images:
        queries = segments.confident_queries(class_logits, masks, threshold)
        if len(queries.masks) == 0:
            results.append(segments.no_segments(target))
        else:
            results.append(segments.eomt_segments(queries, target, rule, **edges.padding(target)))
    return results


def _instances(
    post_process: Function,
    self: Any,
    outputs: Any,
    target_sizes: Any,
    threshold: Any = 0.8,
    size: Any = None,
    **unused: Any,  # The pipeline passes some, and the library drops them too.
) -> Any:
    images = _images(outputs, target_sizes)
    if not (images and are_finite_numbers(threshold)):
        return NotImplemented
    if unused.keys() - {"mask_threshold", "overlap_mask_area_threshold"}:
        return NotImplemented
    edges, results = _Edges.of(self, size), []
    for class_logits, masks, target in images:
        queries = Queries(masks, *class_logits.softmax(-1)[:, :-1].max(-1))
        kept, records = segments.instances(queries, target, threshold, **edges.padding(target))
        segmentation = segments.painted(kept, target, **edges.padding(target))
        results.append({"segmentation": segmentation, "segments_info": records})
    return results


_STEPS: dict[str, tuple[Function, tuple[str, ...]]] = {
    "semantic": (_semantic, ("get_target_size", "self.merge_image_patches")),
    "instance": (_instances, ("get_target_size", "self.unpad_image")),
    "panoptic": (_panoptic, ("get_target_size", "self.unpad_image", *PANOPTIC_HELPERS)),
}

SWAPS = tuple(
    partial(processor_swap, task=task, steps={"eomt": step}) for task, step in _STEPS.items()
)
