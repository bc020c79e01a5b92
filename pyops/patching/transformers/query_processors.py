"""What the swaps share for processors of models that predict a mask for each query."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pyops.patching.declaration import Function, Swap, full_name
from pyops.patching.inputs import are_floating, kernels_take
from pyops.patching.transformers.processors import integers

QUERY_FIELDS = "class_queries_logits", "masks_queries_logits"

#: The helpers of a processor's module that each step calls.
PANOPTIC_HELPERS = "remove_low_and_no_objects", "compute_segments", "check_segment_validity"
RLE_HELPERS = "convert_segmentation_to_rle", "binary_mask_to_rle"

_WHAT = {
    "semantic": "fused resize and argmax",
    "instance": "fused resize, scoring and painting of instances",
    "panoptic": "fused resize and merging of segments",
}


def are_finite_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


def query_logits(outputs: Any, fields: Sequence[str] = QUERY_FIELDS) -> list[Tensor] | None:
    """A batch's class logits and mask logits, or None if the ops would not take them."""
    logits: list[Any] = [getattr(outputs, name, None) for name in fields]
    if not (are_floating(*logits) and kernels_take(logits)):
        return None
    class_logits, masks = logits
    has_shapes = (class_logits.dim(), masks.dim()) == (3, 4) and masks.numel() > 0
    # Apart from "no object", there must be a class.
    if not has_shapes or class_logits.shape[:2] != masks.shape[:2] or class_logits.shape[2] < 2:
        return None
    return [class_logits.detach(), masks.detach()]


def sizes_of(sizes: Any) -> list[list[int]]:
    """As Python's integers. A tensor on a GPU is fetched once."""
    return [integers(size) for size in (sizes.tolist() if isinstance(sizes, Tensor) else sizes)]


def processor_swap(
    owner: type, task: str, steps: Mapping[str, tuple[Function, Sequence[str]]]
) -> Swap | None:
    """`steps` has, by model, the replacement and the helpers that it bypasses."""
    method, model = f"post_process_{task}_segmentation", owner.__module__.split(".")[-2]
    if model not in steps or method not in vars(owner) or "ImageProcessor" not in owner.__name__:
        return None
    run, helpers = steps[model]
    suffix = "_pil" if owner.__name__.endswith("Pil") else ""
    return Swap(
        f"transformers:{model}_{task}{suffix}",
        _WHAT[task],
        f"{full_name(owner)}.{method}",
        run=run,
        bypasses=(
            "torch.nn.functional.interpolate",
            *[name if "." in name else f"{owner.__module__}.{name}" for name in helpers],
        ),
    )
