"""Following prompted objects through a video, and scoring that against label maps."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

import pyops
from pyops.io.classes import Category, first_few
from pyops.io.dataset import Image
from pyops.io.images import read_photo
from pyops.io.labels import open_maps
from pyops.io.map_classes import is_ignored
from pyops.io.maps import LabelMaps, read_label_maps
from pyops.io.source import require_choice
from pyops.io.summary import Samples
from pyops.io.video import FrameFiles
from pyops.models.common import crops
from pyops.models.common.dataset import MAP_OPTIONS, DatasetOptions
from pyops.models.common.model import IGNORED
from pyops.models.common.object_prompt import ObjectPrompt
from pyops.models.common.progress import track
from pyops.models.common.task import Record, Report, Task, rows_of
from pyops.models.prompted.sam_video import SAMVideo


class LabelledVideo(NamedTuple):
    folder: Path
    frames: list[Image]
    labels: LabelMaps
    #: The labels to follow, as places in the table of classes.
    objects: list[int]


def _is_background(label: Category) -> bool:
    return label.id == 0 or label.colour == (0, 0, 0)


@dataclass(frozen=True)
class TrackingData:
    """Each folder of photos is a video, and each label of its maps is one object."""

    crop: int = 0
    #: Values, names or colours. By default all are followed, except the background.
    follow: Sequence[int | str] = ()
    #: What the model is told of each object's first mask.
    prompt: str = "box"

    def __post_init__(self) -> None:
        require_choice("prompt", self.prompt, "box", "point", "mask")
        if isinstance(self.follow, int | str):
            object.__setattr__(self, "follow", [self.follow])

    @classmethod
    def from_model(cls, model: SAMVideo) -> Self:
        return cls()

    def _is_followed(self, label: Category) -> bool:
        return is_ignored(label, self.follow) if self.follow else not _is_background(label)

    def _video(self, folder: Path, frames: list[Image], labels: LabelMaps) -> LabelledVideo:
        if len(frames) < 2:
            raise ValueError(f"{folder} has one frame, and a video needs a second to be scored")
        FrameFiles([frame.require_photo() for frame in frames])  # Checks their sizes.
        classes = labels.classes.table.classes
        present = set(labels.read(frames[0])[0].unique().tolist()) - {IGNORED}
        objects = [place for place in sorted(present) if self._is_followed(classes[place])]
        if not objects:
            raise ValueError(f"{frames[0].label_file}, the first map, has no object to follow")
        return LabelledVideo(folder, frames, labels, objects)

    def samples(self, dataset: DatasetOptions) -> Samples[LabelledVideo]:
        maps = open_maps(dataset)
        labels, by_folder = read_label_maps(maps, dataset), dict[Path, list[Image]]()
        for frame in labels.images:
            by_folder.setdefault(frame.require_photo().path.parent, []).append(frame)
        videos = [self._video(folder, frames, labels) for folder, frames in by_folder.items()]
        classes = labels.classes.table.classes
        followed = [classes[place] for place in sorted({p for v in videos for p in v.objects})]
        for given in self.follow:
            if not any(is_ignored(label, [given]) for label in followed):
                raise ValueError(f"--follow {given} is not a label of any video's first frame")
        names = first_few(label.label for label in followed)
        notes = [*maps.notes, f"Each of these labels is followed as one object: {names}"]
        return Samples(videos, dataclasses.replace(labels.summary, notes=notes))


def _prompt_from(mask: Tensor, kind: str) -> ObjectPrompt:
    if kind == "mask":
        return ObjectPrompt(mask=mask)
    if kind == "box":
        return ObjectPrompt(box=crops.mask_boxes(mask[None])[0].tolist())
    depth = ndimage.distance_transform_edt(np.pad(mask.numpy(), 1))[1:-1, 1:-1]
    y, x = divmod(int(depth.argmax()), mask.shape[1])  # The pixel farthest from the outline.
    return ObjectPrompt(points=[(x, y)])


def _masks_of(label_map: Tensor, objects: list[int]) -> Tensor:
    return label_map == torch.tensor(objects)[:, None, None]


def _iou(masks: Tensor, label_map: Tensor, objects: list[int]) -> Tensor:
    """For each object, on the pixels that are not ignored. Two empty masks agree, and score 1."""
    found, true = masks & (label_map != IGNORED), _masks_of(label_map, objects)
    union = (found | true).sum(dim=(1, 2))
    return ((found & true).sum(dim=(1, 2)) / union).where(union > 0, 1.0)


def _score_video(model: SAMVideo, video: LabelledVideo, prompt: str) -> list[Record]:
    first_masks = _masks_of(video.labels.read(video.frames[0])[0], video.objects)
    prompts = {
        place: _prompt_from(mask, prompt)
        for place, mask in zip(video.objects, first_masks, strict=True)
    }
    photos = (read_photo(frame.require_photo()) for frame in video.frames)
    ious, baseline_ious = [], []
    for frame, tracked in zip(track(video.frames), model.predict(photos, prompts), strict=True):
        label_map = video.labels.read(frame)[0]
        ious.append(_iou(tracked.masks().cpu(), label_map, video.objects).tolist())
        baseline_ious.append(_iou(first_masks, label_map, video.objects).tolist())
    return rows_of(
        name=[video.labels.classes.table.classes[place].label for place in video.objects],
        iou=np.mean(ious[1:], axis=0).tolist(),
        baseline_iou=np.mean(baseline_ious[1:], axis=0).tolist(),
        first_iou=ious[0],
        last_iou=ious[-1],
    )


def evaluate(data: TrackingData, model: SAMVideo, videos: Sequence[LabelledVideo]) -> Report:
    rows = []
    for video in videos:
        prefix = f"{video.folder.name}/" if len(videos) > 1 else ""
        scored = _score_video(model, video, data.prompt)
        rows += [row | {"name": prefix + row["name"]} for row in scored]
    return Report(
        f"a {data.prompt} on each video's first frame; means over later frames, then objects",
        {"mean_iou": float(np.mean([row["iou"] for row in rows]))},
        "the first mask, never moved",
        {"mean_iou": float(np.mean([row["baseline_iou"] for row in rows]))},
        rows,
    )


def follow(
    model: SAMVideo, frames: Iterable[Tensor], prompts: Mapping[int, ObjectPrompt]
) -> Iterator[list[Record]]:
    for tracked in model.predict(frames, prompts):
        areas, boxes, *_ = pyops.mask_statistics(tracked.logits, tracked.size)
        # The boxes hold their last row and column.
        sizes = (boxes[:, 2:] - boxes[:, :2] + 1).where(areas[:, None] > 0, 0)
        yield rows_of(
            id=tracked.ids,
            score=tracked.scores.tolist(),
            area=areas.tolist(),
            bbox=torch.cat([boxes[:, :2], sizes], dim=1).tolist(),
            segmentation=[rle | {"counts": rle["counts"].decode()} for rle in tracked.rles()],
        )


_PREDICT_OPTIONS = "box", "point", "negative_point", "mask", "prompt_frame", "frames"
TRACKING = Task(
    TrackingData,
    evaluate,
    None,
    (*MAP_OPTIONS, "follow", "prompt", *_PREDICT_OPTIONS),
    follow=follow,
)
