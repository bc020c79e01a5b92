"""Finding the modules and processors in whatever `patch` is given."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from pyops.patching.libraries import libraries_of

# Where trainers keep their model, if it is not among their plain attributes.
_MODEL_PROPERTIES = "lightning_module", "model"
# The objects that are no modules, and yet run a model's steps, are known by their class's name.
_RUNNERS = "Processor", "FeatureExtractor", "Pipeline", "Predictor", "Validator"


class Part(NamedTuple):
    path: str
    value: Any
    holders: tuple[Any, ...]


@functools.lru_cache  # A holder's lists can be as long as a dataset.
def _is_runner_class(kind: type) -> bool:
    if issubclass(kind, nn.Module) or not libraries_of(kind):
        return False
    return any(word in base.__name__ for base in kind.__mro__ for word in _RUNNERS)


def _is_runner(value: Any) -> bool:
    kind: Any = type(value)
    return _is_runner_class(kind)


def _is_part(value: Any) -> bool:
    return isinstance(value, nn.Module) or _is_runner(value)


def _search(
    attributes: dict[str, Any], is_wanted: Callable[[Any], bool]
) -> Iterator[tuple[str, Any]]:
    """The wanted values among `attributes` and in their lists, tuples and dicts, with paths."""
    seen = set[int]()

    def search(prefix: str, container: Any) -> Iterator[tuple[str, Any]]:
        seen.add(id(container))
        # A subclass's own `items` might load what it lists.
        entries = dict.items(container) if isinstance(container, dict) else enumerate(container)
        for key, value in entries:
            if is_wanted(value):
                yield f"{prefix}{key}", value
            elif isinstance(value, list | tuple | dict) and id(value) not in seen:
                yield from search(f"{prefix}{key}.", value)

    return search("", attributes)


def _held(holder: Any) -> list[tuple[Any, Any]]:
    """By name, what `holder` has that may be swapped or may hold more."""
    attributes = dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, nn.Module):
        # A module that it has not registered is not part of it, but a parent or a teacher.
        return [*holder.named_children(), *_search(attributes, _is_runner)]
    # Each entry of a list or dict is searched as if it had been given alone.
    if isinstance(holder, Mapping):
        return list(holder.items())
    if isinstance(holder, list | tuple):
        return list(enumerate(holder))
    for name in _MODEL_PROPERTIES:
        attributes.setdefault(name, getattr(holder, name, None))
    return list(_search(attributes, _is_part))


def _walk(part: Part, seen: set[int]) -> Iterator[Part]:
    if id(part.value) in seen:
        return
    seen.add(id(part.value))
    yield part
    for name, value in _held(part.value):
        path = f"{part.path}.{name}" if part.holders else str(name)
        yield from _walk(Part(path, value, (*part.holders, part.value)), seen)


def _label(model: Any) -> str:
    """What the report calls the argument itself."""
    words = [] if isinstance(model, nn.Module) else _RUNNERS
    return next((f"({word.lower()})" for word in words if word in type(model).__name__), "(model)")


def find_parts(function: str, model: Any) -> list[Part]:
    """`model` and all that it holds, each once, a holder before its parts."""
    parts = list(_walk(Part(_label(model), model, ()), set()))
    if not any(_is_part(part.value) for part in parts):
        raise TypeError(
            f"{function}: model must be a torch.nn.Module or an image processor, or hold one as a "
            f"pipeline or trainer does, got {type(model).__name__}"
        )
    return parts
