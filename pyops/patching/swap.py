"""The one mechanism behind every swap: giving an object a subclass of its own class.

Unlike a bound method stored on the instance, a class survives `copy.deepcopy` and DataParallel's
replication, and a module keeps its parameters, hooks and attributes.
"""

import copy
import functools
import inspect
from collections.abc import Sequence
from types import MethodType
from typing import Any

from pyops.patching.checks import LeftAlone, check, methods_relied_on
from pyops.patching.declaration import Place, Swap
from pyops.patching.libraries import swaps_for
from pyops.patching.methods import Checked, patched_method

#: The options of `patch`, with the values at which a model's outputs keep their form.
DEFAULTS = {"masks": "float", "logits": "full"}

Settings = tuple[tuple[str, Any], ...]


def _copying_members(stock: type, swaps: Sequence[Swap], settings: Settings) -> dict[str, Any]:
    """Pickle finds a class by its name, and would find the stock one."""
    keys = [swap.key for swap in swaps if swap.is_pickled]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        if keys:
            return restore, (stock, keys, settings), self.__getstate__()
        return object.__new__, (stock,), self.__getstate__()

    def filled(twin: Any, state: Any) -> Any:
        getattr(twin, "__setstate__", vars(twin).update)(state or {})
        return twin

    def shallow_copy(self: Any) -> Any:
        return filled(object.__new__(type(self)), self.__getstate__())

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        return filled(twin, copy.deepcopy(self.__getstate__(), memo))

    copiers = {"__copy__": shallow_copy, "__deepcopy__": deep_copy}
    missing = {name: copier for name, copier in copiers.items() if not hasattr(stock, name)}
    return {"__reduce_ex__": reduce, **missing}


@functools.cache
def _patched_class(stock: Any, checked: tuple[Checked, ...], settings: Settings) -> type:
    swaps = tuple(swap for swap, _ in checked)

    @functools.wraps(stock.__init__)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is patched:  # `type(part)(...)` makes a new object, which nobody has patched.
            self.__class__ = stock
        stock.__init__(self, *args, **kwargs)

    members = {
        # Transformers finds a class's source and settings by these names.
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__init__": initialise,
        "_pyops": dict(settings),
        "_pyops_swaps": swaps,
        **_copying_members(stock, swaps, settings),
    }
    patched = type(stock.__name__, (stock,), members)
    for name in {swap.method for swap in swaps if hasattr(stock, swap.method)}:
        sharing = [own for own in checked if own.swap.method == name]
        setattr(patched, name, patched_method(patched, stock, sharing))
    return patched


def restore(stock: type, keys: list[str], settings: Settings = ()) -> Any:
    """Makes the blank object that unpickling fills. Pickles store this name and signature.

    Those that give no settings have them in the object's own `_pyops`.
    """
    checked = []
    for swap in swaps_for(stock):
        if swap.key in keys:
            try:
                checked.append(Checked(swap, check(swap, stock)))
            except LeftAlone:
                checked.append(Checked(swap, None))
    return object.__new__(_patched_class(stock, tuple(checked), settings) if checked else stock)


def _is_own_method(part: Any, value: Any) -> bool:
    """Whether `value` is one of the object's methods, just as its class would give it."""
    if not inspect.ismethod(value) or value.__self__ is not part:
        return False
    return value.__func__ is getattr(type(part), getattr(value, "__name__", ""), None)


def _change_class(part: Any, kind: type) -> None:
    """Methods that a hook has stored on the object follow it to the new class."""
    stored = {key: value for key, value in vars(part).items() if _is_own_method(part, value)}
    part.__class__ = kind
    for key, method in stored.items():
        vars(part)[key] = MethodType(getattr(kind, method.__name__), part)


def _is_hidden(part: Any, name: str) -> bool:
    """Whether an attribute of the instance is called in place of its class's method."""
    if name not in vars(part):
        return False
    # Accelerate's hooks replace `forward`, and call the one that they found by this name.
    is_hooked = name == "forward" and "_hf_hook" in vars(part)
    return not _is_own_method(part, vars(part).get("_old_forward" if is_hooked else name))


def _accept(swap: Swap, place: Place) -> Checked:
    for name in swap.method, *methods_relied_on(swap):
        if _is_hidden(place.part, name):
            raise LeftAlone(f"this instance has a {name} of its own")
    bindings = check(swap, type(place.part))
    if reason := swap.obstacle(place.part) or swap.skip(place):
        raise LeftAlone(reason)
    return Checked(swap, bindings)


def _settings(swap: Swap, place: Place) -> dict[str, Any]:
    settings = swap.settings(place)
    if swap.option:
        value = settings[swap.option] = place.options[swap.option]
        if value != DEFAULTS[swap.option]:
            settings["changes_outputs"] = f"{swap.option}={value!r}"
    return settings


def apply(swaps: Sequence[Swap], place: Place) -> list[str | None]:
    """Makes the swaps in an object that has none. For each, returns the reason if it could not."""
    checked, settings, reasons = [], {}, list[str | None]()
    for swap in swaps:
        try:
            checked.append(_accept(swap, place))
        except LeftAlone as reason:
            reasons.append(str(reason))
        else:
            reasons.append(None)
            settings.update(_settings(swap, place))
    if checked:
        stock: Any = type(place.part)
        _change_class(place.part, _patched_class(stock, tuple(checked), tuple(settings.items())))
    return reasons


def _without_swaps(kind: type) -> type:
    if "_pyops_swaps" in vars(kind):
        return kind.__bases__[0]
    if not hasattr(kind, "_pyops_swaps"):
        return kind
    # A wrapper such as `fully_shard` has since made a subclass of its own, which must stay.
    bases = tuple(_without_swaps(base) for base in kind.__bases__)
    return type(kind.__name__, bases, dict(vars(kind)))


def undo(part: Any) -> tuple[Swap, ...]:
    """Restores the object's class, and returns the swaps that it had."""
    swaps = getattr(type(part), "_pyops_swaps", ())
    if swaps:
        _change_class(part, _without_swaps(type(part)))
        vars(part).pop("_pyops", None)
    return swaps
