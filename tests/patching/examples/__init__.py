"""For every swap, a tiny model that has it, used as its users use it.

Each file of this folder lists its own in `EXAMPLES`, and test_every_swap.py runs them all.
"""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module

import pytest


@dataclass(frozen=True, eq=False)
class Example:
    name: str
    #: The library, without which it is skipped. Import that only inside `build` and `use`.
    library: str
    #: Makes what users give to `patch`.
    build: Callable
    #: From that, results that `torch.testing.assert_close` can compare.
    use: Callable
    #: By operator, how many times `use` calls it once the model is patched.
    kernels: dict[str, int]
    options: dict = field(default_factory=dict)
    #: Functions that only the stock model calls, but that check, log or count, and compute nothing.
    harmless: tuple[str, ...] = ()
    tolerance: float = 1e-5
    #: False if its inputs are arrays, and so never on a GPU.
    takes_tensors: bool = True


@functools.cache
def all_examples():
    files = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [example for file in files for example in import_module(file.name).EXAMPLES]


@functools.cache
def built(example):
    """The one stock model that all tests share, and so must copy before they patch it."""
    pytest.importorskip(example.library)
    return example.build()
