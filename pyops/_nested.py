"""Walking the lists, tuples and dicts that hold a function's arguments or results."""

from collections.abc import Callable, Mapping
from typing import Any


def leaves(value: Any) -> list[Any]:
    """All that `value` holds at any depth, in order. Anything else is its own one leaf."""
    if isinstance(value, Mapping):
        return leaves(list(value.values()))
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def map_leaves(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of `value` with `function` applied to each leaf of type `kind`."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_leaves(kind, function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(kind, function, item) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    return value
