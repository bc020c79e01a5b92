"""The arguments of an operator's schema."""

from collections import namedtuple
from typing import Any

_DEFAULTS = {"None": None, "True": True, "False": False}


class Schema:
    """A schema such as "nms(Tensor boxes, SymInt? max_output=None) -> Tensor"."""

    def __init__(self, text: str) -> None:
        self.name, _, rest = text.partition("(")
        arguments, _, results = rest.partition(") -> ")
        self.returns_nothing = results == "()"
        self.returns_list = results.endswith("[]")
        #: Each argument's type, by its name.
        self.types: dict[str, str] = {}
        defaults = []
        for argument in arguments.split(", "):
            declaration, _, default = argument.partition("=")
            kind, name = declaration.split()
            self.types[name] = kind
            if default:
                defaults.append(_DEFAULTS[default])
        #: Makes a named tuple of all the arguments from a call's positions and keywords.
        self.bind: Any = namedtuple(self.name, self.types, defaults=defaults)  # type: ignore[misc]

    @property
    def tensors(self) -> list[str]:
        """The names of the arguments that are tensors, or optional ones, or lists of them."""
        return [name for name, kind in self.types.items() if kind.startswith("Tensor")]
