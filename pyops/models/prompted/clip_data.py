"""What CLIP learns from: photos with captions, or boxes with their categories' names."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyops.io.captions import summarise_captions
from pyops.io.classes import first_few
from pyops.io.images import Photo, read_photo
from pyops.io.labels import open_objects
from pyops.io.selection import classes_to_learn
from pyops.io.summary import Samples
from pyops.models.common import crops
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.task import Prompts
from pyops.models.detection.data import Scene, scenes_of, select_all_boxes

# A mirror image would contradict such a name.
_SIDE_WORD = re.compile("left|right", re.IGNORECASE)


class CaptionedPhoto(NamedTuple):
    photo: Photo
    captions: Sequence[str]


class NamedBox(NamedTuple):
    photo: Photo
    #: As (x1, y1, x2, y2).
    box: list[float]
    name: str


def _named_boxes(scene: Scene) -> list[NamedBox]:
    """Those that show a part of the photo."""
    (boxes, ids), (height, width) = scene.objects(), scene.size
    categories = scene.selection.dataset.categories
    return [
        NamedBox(scene.photo, [x1, y1, x2, y2], categories[key].label)
        for (x1, y1, x2, y2), key in zip(boxes.tolist(), ids, strict=True)
        if min(x2, width) > max(x1, 0) and min(y2, height) > max(y1, 0)
    ]


def _jittered(square: Tensor, rng: random.Random) -> Tensor:
    """A square of about the same size and place, as [1, 4]."""
    x1, y1, x2, y2 = square[0].tolist()
    side = x2 - x1
    x = (x1 + x2) / 2 + side * rng.uniform(-0.1, 0.1)
    y = (y1 + y2) / 2 + side * rng.uniform(-0.1, 0.1)
    half = side * rng.uniform(0.75, 1.25) / 2
    return torch.tensor([[x - half, y - half, x + half, y + half]])


def check_texts(prompts: Prompts) -> None:
    if not 2 <= len(prompts.texts) == len(set(prompts.texts)):
        raise ValueError("give --text for each of at least two labels, which must differ")


@dataclass(frozen=True)
class CaptionData:
    crop: int
    #: The categories' names, if it learnt from boxes. They are the default labels of `predict`.
    names: list[str] = field(default_factory=list)
    augment: bool = False

    @classmethod
    def from_model(cls, model: Any) -> Self:
        return cls(0)

    @classmethod
    def survey(cls, dataset: DatasetOptions, crop: int) -> Self:
        opened, names = open_objects(dataset, captions=True), []
        if opened.has_captions:
            texts = {caption for image in opened.images for caption in image.captions}
        else:
            classes_to_learn(opened, dataset.names())  # It refuses a name that the labels lack.
            selection = select_all_boxes(opened, dataset)
            categories = selection.dataset.categories.values()
            names = list(dict.fromkeys(category.label for category in categories))
            texts = {box.name for scene in scenes_of(selection) for box in _named_boxes(scene)}
        if len(texts) < 2:
            raise ValueError(
                "clip learns by telling texts apart, so it needs at least two different captions, "
                f"or boxes of two categories. {dataset.labels} has {len(texts)} on these photos"
            )
        return cls(crop, names)

    def describe(self) -> str:
        return f"boxes with the names {first_few(self.names)}" if self.names else "captions"

    def model_options(self) -> dict[str, Any]:
        return {"size": self.crop}

    def output_names(self) -> list[str]:
        """No weight belongs to a class."""
        return []

    def check_prompts(self, prompts: Prompts) -> None:
        if prompts.texts or not self.names:
            check_texts(prompts)

    def samples(self, dataset: DatasetOptions) -> Samples[Scene] | Samples[CaptionedPhoto]:
        opened = open_objects(dataset, captions=True)
        if not opened.has_captions:
            return scenes_of(select_all_boxes(opened, dataset))
        photos = (CaptionedPhoto(image.require_photo(), image.captions) for image in opened.images)
        return Samples(photos, summarise_captions(opened))

    def training_samples(self, samples: Sequence[Any]) -> Sequence[CaptionedPhoto | NamedBox]:
        if isinstance(samples[0], CaptionedPhoto):
            return samples
        if boxes := [box for scene in samples for box in _named_boxes(scene)]:
            return boxes
        raise ValueError(f"{samples[0].selection.dataset.path} has no box on these photos")

    def example(self, sample: CaptionedPhoto | NamedBox, rng: random.Random) -> dict[str, Any]:
        """A square "photo", with its "caption", or with the "name" of its box."""
        photo = read_photo(sample.photo)
        if isinstance(sample, NamedBox):
            return {"photo": self._cut_box(photo, sample, rng), "name": sample.name}
        # Colours and sides stay as they are, because captions speak of them.
        square = crops.centre_square(photo)
        if self.augment:
            side = min(photo.shape[1:]) * rng.uniform(0.85, 1)
            square = crops.random_box(photo.shape[1:], side, side, rng)[None]
        picture = crops.cut_photo(photo, square, self.crop)[0]
        return {"photo": picture, "caption": rng.choice(sample.captions)}

    def _cut_box(self, photo: Tensor, sample: NamedBox, rng: random.Random) -> Tensor:
        square = crops.squares_round(torch.tensor([sample.box]))
        if not self.augment:
            return crops.cut_photo(photo, square, self.crop)[0]
        picture = crops.cut_photo(photo, _jittered(square, rng), self.crop)[0]
        if rng.random() < 0.5 and not _SIDE_WORD.search(sample.name):
            picture = picture.flip(-1)
        return crops.jitter_colours(picture, rng)
