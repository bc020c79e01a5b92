"""Running a library's own function round our ops, with its module untouched."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pyops.patching.declaration import Function, Replacements


class Overlay:
    """Stands for a module, class or object, with some attributes of its own."""

    def __init__(self, beneath: Any, /, **attributes: Any) -> None:
        self._beneath = beneath
        for name, value in attributes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._beneath, name)


def with_its_own_code(function: Any, name: str) -> Function:
    """torch.compile keeps only a few graphs for a code object, so closures must not share one."""
    function.__code__ = function.__code__.replace(co_name=name)
    return function


def _copy(function: Any, scope: dict[str, Any], closure: Any) -> Function:
    code = function.__code__.replace()
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds(cell: types.CellType, function: Function) -> bool:
    try:
        return cell.cell_contents is function
    except ValueError:  # The variable was never assigned.
        return False


def can_rebind(function: Any) -> bool:
    """Whether it is a Python function, and each of its decorators a closure over the next."""
    if not inspect.isfunction(function):
        return False
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return True
    return any(_holds(cell, inner) for cell in function.__closure__ or ()) and can_rebind(inner)


def _stand_in(
    theirs: Any, name: str, replacements: Replacements, adapt: Callable[..., Function]
) -> Any:
    """What the copy sees as `name`, which is `theirs` in the library."""
    if name in replacements:
        ours = replacements[name]
        return rebind(theirs, ours, adapt) if isinstance(ours, Mapping) else adapt(ours, theirs)
    inner = {
        path.removeprefix(f"{name}."): ours
        for path, ours in replacements.items()
        if path.startswith(f"{name}.")
    }
    attributes = {
        step: _stand_in(getattr(theirs, step), step, inner, adapt) for step in _first_steps(inner)
    }
    return Overlay(theirs, **attributes)


def _first_steps(replacements: Replacements) -> set[str]:
    return {path.partition(".")[0] for path in replacements}


def rebind(
    function: Any,
    replacements: Replacements,
    adapt: Callable[[Function, Function], Function] = lambda ours, theirs: ours,
) -> Function:
    """A copy of `function` that calls `adapt(ours, theirs)` in place of some functions.

    Users change a library's losses by assigning to its module, so the copy follows the module's
    other globals on every call. Its decorators are copied with it.
    """
    if inner := getattr(function, "__wrapped__", None):
        rebound = types.CellType(rebind(inner, replacements, adapt))
        closure = tuple(rebound if _holds(cell, inner) else cell for cell in function.__closure__)
        return _copy(function, function.__globals__, closure)

    live, scope = function.__globals__, dict[str, Any]()
    ours = {
        name: _stand_in(live[name], name, replacements, adapt)
        for name in _first_steps(replacements)
    }

    @torch.compiler.assume_constant_result  # Run while tracing, and not traced.
    def follow_module() -> None:
        current = live | ours
        del current["__name__"]  # Or torch.compile would look the globals up in the real module.
        scope.update(current)

    follow_module()
    copy = _copy(function, scope, function.__closure__)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        follow_module()
        return copy(*args, **kwargs)

    return with_its_own_code(call, function.__name__)
