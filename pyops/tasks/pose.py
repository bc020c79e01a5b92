"""The keypoints of people whose boxes are known."""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torchvision.ops import box_convert

from pyops.data import crops
from pyops.data.coco import reading
from pyops.data.images import read_photo
from pyops.data.people import Person, read_people, require_keypoints
from pyops.data.source import Source
from pyops.metrics.keypoints import COCO_SIGMAS, KeypointAccuracy
from pyops.models.base import Example, Model
from pyops.tasks import drawing
from pyops.tasks.base import Hints, Prediction, Prompts, Report, Task, Track, device_of, rows_of

# A crop is this many times its box.
_MARGIN = 1.25
# For a skeleton that is not COCO's and gives no "sigmas".
_USUAL_SIGMA = 0.07


def _regions(boxes: Tensor) -> Tensor:
    centres, sides = (
        (boxes[..., 2:] + boxes[..., :2]) / 2,
        (boxes[..., 2:] - boxes[..., :2]).clamp(min=1),
    )
    return torch.cat([centres - sides * _MARGIN / 2, centres + sides * _MARGIN / 2], dim=-1)


def _within(xy: Tensor, region: Tensor) -> Tensor:
    return (xy - region[:2]) / (region[2:] - region[:2])


def _on_photo(fractions: Tensor, regions: Tensor) -> Tensor:
    return torch.lerp(regions[:, None, :2], regions[:, None, 2:], fractions)


def posed(pose: list[list[float]], boxes: Tensor) -> Tensor:
    """A pose that is given as fractions of a crop, in each box."""
    return _on_photo(torch.tensor(pose), _regions(boxes))


def usual_sigmas(names: Sequence[str]) -> list[float]:
    is_cocos = len(names) == len(COCO_SIGMAS) and list(names[:2]) == ["nose", "left_eye"]
    return list(COCO_SIGMAS) if is_cocos else [_USUAL_SIGMA] * len(names)


def mirrored(names: list[str]) -> list[int] | None:
    """Each keypoint's twin, or None if the names do not tell left from right."""
    plain = [name.lower() for name in names]
    twins = [
        name.replace("left", "\0").replace("right", "left").replace("\0", "right") for name in plain
    ]
    return (
        [plain.index(twin) for twin in twins]
        if twins != plain and set(twins) == set(plain)
        else None
    )


@dataclass(frozen=True)
class Pose(Task):
    category: int
    names: list[str]
    sigmas: list[float]
    #: Pairs of keypoints, counted from 0.
    skeleton: list[list[int]]
    #: As fractions of a crop.
    mean_pose: list[list[float]]

    options = ("boxes", "box", "ids")
    usual_crop = 160

    @classmethod
    def survey(cls, source: Source, crop: int, hints: Hints, track: Track) -> Self:
        people, category = read_people(source)
        with reading(Path(source.labels), "the category"):
            names = list(map(str, category["keypoints"]))
            usual = usual_sigmas(names)
            sigmas = [float(s) for s, _ in zip(category.get("sigmas", usual), names, strict=True)]
            bones = [[int(a), int(b)] for a, b in category.get("skeleton", [])]
        first = 0 if any(0 in bone for bone in bones) else 1  # COCO counts from 1, and some from 0.
        skeleton = [[a - first, b - first] for a, b in bones if max(a, b) - first < len(names)]
        poses = torch.stack([_within(p.keypoints[:, :2], _regions(p.box)) for p in people])
        labelled = torch.stack([person.keypoints[:, 2:] > 0 for person in people])
        mean = poses.where(labelled, torch.nan).nanmean(dim=0).nan_to_num(0.5)
        return cls(crop, int(category["id"]), names, sigmas, skeleton, mean.tolist())

    def describe(self) -> str:
        mirroring = "with" if mirrored(self.names) else "without"
        return f"{len(self.names)} keypoints, {mirroring} mirroring"

    def model_options(self) -> dict[str, Any]:
        return {"num_keypoints": len(self.names)}

    def box_category(self) -> int:
        return self.category

    def items(self, source: Source) -> Sequence[Person]:
        people, category = read_people(source)
        require_keypoints(category, self.names, source.labels)
        return people

    def example(self, item: Person, chance: random.Random) -> Example:
        region = _regions(item.box)
        jitter = torch.tensor([chance.uniform(-0.1, 0.1) for _ in range(4)])
        region = region + jitter * (region[2:] - region[:2]).repeat(2)
        photo = crops.recoloured(
            crops.cut_photo(read_photo(item.photo), region[None], self.crop)[0], chance
        )
        xy, visible = _within(item.keypoints[:, :2], region), item.keypoints[:, 2]
        if (twins := mirrored(self.names)) and chance.random() < 0.5:
            photo, xy, visible = photo.flip(-1), xy[twins], visible[twins]
            xy[:, 0] = 1 - xy[:, 0]
        return {"photo": photo, "keypoints": xy, "visible": visible}

    def _find(self, model: Model, photo: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        regions = _regions(boxes)
        parts = [
            model.predict(crops.cut_photo(photo, some, self.crop).to(device_of(model)))
            for some in regions.split(32)
        ]
        fractions, scores = [torch.cat(own).cpu() for own in zip(*parts, strict=True)]
        return _on_photo(fractions, regions), scores

    def evaluate(self, model: Model, items: Iterable[Person]) -> Report:
        metric, baseline = KeypointAccuracy(self.sigmas), KeypointAccuracy(self.sigmas)
        for photo, group in itertools.groupby(items, lambda person: person.photo):
            people = list(group)
            boxes = torch.stack([person.box for person in people])
            truth = (
                torch.stack([p.keypoints for p in people]),
                boxes,
                torch.tensor([p.area for p in people]),
            )
            metric.update(self._find(model, read_photo(photo), boxes)[0], *truth)
            baseline.update(posed(self.mean_pose, boxes), *truth)
        scores, trivial = metric.compute(), baseline.compute()
        columns = {
            "name": self.names,
            "oks": scores["oks_each"].tolist(),
            "pck": scores["pck_each"].tolist(),
            "baseline_oks": trivial["oks_each"].tolist(),
        }
        return Report(
            f"from the true boxes; PCK within {metric.threshold} of a box's longer side",
            {name: float(scores[name]) for name in ("oks", "pck")},
            "the mean pose",
            {name: float(trivial[name]) for name in ("oks", "pck")},
            rows_of(columns),
        )

    def predict(self, model: Model, photo: Path, prompts: Prompts) -> Prediction:
        """Without boxes, the photo is of one person."""
        picture, boxes = read_photo(photo), prompts.boxes
        if boxes is None:
            boxes = torch.tensor([[0.0, 0, picture.shape[2], picture.shape[1]]])
        if len(boxes) == 0:
            return Prediction(picture, [])
        xy, scores = self._find(model, picture, boxes)
        columns = {
            "category_id": [self.category] * len(boxes),
            "bbox": box_convert(boxes, "xyxy", "xywh").tolist(),
            "keypoints": torch.cat([xy, scores[..., None]], dim=2).flatten(1).tolist(),
            "score": scores.mean(dim=1).tolist(),
        }
        records = rows_of(columns)
        return Prediction(drawing.objects_on(picture, records, self.skeleton), records)
