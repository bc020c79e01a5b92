"""Torchvision's checkpoints in our detectors."""

import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection._utils import overwrite_eps
from torchvision.ops import FrozenBatchNorm2d, box_iou

from pyops import models
from pyops.models.detection.torchvision_detector import without_epsilon
from tests.models.generated import outlines, predicted, succeeding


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
