"""Multi-scale deformable attention, in every model that has it.

Transformers repeats it in each model's file: as a module's `forward`, as a function that a module
calls, or as a function that a module keeps as an attribute. Each is found by its parameters, and is
swapped only if it gives pyops' result on a small input.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from pyops.ops.deformable_attention import deformable_attention
from pyops.patching.checks import names_read
from pyops.patching.declaration import Function, Place, Swap, full_name
from pyops.patching.inputs import are_floating
from pyops.patching.libraries import release
from pyops.patching.methods import or_stock
from pyops.patching.rebind import Overlay


def _attend(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Any:
    if not are_floating(value, sampling_locations, attention_weights):
        return NotImplemented
    return deformable_attention(value, value_spatial_shapes, sampling_locations, attention_weights)


def _attend_unevenly(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str = "default",
) -> Any:
    """The form with a count of points for each level."""
    if method != "default" or not are_floating(value, sampling_locations, attention_weights):
        return NotImplemented
    output = deformable_attention(
        value,
        value_spatial_shapes,
        sampling_locations,
        attention_weights,
        points_per_level=list(num_points_list),
    )
    # Under autocast the library's result is float32, and D-FINE has no layer after it that casts.
    return output.to(torch.promote_types(value.dtype, sampling_locations.dtype))


def _forward(
    forward: Function,
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Any,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Any:
    return _attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if inspect.isfunction(function) else []


_KNOWN_PARAMETERS = {*_parameters(_forward), *_parameters(_attend_unevenly)}


def _is_attention(name: str, function: Any) -> bool:
    """The name finds one that a release has changed, or the program has replaced."""
    if {"sampling_locations", "attention_weights"} <= set(_parameters(function)):
        return True
    return "multi_scale_deformable_attention" in name


def _is_uneven(function: Function) -> bool:
    return "num_points_list" in _parameters(function)


@functools.cache
def _agrees(function: Function) -> bool:
    """Whether the library's function samples as pyops' does, off the maps' edges too."""

    def numbers(*shape: int) -> Tensor:
        count = torch.Size(shape).numel()
        return torch.arange(count, dtype=torch.float64, device="cpu").square().sin().view(shape)

    shapes, uneven = [(3, 4), (2, 3)], _is_uneven(function)
    points = (5,) if uneven else (2, 2)
    value, weights = numbers(2, 18, 2, 3), numbers(2, 5, 2, *points)
    locations = 0.5 + 0.7 * numbers(2, 5, 2, *points, 2)
    arguments = {
        "value": value,
        "value_spatial_shapes": shapes,
        "value_spatial_shapes_list": shapes,
        "sampling_locations": locations,
        "attention_weights": weights,
        "num_points_list": [2, 3],
        "method": "default",
    }
    theirs = function(**{name: arguments.get(name) for name in _parameters(function)})
    ours = deformable_attention(
        value, shapes, locations, weights, points_per_level=[2, 3] if uneven else None
    )
    return theirs.shape == ours.shape and torch.allclose(theirs, ours)


def _disagreement(function: Function, place: Place) -> str | None:
    is_known = set(_parameters(function)) <= _KNOWN_PARAMETERS
    if is_known and _agrees(function):
        return None
    return f"pyops does not recognise {release('transformers')}: it samples in another way"


def _is_discrete(module: Any) -> str | None:
    """RT-DETRv2 and D-FINE have different names for this setting."""
    method = getattr(module, "method", getattr(module, "decoder_method", "default"))
    return None if method == "default" else f"it samples by the method {method!r}"


# D-FINE and its descendants call the function through this attribute.
_ATTRIBUTE = "ms_deformable_attn_core"


def _through_attribute(function: Function) -> dict[str, Any]:
    attend = or_stock(_attend_unevenly, function)

    def run(forward: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(Overlay(self, **{_ATTRIBUTE: attend}), *args, **kwargs)

    def obstacle(module: Any) -> str | None:
        if getattr(module, _ATTRIBUTE, None) is not function:
            return f"it has a {_ATTRIBUTE} of its own"
        return _is_discrete(module)

    return {"run": run, "obstacle": obstacle}


def _function_read_by(method: Any) -> tuple[str, Any] | None:
    """The deformable attention that `method` reads from its module, and its name there."""
    scope = getattr(inspect.unwrap(method), "__globals__", {})
    found = [name for name in sorted(names_read(method)) if _is_attention(name, scope.get(name))]
    return (found[0], scope.get(found[0])) if found else None


def _attention_swap(owner: Any) -> Swap | None:
    if "forward" not in vars(owner):
        return None
    swap = functools.partial(
        Swap,
        "transformers:deformable_attention",
        "deformable attention",
        f"{full_name(owner)}.forward",
    )
    sampling = "torch.nn.functional.grid_sample"
    if owner.__name__ == "MultiScaleDeformableAttention" or _is_attention("", owner.forward):
        return swap(
            run=_forward,
            bypasses=(sampling,),
            skip=functools.partial(_disagreement, owner.forward),
        )
    if called := _function_read_by(owner.forward):
        name, function = called
        return swap(
            replaces={name: _attend_unevenly if _is_uneven(function) else _attend},
            bypasses=(sampling,),
            skip=functools.partial(_disagreement, function),
            obstacle=_is_discrete,
        )
    if kept := _function_read_by(owner.__init__):
        name, function = kept
        return swap(
            **_through_attribute(function),
            bypasses=(f"{owner.__module__}.{name}", sampling),
            skip=functools.partial(_disagreement, function),
        )
    names = names_read(owner.forward)
    if "sampling_offsets" in names and "attn" not in names:
        # It has the op in none of these forms, and no module `attn` for it. The check will say so.
        return swap(replaces={"multi_scale_deformable_attention": _attend})
    return None


SWAPS = (_attention_swap,)
