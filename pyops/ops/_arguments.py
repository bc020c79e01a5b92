"""Turns the forms that users may pass into the one form that each schema takes.

Everything else about an argument is checked in C++, so that `torch.ops.pyops` is as safe as the
public functions.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

Size = int | Sequence[int]
Boxes = Tensor | Sequence[Tensor]


def describe(value: Any) -> str:
    """A short account of a wrong argument."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 40 else f"a {type(value).__name__}"


def tensor(op: str, name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {describe(value)}")
    return value


def constant(op: str, name: str, value: Any) -> Tensor:
    """The argument of an op whose results have no gradient."""
    return tensor(op, name, value).detach()


def refuse_gradient(op: str, name: str, value: Tensor | None) -> None:
    """For an argument that the result depends on, but that gets no gradient."""
    if value is not None and value.requires_grad:
        raise ValueError(
            f"{op}: {name} must not require a gradient, got a tensor of shape {list(value.shape)} "
            "that does. Detach it, or to learn it, multiply the unreduced result by it"
        )


def require_constants(op: str, **values: Any) -> None:
    """Each must be None, or a tensor of which no gradient is wanted."""
    for name, value in values.items():
        if value is not None and tensor(op, name, value).requires_grad and torch.is_grad_enabled():
            refuse_gradient(op, name, value)


def planes(op: str, name: str, masks: Any) -> Tensor:
    """[N, H, W] masks from those or from [N, 1, H, W]."""
    return masks.squeeze(1) if tensor(op, name, masks).dim() == 4 and masks.shape[1] == 1 else masks


def without_channel_axis(labels: Tensor, dims: int) -> Tensor:
    """[N, *spatial] labels of `dims` dimensions, from those or from [N, 1, *spatial]."""
    has_axis = labels.dim() == dims + 1 > 1 and labels.shape[1] == 1
    return labels.squeeze(1) if has_axis else labels


def has_channels_last(value: Tensor) -> bool:
    """Whether a gradient for `value` should have dimension 1 innermost."""
    return bool(value.stride(1) == 1) and not value.is_contiguous()


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """For fake kernels: what C++ allocates for a floating result, in any number of dimensions."""
    dims = list(range(len(shape)))
    return torch.empty_permuted(
        shape,
        [0, *dims[2:], 1] if channels_last else dims,
        dtype=like.dtype if like.is_floating_point() else torch.float32,
        device=like.device,
    )


def sum_dtype(value: Tensor) -> torch.dtype:
    """The type of coordinates and sums that are computed from `value`."""
    return torch.promote_types(value.dtype, torch.float32)


def is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):  # Tracing turns sizes into tensors.
        return value.dim() == 0 and not value.is_floating_point()
    return isinstance(value, (int, torch.SymInt, Integral))


def pair(op: str, name: str, size: Any) -> tuple[int, int]:
    """(height, width) from one integer or two."""
    if isinstance(size, (tuple, list)):
        if len(size) == 2 and is_integer(size[0]) and is_integer(size[1]):
            return size[0], size[1]
    elif is_integer(size):
        return size, size
    raise TypeError(f"{op}: {name} must be an integer or (height, width), got {describe(size)}")


def is_channels_last(op: str, memory_format: torch.memory_format) -> bool:
    if memory_format == torch.contiguous_format:
        return False
    if memory_format == torch.channels_last:
        return True
    raise ValueError(
        f"{op}: memory_format must be torch.contiguous_format or torch.channels_last, "
        f"got {describe(memory_format)}"
    )


def indexed_boxes(op: str, boxes: Boxes, features: Tensor) -> Tensor:
    """[K, 5] boxes with their batch indices, from themselves or a list of [L, 4] per image."""
    if isinstance(boxes, Tensor):
        return boxes
    if not isinstance(boxes, (list, tuple)):
        raise TypeError(
            f"{op}: boxes must be a [K, 5] tensor or a list of [L, 4] tensors, "
            f"got {describe(boxes)}"
        )
    rows = []
    for index, own in enumerate(boxes):
        if not (isinstance(own, Tensor) and own.is_floating_point() and own.shape[1:] == (4,)):
            raise ValueError(
                f"{op}: boxes[{index}] must be a floating tensor of shape [L, 4], "
                f"got {describe(own)}"
            )
        if own.element_size() < 4:  # bfloat16 cannot count past 256 images.
            own = own.float()
        rows.append(torch.constant_pad_nd(own, (1, 0), index))
    if not rows:
        return features.new_empty((0, 5), dtype=torch.float32)
    return rows[0] if len(rows) == 1 else torch.cat(rows)
