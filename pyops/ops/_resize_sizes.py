"""The arguments and results that the ops on whole-image mask logits share."""

import math
from typing import Any

import torch
from torch import Tensor

from pyops.ops._arguments import Size, constant, describe, pair

#: The part of a schema that `resize_arguments` fills in.
RESIZE_SCHEMA = (
    "SymInt height, SymInt width, float threshold, SymInt padded_height, SymInt padded_width, "
    "SymInt input_height, SymInt input_width, SymInt? input_top=None, SymInt? input_left=None"
)


def mask_logits(op: str, masks: Any) -> Tensor:
    masks = constant(op, "masks", masks)
    if masks.dim() < 3:
        raise ValueError(
            f"{op}: masks must have shape [..., h, w] with at least 3 dimensions, "
            f"got {list(masks.shape)}"
        )
    return masks


def as_batch(values: Tensor, dims: int = 4) -> Tensor:
    """`values` with its leading dimensions joined, or one added, so that it has `dims`."""
    if values.dim() == dims:
        return values
    return values.reshape(math.prod(values.shape[: 1 - dims]), *values.shape[1 - dims :])


def per_mask(op: str, name: str, values: Any, masks: Tensor, *entry: int) -> Tensor:
    """An argument that has an entry of this shape for each mask, laid out as `as_batch(masks)`."""
    values, shape = constant(op, name, values), (*masks.shape[:-2], *entry)
    # A trace cannot hold a comparison of sizes. The operator still checks them.
    if not torch.jit.is_tracing() and values.shape != shape:
        raise ValueError(
            f"{op}: {name} must have shape {list(shape)}, one per mask, got {list(values.shape)}"
        )
    return as_batch(values, 2 + len(entry))


def resize_arguments(
    op: str,
    image_size: Size,
    threshold: float,
    padded_size: Size | None,
    input_size: Size | None,
    input_offset: Size | None,
) -> tuple[Any, ...]:
    """The values for `RESIZE_SCHEMA`, of which the image's height and width are the first."""
    if (padded_size is None) != (input_size is None):
        raise ValueError(
            f"{op}: padded_size and input_size must be given together, "
            f"got {describe(padded_size)} and {describe(input_size)}"
        )
    if padded_size is None and input_offset is not None:
        raise ValueError(
            f"{op}: input_offset needs padded_size and input_size, got {describe(input_offset)} "
            "without them"
        )
    size = padded = kept = pair(op, "image_size", image_size)
    if padded_size is not None:
        padded, kept = pair(op, "padded_size", padded_size), pair(op, "input_size", input_size)
    offset = (0, 0) if input_offset is None else pair(op, "input_offset", input_offset)
    return (*size, threshold, *padded, *kept, *offset)
