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
    """Makes one model use pyops' ops, in place.

    The model keeps its `state_dict` keys and, by default, its outputs. It can still be pickled and
    copied. Other models and the libraries themselves are left as they are. Patching again replaces
    the options.

    If pyops has no CUDA kernels that can run, the model uses its library's own ops on a GPU.

    Args:
        model: A module or an image processor, or something that holds them, such as a list, a
            pipeline or a trainer.
        masks: What torchvision's Mask R-CNN returns as masks. `"float"` is the stock probabilities.
            `"bool"` is `masks > 0.5`, computed without the full-size floats. `"rle"` is a list of
            those masks' COCO RLE, computed without any full-size mask.
        logits: What torchvision's segmenters return. `"full"` is the stock logits. `"low_res"`
            leaves out the final resize in training mode, for [`pyops.upsample_cross_entropy`][].
            `"low_res_always"` leaves it out in eval mode too, for [`pyops.metrics.MeanIoU`][] and
            [`pyops.upsample_argmax`][].

    Returns:
        A report to print. It says what was swapped, and what was not and why.

    Raises:
        TypeError: If `model` is not a module or an image processor, and holds none.
        ValueError: If `masks` or `logits` has another value than these.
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
    """Undoes [`pyops.patch`][], in place.

    Args:
        model: Anything that `patch` takes. Parts that are not patched stay as they are.

    Returns:
        A report of what was restored.

    Raises:
        TypeError: If `model` is not a module or an image processor, and holds none.
    """
    entries = [
        Entry(part.path, undone.what)
        for part in find_parts("unpatch", model)
        for undone in swap.undo(part.value)
    ]
    return Report(tuple(entries), verb="restored")
