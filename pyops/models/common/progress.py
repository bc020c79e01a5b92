"""Showing how far a long loop is."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import rich.console
import rich.progress

T = TypeVar("T")


def track(items: Sequence[T]) -> Iterable[T]:
    console = rich.console.Console(stderr=True)
    is_hidden = not console.is_terminal
    return rich.progress.track(items, "", console=console, transient=True, disable=is_hidden)
