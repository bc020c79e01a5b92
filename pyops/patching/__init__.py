"""Swapping pyops' ops into one model instance, and back."""

from importlib import import_module
from typing import Any, Literal, get_args

import torch
from torch import nn

from pyops import _libraries
from pyops.patching import swap
from pyops.patching.report import Entry, Report

__all__ = ["Entry", "Report", "patch", "unpatch"]

Masks = Literal["float", "bool", "rle"]
Logits = Literal["full", "low_res", "low_res_always"]

# Each has an adapter of its name in this package, which is imported once a model is found to hold
# one of that library's classes.
_LIBRARIES = ("torchvision", "transformers", "detectron2")


def _libraries_of(part: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(part).__mro__}


def _parts(function: str, model: Any) -> list[tuple[str, Any]]:
    if isinstance(model, nn.Module):
        return [(path or "(model)", module) for path, module in model.named_modules()]
    if "transformers" in _libraries_of(model):
        # A processor that also prepares prompts or text holds an image processor, and calls it.
        inner = getattr(model, "image_processor", None)
        return [("(processor)", model), *([] if inner is None else [("image_processor", inner)])]
    raise TypeError(
        f"{function}: model must be a torch.nn.Module or a transformers image processor, "
        f"got {type(model).__name__}"
    )


def patch(model: Any, *, masks: Masks = "float", logits: Logits = "full") -> Report:
    """Makes `model` use pyops' ops, in place. Other models and the libraries are left as they are.

    The model keeps its `state_dict` keys and by default its outputs, and can still be pickled and
    copied. Patching again replaces the options. Where pyops has no CUDA kernels that can run, the
    model uses its library's own ops whenever it is on a GPU.

    Args:
        model: a module, one of transformers' image processors, or a processor that holds one.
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
    parts = _parts("patch", model)
    unpatch(model)

    entries = []
    for path, part in parts:
        place = swap.Place(part, model, {"masks": masks, "logits": logits})
        for library in sorted(_libraries_of(part).intersection(_LIBRARIES)):
            for candidate in import_module(f"{__name__}.{library}").SWAPS:
                if candidate.owner(type(part)) and candidate.is_used(place):
                    entries.append(Entry(path, candidate.what, swap.apply(candidate, place)))
    # Unlike `is_available`, counting leaves CUDA usable in a later fork.
    has_unusable_gpu = _libraries.CUDA_PROBLEM is not None and torch.cuda.device_count() > 0
    return Report(
        tuple(entries), cuda_problem=_libraries.CUDA_PROBLEM if has_unusable_gpu else None
    )


def unpatch(model: Any) -> Report:
    """Undoes `patch`, in place, and reports what was restored."""
    entries = [
        Entry(path, undone.what)
        for path, part in _parts("unpatch", model)
        for undone in swap.undo(part)
    ]
    return Report(tuple(entries), verb="restored")
