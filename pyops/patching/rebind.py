"""Running a library's own function, of any version, round our ops, with its module untouched."""

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch


def is_stock(function: Any, library: str) -> bool:
    """Whether `library` or torch defined `function`, and no user has replaced or wrapped it."""
    owner = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if owner == "torch" and hasattr(function, "__wrapped__"):  # One of torch's decorators.
        return is_stock(function.__wrapped__, library)
    return owner in (library, "torch")


class _Shadow:
    """Stands for a module or class, with some attributes of its own."""


def rebind(function: Any, replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function` that sees other functions in place of some that it calls.

    Each key names a global, or an attribute of one, such as "F.interpolate". Users change a
    library's losses by assigning to its module, so the copy follows the module's globals on every
    call, and a name that a user has taken over stays theirs.
    """
    live = function.__globals__
    library = live["__name__"].partition(".")[0]
    scope: dict[str, Any] = {}
    shadows = {name.partition(".")[0]: _Shadow() for name in replacements if "." in name}
    copy = types.FunctionType(
        function.__code__.replace(),
        scope,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__

    @torch.compiler.assume_constant_result  # Run while tracing, and not traced.
    def follow_module() -> None:
        current = dict(live)
        del current["__name__"]  # Or torch.compile would look the globals up in the real module.
        spaces = {owner: dict(vars(live[owner])) for owner in shadows} | {"": current}
        for path, ours in replacements.items():
            owner, _, name = path.rpartition(".")
            theirs = getattr(live[owner], name, None) if owner else live.get(name)
            if is_stock(theirs, library):
                spaces[owner][name] = ours
        for owner, shadow in shadows.items():
            vars(shadow).update(spaces[owner])
        scope.update(current | shadows)

    def call(*args: Any, **kwargs: Any) -> Any:
        follow_module()
        return copy(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # torch.compile keeps its work by code object.
    follow_module()
    return call
