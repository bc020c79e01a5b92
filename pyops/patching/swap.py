"""The one mechanism behind every swap: giving an object a subclass of its own class.

Unlike a bound method stored on the instance, a class survives `copy.deepcopy` and DataParallel's
replication, and a module keeps its parameters, hooks and attributes.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from pyops import _libraries
from pyops.ops import _onnx
from pyops.patching.rebind import is_stock

Method = Callable[..., Any]


@dataclass(frozen=True)
class Place:
    """An object that a swap applies to."""

    part: Any
    #: What `patch` was called on, and with.
    model: Any
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Swap:
    """A replacement for one method of one library class."""

    #: "<adapter>:<name>". Pickled models store it, so it must never change.
    key: str
    what: str
    #: The class and its method by their full name, so that neither has to be imported.
    target: str
    #: From the library's method, the one to use. Swaps of one method share this.
    replace: Callable[[Method], Method]
    is_used: Callable[[Place], bool] = lambda place: True
    #: What the replacement finds in `self._pyops`.
    settings: Callable[[Place], dict[str, Any]] = lambda place: {}
    #: A reason of this swap's own to leave an object alone.
    obstacle: Callable[[Place], str | None] = lambda place: None
    #: From the library's method, the one to use on a GPU where pyops has no kernels.
    without_kernels: Callable[[Method], Method] = lambda stock: stock

    @property
    def method(self) -> str:
        return self.target.rpartition(".")[2]

    def owner(self, kind: type) -> type | None:
        """The library's class, if `kind` is that or inherits from it."""
        names = {f"{base.__module__}.{base.__name__}.{self.method}": base for base in kind.__mro__}
        return names.get(self.target)


def _stock_and_swaps(part: Any) -> tuple[type, tuple[Swap, ...]]:
    swaps = vars(type(part)).get("_pyops_swaps", ())
    return (type(part).__bases__[0] if swaps else type(part)), swaps


def _holds_cuda(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cuda
    if isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(_holds_cuda(item) for item in value)


def _lacks_kernels(part: Any, arguments: Any) -> bool:
    """Asked on every call, because a model can move to a GPU after it has been patched."""
    if _libraries.CUDA_PROBLEM is None:
        return False
    # Detectron2's models take their images on the CPU, and move them to their weights.
    weight = next(part.parameters(), None) if isinstance(part, nn.Module) else None
    return _holds_cuda([weight, arguments])


def _method(swap: Swap, stock: Method) -> Method:
    replacement, fallback = swap.replace(stock), swap.without_kernels(stock)

    @functools.wraps(stock)  # Transformers' Trainer reads the signature.
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _onnx.is_exporting():
            chosen = fallback if _lacks_kernels(self, (args, kwargs)) else replacement
            return chosen(self, *args, **kwargs)
        if option := getattr(self, "_pyops", {}).get("changes_outputs"):
            raise RuntimeError(f"A model patched with {option} has no ONNX form. Patch it without")
        return stock(self, *args, **kwargs)

    # torch.compile keeps its work by code object, and would recompile a shared one for each swap.
    method.__code__ = method.__code__.replace(co_name=swap.method)  # type: ignore[attr-defined]
    return method


@functools.cache
def _patched_class(stock: type, swaps: tuple[Swap, ...]) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return restore, (stock, [swap.key for swap in swaps]), self.__getstate__()

    members = {swap.method: _method(swap, getattr(stock, swap.method)) for swap in swaps}
    # Transformers finds a class's source and settings by these names.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(
        stock.__name__,
        (stock,),
        {**members, **names, "_pyops_swaps": swaps, "__reduce_ex__": reduce},
    )


def restore(stock: type, keys: list[str]) -> Any:
    """Makes the blank object that unpickling fills. Pickles store this name and signature."""
    swaps = []
    for key in keys:
        adapter = import_module(f"{__package__}.{key.partition(':')[0]}")
        swaps.append({swap.key: swap for swap in adapter.SWAPS}[key])
    return object.__new__(_patched_class(stock, tuple(swaps)))


def apply(swap: Swap, place: Place) -> str | None:
    """Swaps the method in, or returns the reason not to."""
    part = place.part
    stock, swaps = _stock_and_swaps(part)
    method = getattr(stock, swap.method)
    if swap.method in vars(part):
        return f"this instance has a {swap.method} of its own"
    if method is not getattr(swap.owner(stock), swap.method):
        return f"{stock.__module__}.{stock.__name__} overrides {swap.method}"
    if not is_stock(method, swap.target.partition(".")[0]):
        return f"the program has replaced {swap.target}"
    if reason := swap.obstacle(place):
        return reason
    part.__class__ = _patched_class(stock, (*swaps, swap))
    if settings := swap.settings(place):  # Never empty: a processor saves its attributes.
        vars(part)["_pyops"] = {**vars(part).get("_pyops", {}), **settings}
    return None


def undo(part: Any) -> tuple[Swap, ...]:
    """Restores the object's class, and returns the swaps that it had."""
    stock, swaps = _stock_and_swaps(part)
    if swaps:
        part.__class__ = stock
        vars(part).pop("_pyops", None)
    return swaps
