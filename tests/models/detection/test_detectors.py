"""What is particular to each detector, against worked examples."""

import copy

import pytest
import torch
from torchvision.ops import box_iou

from pyops import models, render_heatmaps
from pyops.models import registry
from pyops.models.detection.centernet import centre_heatmaps, focal_loss, radius
from tests.helpers import Recorder
from tests.models.generated import TINY
from tests.ops.samples import random_boxes

DETECTORS = [
    "fast_rcnn",
    "faster_rcnn",
    "mask_rcnn",
    "keypoint_rcnn",
    "ssd",
    "yolo",
    "centernet",
    "panoptic",
]


def test_yolos_grid():
    model = models.create("yolo", num_classes=3, size=128, cells=4, boxes=2, **TINY)
    assert model(torch.rand(1, 3, 128, 128)).shape == (1, 2 * 5 + 4, 4, 4)
    maps = torch.full((14, 4, 4), -30.0)
    maps[5:10, 2, 1] = torch.tensor([0.25, 0.5, 0.5, 0.75, 1 - 1e-7]).logit()
    maps[12, 2, 1] = 30
    found = model.decode(maps)
    torch.testing.assert_close(found["boxes"], torch.tensor([[24.0, 44, 56, 116]]))
    assert found["labels"].tolist() == [2]
    # A smaller object in the same cell is not learnt.
    target = {
        "boxes": torch.tensor([[24.0, 44, 56, 116], [38, 78, 42, 82]]),
        "labels": torch.tensor([2, 1]),
    }
    assert model.photo_loss(maps, target) < 1e-3
    assert model.photo_loss(maps, target | {"labels": torch.tensor([1, 2])}) > 10


def test_centernets_loss_and_decoding():
    sides = torch.tensor([[10.0, 30], [7, 7]])
    boxes = torch.nn.functional.pad(sides, (2, 0))
    torch.testing.assert_close(
        box_iou(boxes, boxes + radius(sides)[:, None]).diagonal(), torch.full((2,), 0.5)
    )
    probability, targets = (
        torch.tensor([0.9, 0.2, 0.3]).double(),
        torch.tensor([1, 0.5, 0]).double(),
    )
    expected = -(torch.tensor([0.01, 0.04 / 16, 0.09]) * torch.tensor([0.9, 0.8, 0.7]).log()).sum()
    assert float(focal_loss(probability.logit(), targets)) == pytest.approx(float(expected))

    model, maps = models.create("centernet", num_classes=2, **TINY), torch.full((6, 16, 16), -30.0)
    maps[:, 5, 3] = torch.tensor([0.25, 0.5, *torch.tensor([4.0, 6]).log(), -30, 30])
    found = model.decode(maps)
    torch.testing.assert_close(found["boxes"], torch.tensor([[5.0, 10, 21, 34]]))
    assert (found["labels"].tolist(), model.photo_loss(maps, found) < 1e-4) == ([2], True)


def test_centernets_targets_are_the_highest_of_each_classes_gaussians():
    cells, sigmas = torch.randint(12, (9, 2)).float(), torch.rand(9) * 3 + 0.2
    kinds, expected = torch.randint(3, (9,)), torch.zeros(4, 12, 20)
    for cell, sigma, kind in zip(cells, sigmas.tolist(), kinds, strict=True):
        peak = render_heatmaps(cell[None, None], (12, 20), sigma)[0][0, 0]
        expected[kind] = expected[kind].maximum(peak)
    heat = centre_heatmaps(cells, sigmas, kinds, expected.shape)
    torch.testing.assert_close(heat, expected)
    assert torch.equal(heat == 1, expected == 1)


def test_centernets_loss_launches_no_more_for_more_objects():
    model, maps = models.create("centernet", num_classes=2, **TINY), torch.randn(6, 16, 16)
    launches = set()
    for count in 0, 2, 30:
        target = {"boxes": random_boxes(count, 64, 64), "labels": torch.randint(1, 3, (count,))}
        with Recorder() as recorder:
            model.photo_loss(maps, target)
        launches.add(len(recorder.calls))
    assert len(launches) == 1


def create(name):
    # At 64, SSD's last convolution strides over a 1x1 map. In bfloat16 on the CPU, torch's gradient
    # for that can hold uninitialised memory.
    size = 128 if name == "ssd" else 64
    needed = {"num_classes": 2, "num_stuff": 2, "num_keypoints": 3, "size": size}
    options = {key: own for key, own in needed.items() if key in registry.option_names(name)}
    return models.create(name, **options, **TINY)


def example(count, device):
    boxes = torch.tensor([[5.0, 5, 40, 30]]).repeat(count, 1)
    own = {
        "photo": torch.rand(3, 50, 70),
        "boxes": boxes,
        "labels": torch.ones(count, dtype=torch.int64),
        "masks": torch.ones(count, 50, 70, dtype=torch.bool),
        "keypoints": torch.full((count, 3, 3), 20.0),
        "proposals": torch.tensor([[0.0, 0, 30, 30]]),
        "stuff": torch.ones(50, 70, dtype=torch.int64),
    }
    return {key: value.to(device) for key, value in own.items()}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("name", DETECTORS)
def test_mixed_precision_empty_photos_and_odd_sizes(backend, name):
    model = copy.deepcopy(create(name)).to(backend.device)
    for counts in [1, 0], [0, 0]:  # Several devices need a gradient for every weight.
        model.zero_grad()
        with torch.autocast(backend.device, torch.bfloat16):
            loss = model.loss([example(count, backend.device) for count in counts]).mean()
        loss.backward()
        assert all(own.grad.isfinite().all() for own in model.parameters())

    photos = [torch.rand(3, *size, device=backend.device) for size in ((1, 1), (2, 900), (70, 41))]
    proposals = [torch.zeros(n, 4, device=backend.device) for n in (0, 1, 2)]
    given = [proposals] if "proposals" in registry.lookup(name).takes else []
    with torch.no_grad(), torch.autocast(backend.device, torch.bfloat16):
        for found, photo in zip(model.eval().predict(photos, *given), photos, strict=True):
            assert found["boxes"].dtype == torch.float32
            assert (found["boxes"].cpu() <= torch.tensor(photo.shape[:0:-1] * 2) + 1e-3).all()
    with pytest.raises(ValueError, match=r"floating \[3, H, W\] tensors"):
        model.predict([torch.rand(70, 41, 3)])
