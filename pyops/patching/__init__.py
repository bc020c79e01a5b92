"""Swapping pyops' ops into one model instance, and back."""

import functools
from typing import Any, Literal, get_args

import torch

from pyops import _libraries
from pyops.patching import libraries, renamed, swap
from pyops.patching.declaration import Place
from pyops.patching.parts import Part, find_parts
from pyops.patching.report import Entry, Report

__all__ = ["Entry", "Report", "patch", "unpatch"]

Masks = Literal["float", "bool", "rle"]
Logits = Literal["full", "low_res", "low_res_always"]


def _release_notes(parts: list[Part]) -> list[str]:
    kinds = {type(part.value) for part in parts}
    notes = []
    for name in sorted({library for kind in kinds for library in libraries.libraries_of(kind)}):
        known, release = libraries.LIBRARIES[name], libraries.release(name)
        for error in libraries.import_errors(name):
            notes.append(f"Some swaps were not tried, because of a change in {release}: {error}.")
        if not libraries.is_tested(name):
            tested = f"{name} {known.oldest} to {known.newest}"
            notes.append(f"The swaps were tested with {tested}, and this is {release}.")
    return notes


def patch(model: Any, *, masks: Masks = "float", logits: Logits = "full") -> Report:
    """Makes `model` use pyops' ops, in place. Other models and the libraries are left as they are.

    The model keeps its `state_dict` keys and by default its outputs, and can still be pickled and
    copied. Patching again replaces the options. Where pyops has no CUDA kernels that can run, the
    model uses its library's own ops whenever it is on a GPU.

    Args:
        model: a module or an image processor, or what holds them, such as a pipeline or a trainer.
        masks: "bool" makes torchvision's Mask R-CNN return `masks > 0.5` without ever holding the
            floats, and "rle" a list of their COCO RLE without any full-size mask.
        logits: "low_res" makes torchvision's segmenters, in training mode, return logits at the
            size that they are computed at, for `upsample_cross_entropy`. "low_res_always" does so
            in eval mode too, for `MeanIoU` and `upsample_argmax`.

    Returns:
        A printable report of what was swapped, and of what was not and why.
    """
    for name, value, kind in ("masks", masks, Masks), ("logits", logits, Logits):
        if value not in get_args(kind):
            raise ValueError(f"patch: {name} must be one of {get_args(kind)}, got {value!r}")
    parts = find_parts("patch", model)
    for part in parts:
        swap.undo(part.value)

    options = {"masks": masks, "logits": logits}
    idle = {name: value for name, value in options.items() if value != swap.DEFAULTS[name]}
    swaps_for = functools.cache(libraries.swaps_for)
    missed_swaps = functools.cache(renamed.missed_swaps)
    entries = []
    for part in parts:
        place = Place(part.value, part.holders, options)
        part_class: Any = type(part.value)
        swaps = [candidate for candidate in swaps_for(part_class) if candidate.is_used(place)]
        for candidate, reason in zip(swaps, swap.apply(swaps, place), strict=True):
            entries.append(Entry(part.path, candidate.what, reason))
            if candidate.option and reason is None:
                idle.pop(candidate.option, None)
        for candidate, reason in missed_swaps(part_class):
            if candidate.is_used(place):
                entries.append(Entry(part.path, candidate.what, reason))

    notes = [f"{name}={value!r} has no effect on this model." for name, value in idle.items()]
    notes += _release_notes(parts)
    if not entries:
        notes.append("It knows these families:")
        notes += [
            f"  {name}: {'; '.join(known.families)}" for name, known in libraries.LIBRARIES.items()
        ]
    # Unlike `is_available`, counting leaves CUDA usable in a later fork.
    has_unusable_gpu = _libraries.CUDA_PROBLEM is not None and torch.cuda.device_count() > 0
    cuda_problem = _libraries.CUDA_PROBLEM if has_unusable_gpu else None
    return Report(tuple(entries), cuda_problem=cuda_problem, notes=tuple(notes))


def unpatch(model: Any) -> Report:
    """Undoes `patch`, in place, and reports what was restored."""
    entries = [
        Entry(part.path, undone.what)
        for part in find_parts("unpatch", model)
        for undone in swap.undo(part.value)
    ]
    return Report(tuple(entries), verb="restored")
