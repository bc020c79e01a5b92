"""Running a library's own function, of any version, round our ops, with its module untouched."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch


def is_stock(function: Any, library: str) -> bool:
    """Whether `library` defined `function`, and no user has replaced or wrapped it."""
    owner = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if owner == "torch" and hasattr(function, "__wrapped__"):  # One of torch's decorators.
        return is_stock(function.__wrapped__, library)
    return owner == library


def rebind(function: Any, **replacements: Any) -> Callable[..., Any]:
    """A copy of `function` that sees `replacements` in place of the globals so named.

    Users change a library's losses by assigning to its module, so the copy follows the module's
    globals on every call, and a name that a user has taken over stays theirs.
    """
    live = function.__globals__
    library = live["__name__"].partition(".")[0]
    scope: dict[str, Any] = {}
    copy = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__

    @torch.compiler.assume_constant_result  # Run while tracing, and not traced.
    def follow_module() -> None:
        ours = {
            name: new for name, new in replacements.items() if is_stock(live.get(name), library)
        }
        current = live | ours
        del current["__name__"]  # Or torch.compile would look the globals up in the real module.
        scope.update(current)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        follow_module()
        return copy(*args, **kwargs)

    follow_module()
    return call
