"""What is particular to each detector, against torchvision and worked examples."""

import copy
import json
import random
from unittest import mock

import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection._utils import overwrite_eps
from torchvision.ops import FrozenBatchNorm2d, box_iou

from tests.models.generated import TINY, dots, outlines, predicted, succeeding  # isort: skip

from pyops import models, render_heatmaps
from pyops.data.crops import boxes_round
from pyops.data.source import Source
from pyops.models._torchvision import without_epsilon
from pyops.models.centernet import centre_heatmaps, focal_loss, radius
from pyops.models.panoptic import merge
from pyops.tasks import Instances, Keypoints
from pyops.tasks.base import Hints
from tests.helpers import Recorder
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


def calibrated(net, photo):
    """With statistics that keep a random network's scores apart."""
    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    target = {"boxes": torch.tensor([[1.0, 1, 50, 50]]), "labels": torch.ones(1).long()}
    with torch.no_grad():
        net([photo, photo.flip(1)], [target] * 2)
    return net.eval()


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("faster_rcnn", "fasterrcnn_mobilenet_v3_large_320_fpn"),
        ("ssd", "ssdlite320_mobilenet_v3_large"),
    ],
)
def test_torchvisions_checkpoints(name, architecture, tmp_path):
    photo, path = torch.rand(3, 90, 120), tmp_path / "model.pth"
    stock = calibrated(
        getattr(detection, architecture)(weights_backbone=None, num_classes=4), photo
    )
    torch.save({"model": {f"module.{k}": v for k, v in stock.state_dict().items()}}, path)
    options = {"backbone": architecture, "weights": path}
    model = models.ready(name, **options)
    with torch.no_grad():
        ours, theirs = model.predict([photo])[0], stock([photo])[0]
    assert (model.names, len(ours["scores"]) > 0) == (["1", "2", "3"], True)
    torch.testing.assert_close(ours["scores"], theirs["scores"], atol=1e-4, rtol=0)
    assert box_iou(ours["boxes"][:5], theirs["boxes"]).amax(dim=1).min() > 0.999

    # For other classes only the last layers start anew, and the run no longer needs the file.
    data, settings = outlines(tmp_path), [f"--set={key}={own}" for key, own in options.items()]
    still = "--steps=1", "--learning-rate=0", "--batch-size=2", "--crop=64", "--freeze-norm"
    succeeding("train", name, *data, *settings, *still, "--output", tmp_path, "--device=cpu")
    _, records = predicted(
        name, tmp_path / "out", tmp_path / "photos/0.png", *settings, "--min-score=0"
    )
    assert {record["name"] for record in records} <= {"1", "2", "3"}
    assert records
    torch.save({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match=f"model.pth does not hold the weights of {architecture}"):
        models.create(name, **options)
    tuned = models.load(tmp_path / f"{name}-1").net
    torch.testing.assert_close(list(tuned.backbone.parameters()), list(stock.backbone.parameters()))


@pytest.mark.parametrize("name", ["mask_rcnn", "keypoint_rcnn"])
def test_checkpoints_with_frozen_normalisation_load_whole(name, tmp_path):
    architecture = f"{name.replace('_', '')}_resnet50_fpn"
    state = getattr(detection, architecture)(weights_backbone=None).state_dict()
    state = {key: own for key, own in state.items() if "num_batches" not in key}
    torch.save(state, tmp_path / "model.pth")
    model = models.ready(name, backbone=architecture, weights=tmp_path / "model.pth")
    assert all(model.net.state_dict()[key].equal(state[key]) for key in list(state)[::20])
    assert model.names[0] == "person"


def test_the_published_weights_are_asked_for(monkeypatch):
    asked, name = [], "fasterrcnn_mobilenet_v3_large_fpn"

    def download(url, **options):
        if asked:
            raise OSError("no network")
        asked.append(url)
        return getattr(detection, name)(weights_backbone=None).state_dict()

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", download)
    assert models.ready("faster_rcnn", backbone=name).names[10:13] == [
        "fire hydrant",
        "",
        "stop sign",
    ]
    assert name in asked[0]
    with pytest.raises(ValueError, match=r"could not be downloaded .* no network"):
        models.create("faster_rcnn", backbone=name)


def test_weights_that_were_trained_without_epsilon():
    theirs, ours, x = FrozenBatchNorm2d(3), torch.nn.BatchNorm2d(3).eval(), torch.randn(2, 3, 4, 4)
    theirs.running_var.copy_(torch.tensor([1e-12, 1e-5, 2]))
    overwrite_eps(theirs, 0.0)
    ours.load_state_dict(without_epsilon(theirs.state_dict()))
    torch.testing.assert_close(ours(x), theirs(x), rtol=1e-5, atol=0)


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
    chance, targets = torch.tensor([0.9, 0.2, 0.3]).double(), torch.tensor([1, 0.5, 0]).double()
    expected = -(torch.tensor([0.01, 0.04 / 16, 0.09]) * torch.tensor([0.9, 0.8, 0.7]).log()).sum()
    assert float(focal_loss(chance.logit(), targets)) == pytest.approx(float(expected))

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


@pytest.mark.parametrize(("count", "kinds"), [(0, 0), (0, 3), (12, 0), (12, 40)])
def test_merging_is_painting_one_segment_at_a_time_without_a_wait_for_each(count, kinds):
    masks = torch.rand(count, 20, 30) < torch.rand(count, 1, 1) * 0.2
    things = {"masks": masks, "labels": torch.randint(4, (count,)), "scores": torch.rand(count)}
    stuff = (torch.rand(20, 30) ** 3 * (kinds + 1)).long()
    order = things["scores"].argsort(descending=True)
    candidates = [
        *[(masks[n], masks[n].sum() / 2, things["labels"][n], things["scores"][n]) for n in order],
        *[(stuff == kind + 1, 0.004 * 600, 5 + kind, 1) for kind in range(kinds)],
    ]
    ids, segments = torch.zeros_like(stuff), []
    for mask, least, label, score in candidates:
        if (free := mask & (ids == 0)).sum() > least:
            segments.append((int(label), float(score), boxes_round(free[None])[0].tolist()))
            ids[free] = len(segments)

    with Recorder() as recorder, mock.patch.object(torch.Tensor, "tolist", None):
        merged = merge(things, stuff, 5)
    assert torch.equal(merged["ids"], ids)
    columns = [merged[key].tolist() for key in ("labels", "scores", "boxes")]
    assert list(zip(*columns, strict=True)) == segments
    waits = "aten::_local_scalar_dense", "aten::bincount", "aten::nonzero"
    assert sum(operator.name() in waits for operator, _ in recorder.calls) <= 3


def test_merging_things_and_stuff():
    rows = ["xxxx......", "..xxxxx...", "xxx......."]
    masks = torch.tensor([[[c == "x" for c in row]] for row in rows])
    things = {
        "masks": masks,
        "labels": torch.tensor([1, 2, 1]),
        "scores": torch.tensor([0.7, 0.6, 0.55]),
    }
    merged = merge(things, torch.tensor([[1, 1, 1, 1, 1, 1, 1, 2, 2, 0]]), 5)
    assert merged["ids"].tolist() == [[1, 1, 1, 1, 2, 2, 2, 3, 3, 0]]
    assert merged["labels"].tolist() == [1, 2, 6]
    assert merged["boxes"].tolist() == [[0, 0, 4, 1], [4, 0, 7, 1], [7, 0, 9, 1]]


def examples(kind, data):
    source = Source(str(data[1]), str(data[3]))
    task = kind.survey(source, 64, Hints(), iter)
    return [task.example(item, random.Random(n)) for n, item in enumerate(task.items(source) * 3)]


def test_boxes_and_masks_move_with_the_photo(tmp_path):
    for example in examples(Instances, outlines(tmp_path)):
        torch.testing.assert_close(
            boxes_round(example["masks"]), example["boxes"], atol=1.3, rtol=0
        )
        for mask, label in zip(example["masks"], example["labels"], strict=True):
            assert example["photo"][:, mask].mean(dim=1).argmax() == label - 1


def test_mirrored_keypoints_change_sides(tmp_path):
    data, swapped = dots(tmp_path), set()
    content = json.loads(data[3].read_text())
    content["categories"][0]["keypoints"] = ["left_eye", "right_eye", "nose"]
    data[3].write_text(json.dumps(content))
    for example in examples(Keypoints, data):
        x, y = example["keypoints"][0, :, :2].long().T
        if min(*x, *y) >= 0 and max(*x, *y) < 64:
            swapped.add(tuple(example["photo"][:, y, x].argmax(dim=0).tolist()))
    assert swapped == {(0, 1, 2), (1, 0, 2)}


def create(name):
    # At 64, SSD's last convolution strides over a 1x1 map. In bfloat16 on the CPU, torch's gradient
    # for that can hold uninitialised memory.
    size = 128 if name == "ssd" else 64
    needed = {"num_classes": 2, "num_stuff": 2, "num_keypoints": 3, "size": size}
    options = {key: own for key, own in needed.items() if key in models.option_names(name)}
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
    given = [[torch.zeros(n, 4, device=backend.device) for n in (0, 1, 2)]] * model.takes_proposals
    with torch.no_grad(), torch.autocast(backend.device, torch.bfloat16):
        for found, photo in zip(model.eval().predict(photos, *given), photos, strict=True):
            assert found["boxes"].dtype == torch.float32
            assert (found["boxes"].cpu() <= torch.tensor(photo.shape[:0:-1] * 2) + 1e-3).all()
    with pytest.raises(ValueError, match=r"floating \[3, H, W\] tensors"):
        model.predict([torch.rand(70, 41, 3)])
