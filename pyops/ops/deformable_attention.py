"""Multi-scale deformable attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyops.ops import _onnx
from pyops.ops._arguments import describe, is_integer, pair, tensor
from pyops.ops._batching import Batch, along_first_axis
from pyops.ops._gradient import Gradient
from pyops.ops._onnx_attention import attend_with_grid_sample
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf

LevelShapes = Tensor | Sequence[Sequence[int]]

_OP = "deformable_attention"


@fx_leaf
def deformable_attention(
    value: Tensor,
    spatial_shapes: LevelShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
    level_start_index: Tensor | None = None,
) -> Tensor:
    """Multi-scale deformable attention, as in Deformable DETR.

    For each query and head, it takes bilinear samples from several feature maps and returns their
    weighted sum. The samples are never stored. Each of the three floating tensors may have its own
    type.

    Args:
        value: The feature maps, `[N, S, heads, D]`. The S cells are those of all levels, laid end
            to end, each level row by row.
        spatial_shapes: Each level's (height, width), as a list or as an integer `[levels, 2]`
            tensor on any device.
        sampling_locations: Where to sample, `[N, Q, heads, levels, points, 2]`, as (x, y). Each map
            spans 0 to 1.
        attention_weights: Each sample's weight, `[N, Q, heads, levels, points]`. They are used as
            they are, so apply any softmax first.
        points_per_level: The number of points on each level, for models in which it varies.
            `sampling_locations` is then `[N, Q, heads, all points, 2]`, and `attention_weights` is
            `[N, Q, heads, all points]`.
        level_start_index: The first cell of each level, `[levels]`. It follows from
            `spatial_shapes`, and is only checked.

    Returns:
        `[N, Q, heads * D]`, of `value`'s type. It is differentiable in `value`,
        `sampling_locations` and `attention_weights`.

    Raises:
        ValueError: If the levels do not add up to S cells, or `level_start_index` disagrees with
            them. If they are CUDA tensors, the result is NaN and a later call raises this.
    """
    tensor(_OP, "value", value)
    tensor(_OP, "sampling_locations", sampling_locations)
    tensor(_OP, "attention_weights", attention_weights)
    counts = _counts(points_per_level)
    if _onnx.is_exporting():
        return attend_with_grid_sample(
            value, spatial_shapes, sampling_locations, attention_weights, counts
        )
    levels = _levels(value, spatial_shapes, level_start_index)
    return _attend(value, sampling_locations, attention_weights, *levels, counts)


def deformable_attention_gradients(
    grad: Tensor,
    value: Tensor,
    spatial_shapes: LevelShapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    level_start_index: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The three gradients, for callers that have an autograd function of their own."""
    levels = _levels(value, spatial_shapes, level_start_index)
    return _backward(
        grad, value, sampling_locations, attention_weights, *levels, None, True, True, True
    )


def _counts(points_per_level: Any) -> list[int] | None:
    if points_per_level is None:
        return None
    if not isinstance(points_per_level, (list, tuple)) or not all(
        map(is_integer, points_per_level)
    ):
        raise TypeError(
            f"{_OP}: points_per_level must be a list of integers, got {describe(points_per_level)}"
        )
    return list(points_per_level)


def _levels(
    value: Tensor, shapes: Any, starts: Tensor | None
) -> tuple[Tensor | None, Tensor | None, list[int]]:
    """The schema's `shapes`, `starts` and `sides`."""
    if not isinstance(shapes, Tensor):
        sides = _sides(shapes)
        if starts is None:
            return None, None, sides
        shapes = torch.tensor(sides, dtype=torch.int64).view(-1, 2)
    if starts is not None:
        tensor(_OP, "level_start_index", starts)
    # The CUDA op reads shapes on the host as they are, but a traced graph has one device.
    on_host = shapes.is_cpu and (starts is None or starts.is_cpu)
    if on_host and value.is_cuda and not torch.compiler.is_compiling():
        return shapes, starts, []
    return _beside(shapes, value), None if starts is None else _beside(starts, value), []


def _beside(integers: Tensor, value: Tensor) -> Tensor:
    if integers.device == value.device or integers.is_meta:
        return integers
    return integers.to(value.device, non_blocking=integers.is_cpu)


def _sides(shapes: Any) -> list[int]:
    """Each level's height and width in turn."""
    if not isinstance(shapes, (list, tuple)) or not all(
        isinstance(level, (list, tuple)) for level in shapes
    ):
        raise TypeError(
            f"{_OP}: spatial_shapes must be a [levels, 2] tensor or a list of (height, width), "
            f"got {describe(shapes)}"
        )
    return [side for level in shapes for side in pair(_OP, "each of spatial_shapes", level)]


def _fake(value: Tensor, locations: Tensor, *others: Any) -> Tensor:
    images, _, heads, channels = value.shape
    return value.new_empty(images, locations.shape[1], heads * channels)


def _fake_backward(
    grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    pairs = zip((value, locations, weights), others[-3:], strict=True)
    return tuple(input.new_empty(input.shape if wanted else 0) for input, wanted in pairs)


def _batched(batch: Batch) -> Tensor:
    """Samples that share the value become more queries, so that it is not copied."""
    if batch.varies("value"):
        return along_first_axis("value", "locations", "weights")(batch)
    locations, weights = batch.stack("locations"), batch.stack("weights")
    output = batch.call(
        locations=locations.transpose(0, 1).flatten(1, 2),
        weights=weights.transpose(0, 1).flatten(1, 2),
    )
    return output.unflatten(1, (batch.size, locations.shape[2])).transpose(0, 1)


def _gradients(grad: Tensor, wanted: list[bool], **arguments: Any) -> tuple[Tensor, ...]:
    for_value, for_locations, for_weights = wanted
    return _backward(
        grad, **arguments, for_value=for_value, for_locations=for_locations, for_weights=for_weights
    )


_ARGUMENTS = (
    "Tensor value, Tensor locations, Tensor weights, Tensor? shapes, Tensor? starts, "
    "SymInt[] sides, int[]? points_per_level"
)
_backward = Operator(
    f"deformable_attention_backward(Tensor grad, {_ARGUMENTS}, bool for_value, "
    "bool for_locations, bool for_weights) -> (Tensor, Tensor, Tensor)",
    _fake_backward,
    batching=along_first_axis("grad", "value", "locations", "weights"),
)
_attend = Operator(
    f"deformable_attention({_ARGUMENTS}) -> Tensor",
    _fake,
    batching=_batched,
    gradient=Gradient(
        of=("value", "locations", "weights"),
        save=lambda output, arguments: dict(zip(arguments._fields, arguments, strict=True)),
        backward=_gradients,
    ),
)
