"""Operators under `torch.vmap`.

A batching rule folds the samples into an axis that the operator already has, such as its images or
its boxes, so that one kernel call serves them all. It returns each result with the samples first.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyops._nested import leaves, map_leaves

# Float32 holds every integer up to here.
_MAX_EXACT_INDEX = 2**24


class CannotFold(ValueError):
    """These samples need a kernel call each."""


class Batch:
    """One call of an operator on `size` samples. Its methods take the names of arguments."""

    def __init__(self, operator: Callable[..., Any], size: int, arguments: Any, dims: Any) -> None:
        self.size, self.arguments = size, arguments
        self._operator = operator
        self._dims = dict(zip(arguments._fields, dims, strict=False))

    def varies(self, name: str) -> bool:
        """Whether the argument differs between samples."""
        return any(dim is not None for dim in leaves(self._dims.get(name)))

    def stack(self, name: str) -> Any:
        """The argument with the samples first, [size, ...]. One that they share is repeated."""

        def samples_first(tensor: Tensor, dim: int | None) -> Tensor:
            if dim is None:
                return tensor.expand(self.size, *tensor.shape)
            return tensor.movedim(dim, 0)

        value, dims = getattr(self.arguments, name), self._dims.get(name)
        if isinstance(value, list):
            return [samples_first(*pair) for pair in zip(value, dims or (), strict=True)]
        return None if value is None else samples_first(value, dims)

    def fold(self, *names: str) -> dict[str, Any]:
        """Each argument with the samples joined along its first axis, [size * N, ...]."""
        return {
            name: map_leaves(Tensor, lambda tensor: tensor.flatten(0, 1), self.stack(name))
            for name in names
        }

    def fold_saved(self, *names: str) -> dict[str, Tensor]:
        """`fold` for what forward made for backward, which kernels take only contiguous."""
        return {name: tensor.contiguous() for name, tensor in self.fold(*names).items()}

    def unfold(self, results: Any) -> Any:
        """The inverse of `fold`, for every tensor in `results`."""
        return map_leaves(
            Tensor, lambda rows: rows.unflatten(0, (self.size, rows.shape[0] // self.size)), results
        )

    def fold_boxes(self, images: int) -> Tensor:
        """The [K, 5] `boxes` of all samples, pointing into their folded maps of `images` each."""
        boxes = self.stack("boxes")
        if boxes.dim() != 3 or not boxes.is_floating_point():
            raise CannotFold
        if self.size * images > _MAX_EXACT_INDEX:
            raise CannotFold
        boxes = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))
        index, corners = boxes[..., :1], boxes[..., 1:]
        first_image = torch.arange(self.size, device=boxes.device)[:, None, None] * images
        # A wrong index must stay wrong, and not reach another sample's images.
        is_valid = (index >= 0) & (index < images) & (index == index.floor())
        index = torch.where(is_valid, index + first_image, torch.nan)
        return torch.cat([index, corners], dim=2).flatten(0, 1)

    def call(self, **replaced: Any) -> Any:
        """Runs the operator once. Every argument that varies must be among those replaced."""
        if any(self.varies(name) and name not in replaced for name in self._dims):
            raise CannotFold
        return self._operator(*self.arguments._replace(**replaced))

    def call_for_each_sample(self) -> Any:
        stacked = {name: self.stack(name) for name in self._dims if self.varies(name)}
        if self.size == 0:  # One sample of zeros shows the shapes of the results.
            zeros = map_leaves(Tensor, lambda tensor: tensor.new_zeros(tensor.shape[1:]), stacked)
            return map_leaves(Tensor, lambda result: result[None][:0], self.call(**zeros))
        results = [self.call(**_select(stacked, index)) for index in range(self.size)]
        if isinstance(results[0], Tensor):
            return self._stack_results(results)
        return type(results[0])(map(self._stack_results, zip(*results, strict=True)))

    def _stack_results(self, results: Any) -> Tensor:
        shapes = [list(result.shape) for result in results]
        for shape in shapes:
            if shape != shapes[0]:
                raise ValueError(
                    f"{type(self.arguments).__name__}: under vmap every sample's result must have "
                    f"one shape, got {shapes[0]} and {shape}. Call it in a loop"
                )
        return torch.stack(results)


Rule = Callable[[Batch], Any]


def _select(stacked: dict[str, Any], index: int) -> dict[str, Any]:
    return map_leaves(Tensor, lambda tensor: tensor[index], stacked)


def sample_by_sample(batch: Batch) -> Any:
    """The rule for an operator that has no axis to fold the samples into."""
    raise CannotFold


def along_first_axis(*names: str, saved: tuple[str, ...] = ()) -> Rule:
    """The rule for an operator that treats each row of these arguments, and results, alone."""
    return lambda batch: batch.unfold(batch.call(**batch.fold(*names), **batch.fold_saved(*saved)))


def pooling(maps: str, *per_box: str) -> Rule:
    """The rule for an operator that pools `maps` in `boxes`, and has a row of results for each."""

    def rule(batch: Batch) -> Any:
        if not batch.varies(maps):
            return batch.unfold(batch.call(**batch.fold("boxes", *per_box)))
        images = leaves(batch.stack(maps))[0].shape[1]
        boxes = batch.fold_boxes(images)
        return batch.unfold(batch.call(boxes=boxes, **batch.fold(maps, *per_box)))

    return rule


def pooling_backward(*per_box: str, saved: tuple[str, ...] = ()) -> Rule:
    """The rule for the backward operator of one that has the `pooling` rule."""

    def rule(batch: Batch) -> Any:
        images = batch.arguments.images
        folded = batch.fold(*per_box) | batch.fold_saved(*saved)
        boxes = batch.fold_boxes(images)
        return batch.unfold(batch.call(boxes=boxes, images=batch.size * images, **folded))

    return rule


def run_rule(rule: Rule, batch: Batch) -> tuple[Any, Any]:
    """The results and their sample axes, as `torch.library.register_vmap` wants them."""
    results = None
    # Either the samples cannot be folded, or an argument is wrong. Its error should then describe
    # what the user passed, and not the folded tensors.
    with contextlib.suppress(ValueError, IndexError):
        if batch.size > 0:
            results = rule(batch)
    if results is None:
        results = batch.call_for_each_sample()
    return results, map_leaves(Tensor, lambda result: 0, results)
