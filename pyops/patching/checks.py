"""Holding a library, as this program has it, to what a swap declares."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from pyops.patching.declaration import Function, Replacements, Swap, full_name
from pyops.patching.libraries import LIBRARIES, library_of, release
from pyops.patching.rebind import can_rebind


class LeftAlone(Exception):
    """Its message is the reason that the report gives."""


class _Unrecognised(Exception):
    """The library's code is not what the swap was written for."""


class Binding(NamedTuple):
    """A name that a swap relies on, with the value that the library gave it."""

    owner: Any
    name: str
    value: Any


def is_stock(value: Any, name: str) -> bool:
    """Whether torch or a known library defined `value` by that name, and nobody has wrapped it."""
    if getattr(value, "__name__", None) != name:
        return False
    # A wrapper copies `__module__` from what it wraps, but not its globals.
    if inspect.isfunction(value):
        module = value.__globals__.get("__name__")
    else:
        module = getattr(value, "__module__", None)
    if library_of(module or "") not in {"torch", "contextlib", *LIBRARIES}:
        return False
    return not hasattr(value, "__wrapped__") or is_stock(value.__wrapped__, name)


def names_read(function: Function) -> set[str]:
    """The globals and attributes that the function's own code names, beneath any decorators."""

    def names(code: CodeType) -> set[str]:
        inner = [names(value) for value in code.co_consts if isinstance(value, CodeType)]
        return set(code.co_names).union(*inner)

    function = inspect.unwrap(function)
    return names(function.__code__) if inspect.isfunction(function) else set()


def _stock_binding(owner: Any, name: str) -> Binding:
    label = f"{full_name(owner) if isinstance(owner, type) else owner.__name__}.{name}"
    if not hasattr(owner, name):
        raise _Unrecognised(f"it has no {label}")
    value = getattr(owner, name)
    if not is_stock(getattr(value, "__func__", value), name):
        raise LeftAlone(f"the program has replaced {label}")
    return Binding(owner, name, value)


def _called_name(caller: Function, path: str) -> list[Binding]:
    """Each step of a dotted name that `caller` reads from its module."""
    *steps, last = path.split(".")
    if not names_read(caller).issuperset([*steps, last]):
        raise _Unrecognised(f"{caller.__qualname__} does not call {path}")
    owner: Any = sys.modules[inspect.unwrap(caller).__globals__["__name__"]]
    bindings = []
    for step in steps:
        value = getattr(owner, step, None)
        if value is None:
            raise _Unrecognised(f"it has no {owner.__name__}.{step}")
        if not (inspect.ismodule(value) or is_stock(value, step)):
            raise LeftAlone(f"the program has replaced {owner.__name__}.{step}")
        bindings.append(Binding(owner, step, value))
        owner = value
    return [*bindings, _stock_binding(owner, last)]


def _check_parameters(ours: list[inspect.Parameter], theirs: Function) -> None:
    """Ours must be the library's in name, order and default, unless `*args` takes the rest."""
    if inspect.isbuiltin(theirs):
        return
    stock = list(inspect.signature(theirs).parameters.values())
    named = [own for own in ours if own.kind is own.POSITIONAL_OR_KEYWORD]
    takes_more = any(own.kind is own.VAR_POSITIONAL for own in ours)
    has_count = len(stock) >= len(named) if takes_more else len(stock) == len(named)
    if not has_count or any(
        own.name != other.name or own.default not in (own.empty, other.default)
        for own, other in zip(named, stock, strict=False)
    ):
        raise _Unrecognised(f"{theirs.__qualname__} has other parameters")


def _parameters(function: Function) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _replaced(caller: Function, replacements: Replacements) -> Iterator[Binding]:
    if replacements and not can_rebind(caller):
        raise _Unrecognised(f"{caller.__qualname__} is wrapped in a new way")
    for path, ours in replacements.items():
        bindings = _called_name(caller, path)
        yield from bindings
        if isinstance(ours, Mapping):
            yield from _replaced(bindings[-1].value, ours)
        else:
            _check_parameters(_parameters(ours), bindings[-1].value)


def _method(kind: type, owner: type, name: str) -> Binding:
    """The method of `owner`, which `kind` must have inherited as it is."""
    binding = _stock_binding(owner, name)
    if inspect.getattr_static(kind, name) is not inspect.getattr_static(owner, name):
        raise LeftAlone(f"{full_name(kind)} overrides {name}")
    return binding._replace(owner=kind, value=getattr(kind, name))


def _bypassed(kind: type, owner: type, method: Function, path: str) -> list[Binding]:
    holder, _, name = path.rpartition(".")
    if holder == "self":
        return [_method(kind, owner, name)]
    if library_of(path) not in {"torch", *LIBRARIES}:
        return _called_name(method, path)
    try:
        return [_stock_binding(pkgutil.resolve_name(holder), name)]
    except (ImportError, AttributeError):
        raise _Unrecognised(f"it has no {holder}") from None


def check(swap: Swap, kind: type) -> tuple[Binding, ...]:
    """The names that `swap` relies on in objects of class `kind`. It raises `LeftAlone`."""
    owner = next(base for base in kind.__mro__ if full_name(base) == swap.owner_name)
    try:
        target = _method(kind, owner, swap.method)
        if not inspect.isfunction(inspect.getattr_static(kind, swap.method)):
            raise _Unrecognised(f"{swap.target} is not a plain method")
        if swap.run:
            _check_parameters(_parameters(swap.run)[1:], target.value)
        bindings = [target, *_replaced(target.value, swap.replaces)]
        for path in swap.bypasses:
            bindings += _bypassed(kind, owner, target.value, path)
    except _Unrecognised as difference:
        library = release(library_of(swap.target))
        raise LeftAlone(f"pyops does not recognise {library}: {difference}") from None
    return tuple(bindings)


def methods_relied_on(swap: Swap) -> list[str]:
    """The bypassed methods of the object itself, which an attribute of the instance would hide."""
    return [path.removeprefix("self.") for path in swap.bypasses if path.startswith("self.")]
