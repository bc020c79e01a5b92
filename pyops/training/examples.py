"""The stream of training examples.

Example number n depends on the seed and on n alone. So a resumed run, and one on several devices,
sees just what an unbroken run on one device would.
"""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from pyops.models.base import Example
from pyops.tasks.base import Track
from pyops.training.recipe import Recipe


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)


class Examples(Dataset[Example]):
    def __init__(self, recipe: Recipe, prepare: Callable[[Example], Example] | None) -> None:
        self.task, self.seed, self.prepare = recipe.task, recipe.seed, prepare
        self.items = recipe.task.items(recipe.source)

    def __getitem__(self, number: int) -> Example:
        epoch, place = divmod(number, len(self.items))
        return self.made(_order(len(self.items), self.seed, epoch)[place], number)

    def made(self, place: int, number: int) -> Example:
        example = self.task.example(
            self.items[place], random.Random(f"{self.seed} example {number}")
        )
        return self.prepare(example) if self.prepare else example


class Epoch(Sequence[Example]):
    """One example of each item, in order, made when it is asked for."""

    def __init__(self, recipe: Recipe, track: Track) -> None:
        self.examples, self.track = Examples(recipe, None), track

    def __len__(self) -> int:
        return len(self.examples.items)

    def __getitem__(self, place: Any) -> Any:
        return self.examples.made(place, place)

    def __iter__(self) -> Iterator[Example]:
        return (self[place] for place in self.track(range(len(self))))


@dataclass(frozen=True)
class Batches:
    """One rank's example numbers for each step from `first` on."""

    recipe: Recipe
    first: int
    rank: int
    ranks: int

    def __len__(self) -> int:
        return self.recipe.steps  # Lightning counts the steps before `first` as taken.

    def __iter__(self) -> Iterator[list[int]]:
        size = self.recipe.batch_size
        for step in range(self.first, self.recipe.steps):
            yield list(range(step * size + self.rank, (step + 1) * size, self.ranks))
