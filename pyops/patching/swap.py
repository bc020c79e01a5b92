"""The one mechanism behind every swap: giving a module a subclass of its own class.

Unlike a bound method stored on the instance, a class survives `copy.deepcopy` and DataParallel's
replication, and the module keeps its parameters, hooks and attributes.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import nn

from pyops.patching.rebind import is_stock


@dataclass(frozen=True, eq=False)
class Swap:
    """A replacement for one method of one library class."""

    #: "<adapter>:<name>". Pickled models store it, so it must never change.
    key: str
    what: str
    target: type
    method: str
    replacement: Callable[..., Any]
    #: From (model, module), whether the replacement has anything to do.
    is_used: Callable[[nn.Module, Any], bool] = lambda model, module: True
    #: From (model, module, patch's options), what the replacement finds in `self._pyops`.
    settings: Callable[[nn.Module, Any, Mapping[str, Any]], dict[str, Any]] = lambda *_: {}
    #: A reason of this swap's own to leave a module alone.
    obstacle: Callable[[Any], str | None] = lambda module: None


def _stock_and_swaps(module: nn.Module) -> tuple[type, tuple[Swap, ...]]:
    swaps = vars(type(module)).get("_pyops_swaps", ())
    return (type(module).__bases__[0] if swaps else type(module)), swaps


@functools.cache
def _patched_class(stock: type, swaps: tuple[Swap, ...]) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return restore, (stock, [swap.key for swap in swaps]), self.__getstate__()

    members = {swap.method: swap.replacement for swap in swaps}
    return type(
        stock.__name__, (stock,), {**members, "_pyops_swaps": swaps, "__reduce_ex__": reduce}
    )


def restore(stock: type, keys: list[str]) -> nn.Module:
    """Makes the blank module that unpickling fills. Pickles store this name and signature."""
    swaps = []
    for key in keys:
        adapter = import_module(f"{__package__}.{key.partition(':')[0]}")
        swaps.append({swap.key: swap for swap in adapter.SWAPS}[key])
    return object.__new__(_patched_class(stock, tuple(swaps)))


def apply(module: nn.Module, swap: Swap, settings: dict[str, Any]) -> str | None:
    """Swaps the method in, or returns the reason not to."""
    stock, swaps = _stock_and_swaps(module)
    if swap.method in vars(module):
        return f"this instance has a {swap.method} of its own"
    if getattr(stock, swap.method) is not getattr(swap.target, swap.method):
        return f"{stock.__module__}.{stock.__name__} overrides {swap.method}"
    if not is_stock(getattr(stock, swap.method), swap.key.partition(":")[0]):
        return f"the program has replaced {swap.target.__name__}.{swap.method}"
    if reason := swap.obstacle(module):
        return reason
    module.__class__ = _patched_class(stock, (*swaps, swap))
    vars(module)["_pyops"] = {**vars(module).get("_pyops", {}), **settings}
    return None


def undo(module: nn.Module) -> tuple[Swap, ...]:
    """Restores the module's class, and returns the swaps that it had."""
    stock, swaps = _stock_and_swaps(module)
    if swaps:
        module.__class__ = stock
        del module._pyops
    return swaps
