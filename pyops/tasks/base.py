"""What the trainer and the commands ask of a task."""

import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils.data import default_collate

from pyops.data.images import list_images
from pyops.data.source import Source
from pyops.models.base import Example

#: Goes through a list, perhaps showing how far it is.
Track = Callable[[Sequence[Any]], Iterable[Any]]


@dataclass(frozen=True)
class Hints:
    """What the user has said about the labels."""

    class_names: Sequence[str] = ()
    ignored: Sequence[int] | None = None
    augment: bool = True
    proposals: str | None = None
    depths: str | None = None


@dataclass(frozen=True)
class Prompts:
    """What the user has given beside a photo. Positions are in its pixels."""

    boxes: Tensor | None = None
    #: [P, 3]: x, y, and 1 for a point on the object or 0 for one beside it.
    points: Tensor | None = None
    mask: Path | None = None
    texts: Sequence[str] = ()
    min_score: float = 0.5


@dataclass(frozen=True)
class Report:
    """A model's scores, beside those of a baseline that never looks at the photo."""

    method: str
    scores: dict[str, float]
    baseline: str
    baseline_scores: dict[str, float]
    #: For each class or keypoint, its "name" and scores.
    classes: list[dict[str, Any]] = field(default_factory=list)
    #: Rows are targets.
    confusion_matrix: list[list[int]] | None = None


@dataclass(frozen=True)
class Prediction:
    overlay: Tensor
    records: list[dict[str, Any]]
    #: Saved beside the overlay, under each ending.
    maps: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Task(ABC):
    """Its fields are what it has learnt of the training data. They are saved as JSON."""

    #: The side of a training example.
    crop: int
    usual_crop: ClassVar[int]
    #: Of the commands' options that only some tasks have a use for, this one's.
    options: ClassVar[tuple[str, ...]] = ()
    #: Where in the results' folder a prediction's maps go.
    maps_folder: ClassVar[str] = ""

    @classmethod
    def of(cls, model: Any) -> Self:
        """For a model that is ready, and so has had no training data."""
        raise NotImplementedError

    @classmethod
    def survey(cls, source: Source, crop: int, hints: Hints, track: Track) -> Self:
        """For a model that is trained. Reads every label, so that a wrong one is found at once."""
        raise NotImplementedError

    def describe(self) -> str:
        """How the labels were understood."""
        raise NotImplementedError

    def model_options(self) -> dict[str, Any]:
        return {}

    def adapt(self, model: Any) -> None:  # noqa: B027
        """Sets what a new model takes from the data."""

    def for_scoring(self, source: Source, hints: Hints, track: Track) -> Self:
        """With whatever it must learn of the labels that it is scored against."""
        return self

    @abstractmethod
    def items(self, source: Source) -> Sequence[Any]:
        """What examples are made from, and scores are found on."""

    def example(self, item: Any, chance: random.Random) -> Example:
        raise NotImplementedError

    @staticmethod
    def collate(examples: list[Example]) -> Any:
        return default_collate(examples)

    @abstractmethod
    def evaluate(self, model: Any, items: Iterable[Any]) -> Report: ...

    @abstractmethod
    def predict(self, model: Any, photo: Path, prompts: Prompts) -> Prediction: ...

    @classmethod  # noqa: B027
    def check(cls, prompts: Prompts) -> None:
        """Raises if no photo could be predicted with these."""

    def inputs(self, paths: Sequence[Path]) -> list[Path]:
        """The photos among some files and folders."""
        return [file for path in paths for file in (list_images(path) if path.is_dir() else [path])]

    def box_category(self) -> int | None:
        """The one category whose boxes it takes from a COCO file, or None for all."""
        return None

    def further_files(self, records: list[dict[str, Any]], folder: Path) -> dict[str, Any]:
        """By name, the JSON files that go in `folder` beside the records of all photos."""
        return {}


def device_of(model: torch.nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers(), [torch.empty(0)])).device


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + ", ..." * (len(names) > 20)


def rows_of(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
