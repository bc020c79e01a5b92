"""Swapping pyops' ops into one model instance, and back."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Literal

from torch import nn

from pyops.patching import swap
from pyops.patching.report import Entry, Report

__all__ = ["Entry", "Report", "patch", "unpatch"]

# Each has an adapter of its name in this package. A model can only hold a library's modules if the
# library is imported already, so no adapter is imported before that.
_LIBRARIES = ("torchvision",)


def _modules(function: str, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")
    return model.named_modules()


def patch(model: nn.Module, *, masks: Literal["float", "bool"] = "float") -> Report:
    """Makes `model` use pyops' ops, in place. Other models and the libraries are left as they are.

    The model keeps its `state_dict` keys and its outputs, and can still be pickled and copied.
    Patching again replaces the options.

    Args:
        masks: "bool" makes a Mask R-CNN return `masks > 0.5` without ever holding the floats.

    Returns:
        A printable report of what was swapped, and of what was not and why.
    """
    if masks not in ("float", "bool"):
        raise ValueError(f"patch: masks must be 'float' or 'bool', got {masks!r}")
    modules = list(_modules("patch", model))
    options = {"masks": masks}
    adapters = [import_module(f"{__name__}.{name}") for name in _LIBRARIES if name in sys.modules]
    unpatch(model)

    entries = []
    for path, module in modules:
        for adapter in adapters:
            for candidate in adapter.SWAPS:
                if isinstance(module, candidate.target) and candidate.is_used(model, module):
                    obstacle = swap.apply(
                        module, candidate, candidate.settings(model, module, options)
                    )
                    entries.append(Entry(path or "(model)", candidate.what, obstacle))
    return Report(tuple(entries))


def unpatch(model: nn.Module) -> Report:
    """Undoes `patch`, in place, and reports what was restored."""
    entries = [
        Entry(path or "(model)", undone.what)
        for path, module in _modules("unpatch", model)
        for undone in swap.undo(module)
    ]
    return Report(tuple(entries), verb="restored")
