"""People's boxes and keypoints, from the photo alone."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from pyops.data.coco import CocoFile, Record
from pyops.data.crops import View
from pyops.data.people import category_with_keypoints, keypoints_of, require_keypoints
from pyops.data.scenes import Scene
from pyops.data.source import Source
from pyops.models.base import Detections, Example
from pyops.tasks import drawing, pose
from pyops.tasks.base import Hints
from pyops.tasks.detection import Detection


@dataclass(frozen=True)
class Keypoints(Detection):
    #: As in `Pose`.
    keypoints: list[str] = field(default_factory=list)
    sigmas: list[float] = field(default_factory=list)
    skeleton: list[list[int]] = field(default_factory=list)
    mean_pose: list[list[float]] = field(default_factory=list)

    options = "augment", "min_score", "ids"
    iou_types = "bbox", "keypoints"

    @classmethod
    def of(cls, model: Any) -> Self:
        count = len(model.keypoint_names)
        return dataclasses.replace(
            super().of(model),
            keypoints=list(model.keypoint_names),
            sigmas=pose.usual_sigmas(model.keypoint_names),
            mean_pose=[[0.5, 0.5]] * count,
        )

    @classmethod
    def _wanted(cls, file: CocoFile, hints: Hints) -> list[Record]:
        return [category_with_keypoints(file)]

    def _further_fields(self, source: Source, file: CocoFile) -> dict[str, Any]:
        own = pose.Pose.survey(source, self.crop, Hints(), list)
        shared = {name: getattr(own, name) for name in ("sigmas", "skeleton", "mean_pose")}
        return {"keypoints": own.names, **shared}

    def describe(self) -> str:
        return f"{super().describe()}; {len(self.keypoints)} keypoints"

    def model_options(self) -> dict[str, Any]:
        return super().model_options() | {"num_keypoints": len(self.keypoints)}

    def items(self, source: Source) -> Sequence[Scene]:
        scenes = super().items(source)
        require_keypoints(category_with_keypoints(scenes[0].file), self.keypoints, source.labels)
        return scenes

    def _further_targets(self, scene: Scene, objects: list[Record], view: View) -> Example:
        points = torch.zeros(len(objects), len(self.keypoints), 3)
        for row, annotation in zip(points, objects, strict=True):
            row[:] = keypoints_of(annotation, len(self.keypoints))
        points[..., :2] = view.points(points[..., :2])
        if view.is_mirrored:
            twins = pose.mirrored(self.keypoints)
            # Where the names do not tell left from right, a mirrored photo teaches boxes alone.
            points = points[:, twins] if twins else points * torch.tensor([1, 1, 0])
        return {"keypoints": points}

    def _guess(self, size: tuple[int, int]) -> Detections:
        guess = super()._guess(size)
        xy = pose.posed(self.mean_pose, guess["boxes"])
        return guess | {"keypoints": torch.nn.functional.pad(xy, (0, 1), value=1)}

    def _truth(self, file: CocoFile) -> CocoFile:
        truth = super()._truth(file)
        categories = {key: {"sigmas": self.sigmas} | own for key, own in truth.categories.items()}
        return dataclasses.replace(truth, categories=categories)

    def _drawn(self, picture: Tensor, records: list[Record]) -> Tensor:
        return drawing.objects_on(picture, records, self.skeleton)
