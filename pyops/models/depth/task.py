"""Scoring a depth model, and its depth map for a photo."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pyops.io.images import Photo, read_photo
from pyops.metrics.depth import DepthErrors
from pyops.models.common import crops, drawing
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Report, Task
from pyops.models.depth.data import DepthData, Sample
from pyops.models.depth.model import Depth


def _set_unit(data: DepthData, model: Depth) -> None:
    model.unit.fill_(data.mean_depth)


def _estimate(data: DepthData, model: Depth, image: Tensor) -> Tensor:
    return model.predict(crops.resized(image, data.crop).to(model.device), image.shape[1:]).cpu()


def evaluate(data: DepthData, model: Depth, samples: Sequence[Sample]) -> Report:
    metric = DepthErrors(model.alignment, sync_on_compute=False)
    baseline = metric.clone()
    mean_map = torch.tensor(data.mean_map)[None, None]
    for sample in track(samples):
        target = sample.read()[None]
        metric.update(_estimate(data, model, read_photo(sample.photo)), target)
        baseline.update(F.interpolate(mean_map, target.shape[1:], mode="bilinear")[0], target)
    return Report(
        f"the mean over photos, with the alignment {model.alignment!r}",
        {name: float(score) for name, score in metric.compute().items()},
        "the mean depth map",
        {name: float(score) for name, score in baseline.compute().items()},
    )


def predict(data: DepthData, model: Depth, photo: Photo, prompts: Prompts) -> Prediction:
    image = read_photo(photo)
    depth = _estimate(data, model, image)[0]
    nearest, farthest = map(float, depth.aminmax())
    record = {"nearest": nearest, "farthest": farthest, "alignment": model.alignment}
    return Prediction(drawing.depth_on(image, depth), [record], {"{}.depth.tif": depth})


DEPTH = Task(
    DepthData,
    evaluate,
    predict,
    ("align",),
    "abs_rel",
    lower_is_better=True,
    default_crop=192,
    initialize=_set_unit,
)
