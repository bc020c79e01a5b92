"""How a swap is declared. `checks` holds a library to that, and `swap` carries it out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Function = Callable[..., Any]
#: By a name as the library's code spells it, such as "F.interpolate": what is called in its place,
#: or what is replaced inside the function of that name.
Replacements = Mapping[str, "Function | Replacements"]


@dataclass(frozen=True)
class Place:
    """An object that a swap applies to."""

    part: Any
    #: The objects through which `patch` came to it, outermost first.
    holders: tuple[Any, ...]
    #: What `patch` was called with.
    options: Mapping[str, Any]

    def holder(self, kind: type) -> Any:
        """The nearest holder of that type, or None."""
        return next((found for found in reversed(self.holders) if isinstance(found, kind)), None)


@dataclass(frozen=True)
class Swap:
    """A change to one method of one library class.

    A replacement has the parameters of what it replaces. If it returns `NotImplemented`, the
    library's own function runs on the same arguments. So it does, unasked, for tensors that no
    kernel can read. Swaps that share a method may only use `replaces` and `bypasses`.
    """

    #: "<library>:<name>". Pickled models store it, so it must never change.
    key: str
    #: For the report.
    what: str
    #: The class and its method by their full name, so that neither has to be imported.
    target: str
    #: The method runs as the library wrote it, but for these calls.
    replaces: Replacements = field(default_factory=dict, compare=False)
    #: Called as `run(method, self, ...)` in place of the method, which it may call in turn.
    run: Function | None = field(default=None, compare=False)
    #: The other functions that the stock method would have come to call, at any depth. Each is
    #: named as the method spells it, as "self.name", or in full. The swap holds only while they
    #: are all the library's own.
    bypasses: tuple[str, ...] = ()
    #: False for an object whose method never comes to the swapped step. It is not reported.
    is_used: Callable[[Place], bool] = field(default=lambda place: True, compare=False)
    #: A reason to leave a place alone, asked once, by `patch`.
    skip: Callable[[Place], str | None] = field(default=lambda place: None, compare=False)
    #: A reason that lies in the object's own state, asked by `patch` and again on every call.
    obstacle: Callable[[Any], str | None] = field(default=lambda part: None, compare=False)
    #: The option of `patch` that it serves. `run` finds the value in `self._pyops`.
    option: str | None = None
    #: Further hashable values for `self._pyops`.
    settings: Callable[[Place], dict[str, Any]] = field(default=lambda place: {}, compare=False)
    #: Called as `convert(self, result)` when the stock method has run instead, so that an option
    #: still holds.
    convert: Function | None = field(default=None, compare=False)
    #: False if it only leaves work out, and so takes any tensor.
    needs_kernels: bool = True
    #: False if the object must be pickled without it, to be opened without pyops. Copies keep it.
    is_pickled: bool = True

    @property
    def owner_name(self) -> str:
        return self.target.rpartition(".")[0]

    @property
    def method(self) -> str:
        return self.target.rpartition(".")[2]


#: For a swap that many classes share: from a library's class, its swap, if it has one.
Finder = Callable[[type], Swap | None]


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"
