"""What the engine asks of a task.

A task's data class is a frozen dataclass of what a model knows about its labels, such as the class
names. A run's recipe saves its fields as JSON. It implements the protocols that its models need.
"""

import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor

from pyops.io.classes import Category
from pyops.io.images import Photo
from pyops.io.summary import Samples
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Example
from pyops.models.common.object_prompt import ObjectPrompt

#: One entry of a JSON list, such as a COCO result or a row of a table.
Record = dict[str, Any]
#: From a model, frames and the first frame's prompts by id: the records of each frame's objects.
Follow = Callable[[Any, Iterable[Tensor], Mapping[int, ObjectPrompt]], Iterator[list[Record]]]


class Data(Protocol):
    def samples(self, dataset: DatasetOptions) -> Samples[Any]:
        """Opens a labelled dataset, and matches its labels to the model's."""


class TrainingData(Data, Protocol):
    @property
    def crop(self) -> int:
        """The longer side of an example."""

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        """Reads every training label, so that a wrong one is found before training starts."""

    def describe(self) -> str:
        """How the labels were understood."""

    def model_options(self) -> dict[str, Any]:
        """The options of the model that the labels decide."""

    def output_names(self) -> list[str]:
        """What the model's outputs stand for, in order: its classes, then any keypoints."""

    def example(self, sample: Any, rng: random.Random) -> Example:
        """A training example, cropped and augmented."""


class ReadyData(Data, Protocol):
    @classmethod
    def from_model(cls, model: Any) -> Self:
        """For a model that needs no training run."""


@runtime_checkable
class DataWithTrainingSamples(Protocol):
    def training_samples(self, samples: Sequence[Any]) -> Sequence[Any]:
        """What `example` takes, where that is not what is scored: each box of each photo, say."""


@runtime_checkable
class DataWithPrompts(Protocol):
    def check_prompts(self, prompts: "Prompts") -> None:
        """`Task.check_prompts` for a run, whose training labels may stand in for prompts."""


@runtime_checkable
class DataWithIds(Protocol):
    def with_ids_of(self, categories: Collection[Category]) -> Self:
        """With the ids that its classes have among `categories`, for writing results."""


@dataclass(frozen=True)
class Prompts:
    """What the user gives beside a photo. Positions are in its pixels."""

    boxes: Tensor | None = None
    #: The category of each box, if the boxes are from a COCO file.
    category_ids: Sequence[Any] | None = None
    #: The categories of the COCO file that gives the boxes or the ids.
    categories: Collection[Category] = ()
    #: [P, 3]: x, y, and 1 for a point on the object or 0 for one beside it.
    points: Tensor | None = None
    mask: Path | None = None
    texts: Sequence[str] = ()
    #: Detections with a lower score are not drawn. Unless `keep_all`, they are not saved either.
    min_score: float = 0.5
    keep_all: bool = False


@dataclass(frozen=True)
class Report:
    """A model's scores, beside those of a baseline that never looks at the photo."""

    method: str
    scores: dict[str, float]
    baseline: str
    baseline_scores: dict[str, float]
    #: For each class or keypoint, its "name" and scores.
    classes: list[Record] = field(default_factory=list)
    #: Rows are true classes.
    confusion_matrix: list[list[int]] | None = None


@dataclass(frozen=True)
class Prediction:
    overlay: Tensor
    records: list[Record]
    #: Images to save, by their paths in the results' folder. {} stands for the photo's name.
    maps: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """The first argument of `evaluate`, `predict`, `initialize` and `export` is a `data` object."""

    data: type[Any]
    evaluate: Callable[[Any, Any, Sequence[Any]], Report]
    #: None if the model takes a video, and not single photos.
    predict: Callable[[Any, Any, Photo, Prompts], Prediction] | None
    #: The task-specific options of the commands that apply to it.
    options: tuple[str, ...]
    #: The score by which validation picks the best checkpoint.
    main_score: str = "box_ap"
    lower_is_better: bool = False
    default_crop: int = 640
    #: From the model's options: the defaults of a recipe's fields, where it has its own.
    default_schedule: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    min_batch_size: int = 1
    #: Sets what a new model takes from the training labels.
    initialize: Callable[[Any, Any], None] | None = None
    #: Raises if no photo could be predicted with these prompts.
    check_prompts: Callable[[Prompts], None] | None = None
    #: From all records and the results' folder: more JSON files to save there, by name.
    export: Callable[[Any, list[Record], Path], dict[str, Any]] | None = None
    #: For a video, in place of `predict`.
    follow: Follow | None = None


def without_augmentation(data: Any) -> Any:
    return replace(data, augment=False) if getattr(data, "augment", False) else data


def training_samples(data: Any, samples: Sequence[Any]) -> Sequence[Any]:
    return data.training_samples(samples) if isinstance(data, DataWithTrainingSamples) else samples


def rows_of(**columns: Sequence[Any]) -> list[Record]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
