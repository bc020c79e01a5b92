"""The methods of a patched class, which choose on every call between the swap and the library."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyops.ops import _onnx
from pyops.patching.checks import Binding, methods_relied_on
from pyops.patching.declaration import Function, Swap
from pyops.patching.inputs import kernels_take
from pyops.patching.rebind import rebind, with_its_own_code


class Checked(NamedTuple):
    swap: Swap
    #: None if a pickle holds the swap, and this program cannot run it.
    bindings: tuple[Binding, ...] | None


def or_stock(ours: Function, theirs: Function) -> Function:
    """A function that runs `ours` where it can, and otherwise `theirs`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs) if kernels_take(args, kwargs) else NotImplemented
        return theirs(*args, **kwargs) if result is NotImplemented else result

    return with_its_own_code(call, getattr(theirs, "__name__", "call"))


def _replacement(stock: Function, swaps: Sequence[Swap]) -> Function:
    run, needs_kernels = swaps[0].run, swaps[0].needs_kernels
    method = stock
    if replaces := {path: ours for swap in swaps for path, ours in swap.replaces.items()}:
        method = rebind(stock, replaces, or_stock) if needs_kernels else rebind(stock, replaces)
    if run is None:
        return method

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if needs_kernels and not kernels_take(args, kwargs):
            return NotImplemented
        return run(method, self, *args, **kwargs)

    return with_its_own_code(call, stock.__name__)


def patched_method(patched: type, stock: type, checked: Sequence[Checked]) -> Function:
    """The method of class `patched` that carries out some swaps of one method of `stock`."""
    swaps = [swap for swap, _ in checked]
    name, obstacle, convert = swaps[0].method, swaps[0].obstacle, swaps[0].convert
    can_run = all(bindings is not None for _, bindings in checked)
    replacement = _replacement(getattr(stock, name), swaps) if can_run else None
    watched = tuple(tuple(binding) for _, bindings in checked for binding in bindings or ())
    own_methods = tuple(method for swap in swaps for method in methods_relied_on(swap))

    def still_holds(self: Any) -> bool:
        for owner, attribute, value in watched:
            if getattr(owner, attribute, None) != value:
                return False
        return not any(method in vars(self) for method in own_methods) and not obstacle(self)

    @functools.wraps(getattr(stock, name))  # Transformers' Trainer reads the signature.
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may have kept this method from before `unpatch`.
        if not issubclass(type(self), patched):
            return getattr(stock, name)(self, *args, **kwargs)
        if _onnx.is_exporting():
            if option := self._pyops.get("changes_outputs"):
                raise RuntimeError(
                    f"A model patched with {option} has no ONNX form. Patch it without"
                )
        elif replacement is not None and still_holds(self):
            result = replacement(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        result = getattr(stock, name)(self, *args, **kwargs)
        return result if convert is None else convert(self, result)

    return with_its_own_code(method, name)
