"""The stream of training examples.

Example number n depends on the seed and on n alone. So a resumed run, or one on several devices,
sees the same examples as an unbroken run on one device.
"""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pyops.models.common.model import Example
from pyops.models.common.progress import track
from pyops.models.common.task import training_samples
from pyops.models.engine.recipe import Recipe


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)


class Examples(Sequence[Example]):
    """Made on demand. Iterating gives one epoch, and indexing goes on into later ones."""

    def __init__(
        self,
        recipe: Recipe,
        samples: Sequence[Any],
        prepare: Callable[[Example], Example] | None,
        *,
        shuffle: bool,
    ) -> None:
        self.data, self.samples = recipe.task, training_samples(recipe.task, samples)
        self.seed, self.prepare, self.shuffle = recipe.seed, prepare, shuffle

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, number: Any) -> Any:
        epoch, index = divmod(number, len(self))
        if self.shuffle:
            index = _order(len(self), self.seed, epoch)[index]
        rng = random.Random(f"{self.seed} example {number}")
        example = self.data.example(self.samples[index], rng)
        return self.prepare(example) if self.prepare else example

    def __iter__(self) -> Iterator[Example]:
        return (self[number] for number in track(range(len(self))))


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
