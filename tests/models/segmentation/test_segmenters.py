"""Each segmenter learns a tiny generated set, and its parts match independent references."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy.spatial.distance import cdist

from pyops import models, reference
from pyops.models.segmentation.unet import border_weights
from tests.models.generated import (
    TINY,
    create,
    outlines,
    predicted,
    scores,
    squares,
    succeeding,
    trained,
)

FAST = "--batch-size=4", "--learning-rate=0.01"


@pytest.mark.parametrize(
    ("model", "options", "least"),
    [
        ("fcn", [], 0.75),
        ("unet", [], 0.85),
        ("segnet", [], 0.6),
        ("sliding_classifier", ["--set=window=32"], 0.5),
    ],
)
@pytest.mark.slow
def test_segmenters(model, options, least, tmp_path):
    data = squares(tmp_path, (0, 500, 60_000), np.uint16)
    run = trained(tmp_path, model, data, *FAST, *options, steps=70)
    found = scores(run, data)
    assert found["scores"]["mean_iou"] > least > found["baseline_scores"]["mean_iou"]

    results, records = predicted(run, tmp_path / "out", tmp_path / "photos/3.png")
    labels, truth = [
        np.asarray(Image.open(p)) for p in (records[0]["map"], tmp_path / "maps/3.png")
    ]
    assert (labels == truth).mean() > least
    assert {r["value"]: r["pixels"] for r in records} == dict(
        zip(*np.unique(labels, return_counts=True), strict=True)
    )
    assert Image.open(results / "3.png.overlay.jpg").size == (96, 96)


def test_a_segmenter_from_cocos_outlines(tmp_path):
    data = outlines(tmp_path)
    run = trained(tmp_path, "unet", data, *FAST, steps=50)
    assert scores(run, data)["scores"]["mean_iou"] > 0.8
    table = succeeding("eval", run, *data, "--confusion-matrix", tmp_path / "matrix.png")
    rows = table[table.index("\nname ") :].splitlines()[2:5]
    assert [row.split()[0] for row in rows] == ["background", "[red]", "$\\green$"]
    assert len(Image.open(tmp_path / "matrix.png").getcolors(2**16)) > 10


@pytest.mark.parametrize("stride", [8, 16, 32])
def test_fcn_fuses_down_to_its_stride(stride):
    model, photos = create("fcn", stride=stride), torch.rand(2, 3, 64, 96)
    for index, layer in enumerate(model.scores):
        torch.nn.init.constant_(layer.bias, 10**index)
    expected = torch.full((2, 3, 64 // stride, 96 // stride), {8: 111.0, 16: 11.0, 32: 1.0}[stride])
    torch.testing.assert_close(model(photos), expected)
    assert model.predict(photos).shape == (2, 64, 96)


def test_the_sliding_classifiers_centre_is_the_classifier():
    torch.manual_seed(1)
    model = models.create("sliding_classifier", window=96, **TINY).eval()
    torch.manual_seed(1)
    classifier, photo = timm.create_model(TINY["backbone"]).eval(), torch.rand(1, 3, 96, 96)
    torch.testing.assert_close(
        model(photo)[..., 1, 1], classifier(model.backbone.normalised(photo))
    )
    assert model(torch.rand(1, 3, 160, 320)).shape == (1, 1000, 5, 10)


def test_border_weights_against_every_distance():
    objects = torch.zeros(40, 70, dtype=torch.int64)
    boxes = [(2, 12, 2, 12, 1), (2, 12, 14, 30, 1), (12, 20, 5, 25, 2), (33, 40, 60, 70, 1)]
    for top, bottom, left, right, value in boxes:
        objects[top:bottom, left:right] = value
    pixels = np.argwhere(np.ones((40, 70)))
    members = [
        np.mgrid[top:bottom, left:right].reshape(2, -1).T for top, bottom, left, right, _ in boxes
    ]
    two = np.sort([cdist(pixels, own).min(axis=1) for own in members], axis=0)[:2].sum(axis=0)
    np.testing.assert_allclose(
        border_weights(objects, 3).flatten(), np.exp(-(two**2) / 18), atol=4e-6
    )
    assert not border_weights(objects == 2, 3).any()


def test_the_loss_weighs_pixels_by_class_and_border():
    model = create("unet").eval()
    model.class_weights.copy_(torch.tensor([1, 2, 4.0]))
    labels, photo = (
        torch.randint(-1, 3, (8, 8)).kron(torch.ones(8, 8, dtype=torch.int64)),
        torch.rand(3, 64, 64),
    )
    example = model.prepare({"photo": photo, "labels": labels, "objects": labels})
    weight = (2.0**labels + 10 * border_weights(labels, 5)) * (labels >= 0)
    logits = torch.nn.functional.interpolate(model(photo[None]), 64, mode="bilinear")
    losses = torch.nn.functional.cross_entropy(
        logits, labels[None], ignore_index=-1, reduction="none"
    )
    loss = model.loss({key: own[None] for key, own in example.items()})
    torch.testing.assert_close(loss.mean(), (losses * weight).sum() / weight.sum())


@pytest.mark.parametrize(
    ("loss", "oracle"),
    [
        ("focal", partial(reference.upsample_cross_entropy, gamma=2)),
        ("dice", reference.dice_loss),
        ("dice_ce", partial(reference.dice_loss, cross_entropy=1)),
    ],
)
def test_the_choice_of_loss(loss, oracle):
    model = create("unet", num_classes=3, loss=loss).eval()
    photos, labels = torch.rand(1, 3, 32, 32), torch.randint(-1, 3, (1, 32, 32))
    with torch.no_grad():
        found = model.loss({"photo": photos, "labels": labels}).mean()
        torch.testing.assert_close(found, oracle(model(photos), labels, ignore_index=-1))
