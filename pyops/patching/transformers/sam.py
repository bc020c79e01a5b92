"""The masks of SAM's and SAM 2's image processors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyops.ops.resize_masks import resize_masks
from pyops.patching.declaration import Function, Place, Swap
from pyops.patching.inputs import are_floating
from pyops.patching.transformers.processors import BACKENDS, integers


def _mask_logits(masks: Any, sizes: Any, threshold: Any) -> list[Tensor] | None:
    """Each image's logits, or None if `resize_masks` would not take them or the threshold."""
    if not (isinstance(threshold, int | float) and math.isfinite(threshold)):
        return None
    given = [masks[i] for i in range(len(sizes))]
    logits = [torch.from_numpy(own) if isinstance(own, np.ndarray) else own for own in given]
    return logits if all(are_floating(own) and own.dim() == 4 for own in logits) else None


def _sam_masks(
    post_process: Function,
    self: Any,
    masks: Any,
    original_sizes: Any,
    reshaped_input_sizes: Any,
    mask_threshold: Any = 0.0,
    binarize: bool = True,
    pad_size: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_plain = binarize and not args and not kwargs
    logits = _mask_logits(masks, original_sizes, mask_threshold) if is_plain else None
    if logits is None:
        return NotImplemented
    padding = self.pad_size if pad_size is None else pad_size
    padded = padding["height"], padding["width"]
    return [
        resize_masks(
            own,
            integers(original_sizes[i]),
            mask_threshold,
            padded_size=padded,
            # The library's crop is a slice, which stops at the edge.
            input_size=list(map(min, integers(reshaped_input_sizes[i]), padded)),
        )
        for i, own in enumerate(logits)
    ]


def _sam2_masks(
    post_process: Function,
    self: Any,
    masks: Any,
    original_sizes: Any,
    mask_threshold: Any = 0.0,
    binarize: bool = True,
    *args: Any,
    reshaped_input_sizes: Any = None,  # SAM's, which SAM 2 takes and has no use for.
    **kwargs: Any,
) -> Any:
    # The further arguments ask for holes, specks or overlaps to be removed.
    is_plain = binarize and not any([*args, *kwargs.values()])
    logits = _mask_logits(masks, original_sizes, mask_threshold) if is_plain else None
    if logits is None:
        return NotImplemented
    return [
        resize_masks(own, integers(size), mask_threshold)
        for own, size in zip(logits, original_sizes, strict=True)
    ]


def _is_asked_for_masks(place: Place) -> bool:
    """The mask-generation pipeline asks only for logits, and has swaps of its own."""
    kinds = [base.__name__ for holder in place.holders for base in type(holder).__mro__]
    return "MaskGenerationPipeline" not in kinds


_WHAT = "fused resize and threshold, unless binarize=False"

SWAPS = (
    *[
        Swap(
            f"transformers:sam_masks{file}",
            _WHAT,
            f"transformers.models.sam.image_processing{file}_sam.SamImageProcessor{kind}"
            ".post_process_masks",
            run=_sam_masks,
            bypasses=("torch.nn.functional.interpolate",),
            is_used=_is_asked_for_masks,
        )
        for file, kind in BACKENDS
    ],
    Swap(
        "transformers:sam2_masks",
        _WHAT,
        "transformers.models.sam2.image_processing_sam2.Sam2ImageProcessor.post_process_masks",
        run=_sam2_masks,
        bypasses=("torch.nn.functional.interpolate",),
        is_used=_is_asked_for_masks,
    ),
)
