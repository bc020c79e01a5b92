"""Scoring a segmenter, and its label map for a photo."""

from collections.abc import Sequence

import torch
from torch import Tensor

import pyops
from pyops.io.images import Photo, read_photo
from pyops.metrics import MeanIoU
from pyops.models.common import crops, drawing
from pyops.models.common.dataset import MAP_OPTIONS
from pyops.models.common.model import IGNORED, STRIDE, Segmenter
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Report, Task, rows_of
from pyops.models.segmentation.data import Sample, SegmentationData

_SCORES = "mean_iou", "mean_dice", "pixel_accuracy"


def _set_class_weights(data: SegmentationData, model: Segmenter) -> None:
    """A class weighs 1 / sqrt(its share of the pixels), at most 30 times a common class."""
    shares = torch.tensor(data.pixels) / max(sum(data.pixels), 1)
    weights = shares.clamp(min=1e-3).rsqrt()
    model.class_weights.copy_(weights / (weights * shares).sum().clamp(min=1))


def _logits(data: SegmentationData, model: Segmenter, image: Tensor) -> Tensor:
    rows, columns = [max(round(side * data.scale(image) / STRIDE), 1) for side in image.shape[1:]]
    return model(crops.resized(image, (rows * STRIDE, columns * STRIDE)).to(model.device))


def evaluate(data: SegmentationData, model: Segmenter, samples: Sequence[Sample]) -> Report:
    count = len(data.names)
    metric, baseline_metric = [
        MeanIoU(count, IGNORED, sync_on_compute=False).to(model.device) for _ in range(2)
    ]
    layout = torch.eye(count)[torch.tensor([data.layout])].movedim(-1, 1).to(model.device)
    for sample in track(samples):
        target = sample.read()[0][None].to(model.device)
        metric.update(_logits(data, model, read_photo(sample.photo)), target)
        baseline_metric.update(layout, target)
    scores, baseline = metric.scores(), baseline_metric.scores()
    return Report(
        "over all pixels, at the labels' size",
        {name: float(getattr(scores, name)) for name in _SCORES},
        "the commonest class at each place",
        {name: float(getattr(baseline, name)) for name in _SCORES},
        rows_of(
            name=data.names,
            iou=scores.iou.tolist(),
            dice=scores.dice.tolist(),
            baseline_iou=baseline.iou.tolist(),
            pixels=scores.matrix.sum(dim=1).tolist(),
        ),
        scores.matrix.tolist(),
    )


def predict(data: SegmentationData, model: Segmenter, photo: Photo, prompts: Prompts) -> Prediction:
    image = read_photo(photo)
    classes = pyops.upsample_argmax(_logits(data, model, image), image.shape[1:])[0].cpu()
    # A PNG cannot hold a colour or the -1 of outlines' background, so those classes are numbered.
    values = [value for value in data.values if isinstance(value, int) and 0 <= value < 2**16]
    if len(values) < len(data.values):
        values = list(range(len(data.values)))
    return label_map_prediction(image, classes, data.names, values)


def label_map_prediction(
    image: Tensor, classes: Tensor, names: Sequence[str], values: Sequence[int]
) -> Prediction:
    rows = rows_of(
        name=names,
        value=values,
        colour=(drawing.palette(len(names)) * 255).round().int().tolist(),
        pixels=classes.flatten().bincount(minlength=len(names)).tolist(),
    )
    label_map = torch.tensor(values)[classes].to(torch.uint8 if max(values) < 256 else torch.uint16)
    tinted = drawing.classes_on(image, classes, len(names))
    overlay = drawing.with_legend(tinted, drawing.class_legend(classes, names))
    return Prediction(overlay, [row for row in rows if row["pixels"]], {"{}.labels.png": label_map})


_OPTIONS = *MAP_OPTIONS, "confusion_matrix"
SEGMENTATION = Task(
    SegmentationData,
    evaluate,
    predict,
    _OPTIONS,
    "mean_iou",
    default_crop=256,
    initialize=_set_class_weights,
)
