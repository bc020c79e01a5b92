"""Models that know the generated squares by their colours, so that scores need no training."""

import json

import torch

from pyops.models.common.crops import mask_boxes
from pyops.models.common.dataset import DatasetOptions
from pyops.models.common.model import Model
from pyops.models.detection import task as detection
from pyops.models.detection.data import BoxData
from pyops.models.segmentation import task as segmentation
from pyops.models.segmentation.data import SegmentationData
from tests.models import generated


def options(data, labels=None, **others):
    return DatasetOptions(data[1], labels or data[3], **others)


def outlines(folder):
    """`generated.outlines`, with plain names."""

    def rename(content):
        content["categories"] = [{"id": 0, "name": "red"}, {"id": 7, "name": "green"}]

    return generated.changed(generated.outlines(folder), rename)


def content_of(data):
    return json.loads(data[3].read_text())


def _squares(photos):
    """[..., 2, H, W]: the red and the green one, each a little out of place."""
    return (photos[..., :2, :, :] > 0.9).roll((2, 3), (-2, -1))


class ColourDetector(Model):
    def __init__(self, labels=(1, 2)):
        super().__init__()
        self.labels = torch.tensor(labels)

    def predict(self, photos):
        masks = _squares(photos[0])
        boxes = mask_boxes(masks)
        return [{"boxes": boxes, "masks": masks, "labels": self.labels, "scores": boxes[:, 1] / 99}]


class ColourSegmenter(Model):
    """`order` has the classes of the ground, the red square and the green one."""

    def __init__(self, order=(0, 1, 2), count=3):
        super().__init__()
        self.order, self.count = order, count

    def forward(self, photos):
        logits = torch.zeros(1, self.count, *photos.shape[2:])
        logits[:, self.order[0]] = 0.5
        logits[:, self.order[1:]] += _squares(photos).float()
        return logits


def detector_scores(trained_on, scored_on=None, kind=BoxData, model=None):
    """The scores, and the summary of the labels."""
    data = kind.survey(trained_on, 96)
    scenes = data.samples(scored_on or trained_on)
    labels = [data.names.index(name) + 1 for name in ("red", "green") if name in data.names]
    report = detection.evaluate(data, model or ColourDetector(labels), scenes)
    return report.scores, scenes.summary


def segmenter_scores(trained_on, scored_on=None, order=(0, 1, 2)):
    data = SegmentationData.survey(trained_on, 96)
    samples = data.samples(scored_on or trained_on)
    report = segmentation.evaluate(data, ColourSegmenter(order, len(data.names)), samples)
    return report.scores, samples.summary
