"""Scoring a pose model, and its keypoints for the boxes on a photo."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_convert

from pyops.io.images import Photo, read_photo
from pyops.metrics.keypoints import KeypointAccuracy
from pyops.models.common import crops, drawing
from pyops.models.common.model import Model
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Report, Task, rows_of
from pyops.models.pose.data import Person, PoseData, crop_regions, to_pixels


def _estimate(data: PoseData, model: Model, image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    batches = [
        model.predict(crops.cut_photo(image, regions, data.crop).to(model.device))
        for regions in crop_regions(boxes).split(32)
    ]
    fractions, scores = [torch.cat(parts).cpu() for parts in zip(*batches, strict=True)]
    return to_pixels(fractions, boxes), scores


def evaluate(data: PoseData, model: Model, samples: Sequence[Person]) -> Report:
    metric = KeypointAccuracy(samples[0].sigmas, sync_on_compute=False)
    baseline_metric = metric.clone()
    for photo, group in itertools.groupby(track(samples), lambda person: person.photo):
        people = list(group)
        boxes = torch.stack([person.box for person in people])
        keypoints = torch.stack([person.keypoints for person in people])
        areas = torch.tensor([person.area for person in people])
        metric.update(_estimate(data, model, read_photo(photo), boxes)[0], keypoints, boxes, areas)
        mean_poses = to_pixels(torch.tensor(data.mean_pose), boxes)
        baseline_metric.update(mean_poses, keypoints, boxes, areas)
    scores, baseline = metric.compute(), baseline_metric.compute()
    return Report(
        f"from the true boxes; PCK within {metric.threshold} of a box's longer side",
        {name: float(scores[name]) for name in ("oks", "pck")},
        "the mean pose",
        {name: float(baseline[name]) for name in ("oks", "pck")},
        rows_of(
            name=data.names,
            oks=scores["oks_each"].tolist(),
            pck=scores["pck_each"].tolist(),
            baseline_oks=baseline["oks_each"].tolist(),
        ),
    )


def predict(data: PoseData, model: Model, photo: Photo, prompts: Prompts) -> Prediction:
    """Without boxes, the photo is of one person."""
    image = read_photo(photo)
    boxes = crops.whole_box(image) if prompts.boxes is None else prompts.boxes
    if prompts.category_ids:
        boxes = boxes[[category == data.category for category in prompts.category_ids]]
    if len(boxes) == 0:
        return Prediction(image, [])
    xy, scores = _estimate(data, model, image, boxes)
    records = rows_of(
        category_id=[data.category] * len(boxes),
        bbox=box_convert(boxes, "xyxy", "xywh").tolist(),
        keypoints=torch.cat([xy, scores[..., None]], dim=2).flatten(1).tolist(),
        score=scores.mean(dim=1).tolist(),
    )
    return Prediction(drawing.people_on(image, records, data.names, data.skeleton), records)


POSE = Task(
    PoseData, evaluate, predict, ("class_names", "boxes", "box", "ids"), "oks", default_crop=160
)
