"""How to build and feed each metric. A metric that is listed here runs through test_rules.py."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pyops import metrics


@dataclass(frozen=True)
class Sample:
    #: Takes a folder for any file that it needs, and torchmetrics' keywords.
    make: Callable
    #: The same class with other options.
    make_other: Callable
    #: The arguments of `update`, from a seed. Both metrics get equal states from `tied_batch`.
    batch: Callable
    tied_batch: tuple
    refused_batch: tuple
    #: The keys of its `state_dict`, which users have saved.
    saved_keys: set


def _labels(seed):
    rng = torch.Generator().manual_seed(seed)
    return torch.randn(2, 4, 5, 6, generator=rng), torch.randint(4, (2, 9, 13), generator=rng)


def _depths(seed):
    rng = torch.Generator().manual_seed(seed)
    target = torch.rand(2, 6, 7, generator=rng) + 1
    return 1.3 * target + torch.rand(2, 6, 7, generator=rng), target


def _people(seed, error=7):
    rng = torch.Generator().manual_seed(seed)
    points = 100 * torch.rand(4, 3, 2, generator=rng)
    target = torch.cat([points, torch.randint(1, 3, (4, 3, 1), generator=rng)], dim=2)
    boxes = torch.tensor([0.0, 0, 60, 100]).expand(4, 4)
    return points + error * torch.randn(4, 3, 2, generator=rng), target, boxes, torch.full([4], 3e3)


def _segments(seed):
    rng = torch.Generator().manual_seed(seed)
    target = torch.arange(90) // 30 + 1
    preds = target.where(torch.rand(90, generator=rng) < 0.8, 3)
    segments = [{"id": n, "category_id": key} for n, key in enumerate([7, 8, 7], 1)]
    return preds, segments, target, segments


def _panoptic(*category_ids):
    categories = [{"id": key, "isthing": key == 7} for key in category_ids]
    return lambda folder, **kwargs: metrics.PanopticQuality(categories, **kwargs)


def _one_segment_of_each_category():
    segments = [{"id": 1, "category_id": 7}, {"id": 2, "category_id": 8}]
    return torch.tensor([1, 2]), segments, torch.tensor([1, 2]), segments


def _average_precision(**options):
    def make(folder, **kwargs):
        path = folder / "truth.json"
        if not path.exists():
            box = {"category_id": 1, "bbox": [10, 10, 40, 40], "area": 1600}
            content = {
                "images": [{"id": n, "height": 99, "width": 99} for n in range(20)],
                "categories": [{"id": 1}, {"id": 2}],
                "annotations": [box | {"id": n, "image_id": n} for n in range(20)],
            }
            path.write_text(json.dumps(content))
        return metrics.AveragePrecision(path, areas=True, **options, **kwargs)

    return make


def _detections(seed, count=3):
    rng = torch.Generator().manual_seed(seed)
    output = {
        "boxes": torch.tensor([10, 10, 50, 50]) + 4 * torch.randn(count, 4, generator=rng),
        "scores": torch.rand(count, generator=rng),
        "labels": torch.ones(count, dtype=torch.int64),
    }
    return [output], [seed]


SAMPLES = {
    "AveragePrecision": Sample(
        make=_average_precision(),
        make_other=_average_precision(category_ids=[1, 2]),
        batch=_detections,
        tied_batch=_detections(19, count=0),
        refused_batch=_detections(20),
        saved_keys={"lines"},
    ),
    "DepthErrors": Sample(
        make=lambda folder, **kwargs: metrics.DepthErrors("none", **kwargs),
        make_other=lambda folder: metrics.DepthErrors("scale"),
        batch=_depths,
        tied_batch=(torch.ones(1, 2, 2), torch.ones(1, 2, 2)),
        refused_batch=(torch.ones(2, 2), torch.ones(2, 2)),
        saved_keys={"sums", "images"},
    ),
    "KeypointAccuracy": Sample(
        make=lambda folder, **kwargs: metrics.KeypointAccuracy([0.026, 0.079, 0.107], **kwargs),
        make_other=lambda folder: metrics.KeypointAccuracy([0.07] * 3, threshold=0.05),
        batch=_people,
        tied_batch=_people(0, error=0),
        refused_batch=(torch.ones(4, 2, 2), *_people(0)[1:]),
        saved_keys={"people", "keypoints"},
    ),
    "MeanIoU": Sample(
        make=lambda folder, **kwargs: metrics.MeanIoU(4, **kwargs),
        make_other=lambda folder: metrics.MeanIoU(4, ignore_index=3),
        batch=_labels,
        tied_batch=(torch.tensor([0, 1]), torch.tensor([0, 1])),
        refused_batch=(torch.tensor([0, 1]), torch.tensor([0, 4])),
        saved_keys={"counts"},
    ),
    "PanopticQuality": Sample(
        make=_panoptic(7, 8),
        make_other=_panoptic(8, 7),
        batch=_segments,
        tied_batch=_one_segment_of_each_category(),
        refused_batch=(torch.full([90], 9), *_segments(0)[1:]),
        saved_keys={"sums"},
    ),
}
