"""Each classical baseline on a generated scene with a known answer."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from pyops import models
from pyops.io.images import read_photo
from tests.models.generated import (
    TINY,
    changed,
    failing,
    outlines,
    predicted,
    scores,
    squares,
    succeeding,
)

cv2 = pytest.importorskip("cv2")
for module in "sklearn", "skimage", "hotcoco":
    pytest.importorskip(module)
from pyops.models.classical.dpm import distance_transform  # noqa: E402
from pyops.models.classical.hog_svm import blocks  # noqa: E402
from pyops.models.classical.task import match_clusters  # noqa: E402

ODD = [torch.rand(3, *size) for size in ((1, 1), (2, 700), (40, 33))] + [torch.zeros(3, 50, 50)]


def fitted(folder, model, data, *options):
    succeeding("train", model, *data, *options, "--output", folder)
    return folder / f"{model}-1"


@pytest.mark.parametrize(
    ("model", "option"),
    [("kmeans", "clusters=3"), ("gmm", "clusters=3"), ("mean_shift", "bandwidth=50")],
)
def test_clusterings(model, option, tmp_path):
    data, options = [*squares(tmp_path), "--items=:2"], [f"--set={option}", "--set=position=10"]
    found = scores(model, data, *options)
    assert found["scores"] == {"best_match_iou": 1, "one_to_one_iou": 1, "clusters": 3}
    assert found["baseline_scores"]["best_match_iou"] < 0.5
    run = fitted(tmp_path, model, data, *options)
    _, records = predicted(run, tmp_path / "out", tmp_path / "photos/0.png")
    assert sorted(record["pixels"] for record in records) == [1600, 1600, 96**2 - 3200]
    assert [own.shape for own in models.load(run).predict(ODD)] == [own.shape[1:] for own in ODD]


def test_matching_clusters_to_classes():
    best, paired = match_clusters(
        torch.tensor([0, 0, 1, 1, 1, 2, 2]), torch.tensor([0, 0, 0, 0, 1, 0, -1]), 2
    )
    assert best.tolist() == [[5, 0, 0], [1, 0, 0], [0, 0, 0]]
    assert paired.tolist() == [[2, 2, 1], [0, 1, 0], [0, 0, 0]]


def coco(folder, boxes, size):
    images = [
        {"id": n, "file_name": f"{n}.png", "height": size[0], "width": size[1]}
        for n in range(len(boxes))
    ]
    annotations = [
        {"id": n, "image_id": n, "category_id": 3, "bbox": box, "area": box[2] * box[3]}
        for n, box in enumerate(boxes)
    ]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 3}]}
    (folder / "coco.json").write_text(json.dumps(content))
    return ["--images", folder, "--labels", folder / "coco.json"]


def figures(folder):
    """A stick figure whose head wanders, among circles and lines."""
    boxes = []
    for number in range(10):
        rng, photo = random.Random(number), Image.new("RGB", (200, 160), "grey")
        pen, height = ImageDraw.Draw(photo), rng.randint(90, 125)
        for _ in range(4):
            pen.line([rng.randint(0, 200) for _ in range(4)], "white", 3)
            pen.circle([rng.randint(0, 200) for _ in range(2)], 12, "white")
        x, y, unit = rng.randint(40, 160), rng.randint(5, 155 - height), height / 10
        pen.circle((x + rng.uniform(-0.5, 0.5) * unit, y + unit), unit, "black")
        for limb in (0, 2, 0, 6), (0, 6, -2, 10), (0, 6, 2, 10), (-2, 3.5, 2, 3.5):
            pen.line([own * unit + (x, y)[i % 2] for i, own in enumerate(limb)], "black", 7)
        photo.save(folder / f"{number}.png")
        boxes.append([x - 2 * unit, y, 4 * unit, height])
    return coco(folder, boxes, (160, 200))


@pytest.mark.parametrize("model", ["hog_svm", "dpm"])
def test_sliding_windows_find_new_figures(model, tmp_path):
    data = figures(tmp_path)
    run = fitted(tmp_path, model, [*data, "--items=:6"], "--set=rounds=1")
    found = scores(run, [*data, "--items=6:"])
    assert found["scores"]["box_ap50"] > 0.9 > found["baseline_scores"]["box_ap50"]

    # Each window's score is the SVM's on the features that it would be trained on.
    own = models.load(run)
    level = next(own.levels(read_photo(tmp_path / "7.png")))
    for n in 0, int(level.scores.argmax()), len(level.scores) - 1:
        expected = level.features(n) @ own.weights[:-1] + own.weights[-1]
        assert float(level.scores[n]) == pytest.approx(float(expected), abs=1e-4)
    assert [len(found["boxes"]) for found in own.predict(ODD[:2])] == [0, 0]


def test_a_windows_blocks_are_opencvs_descriptor():
    pixels = np.random.default_rng(0).integers(0, 256, (128, 64, 3), np.uint8)
    ours = blocks(torch.from_numpy(pixels).permute(2, 0, 1) / 255)
    theirs = cv2.HOGDescriptor().compute(np.ascontiguousarray(pixels[..., ::-1]))
    assert ours.shape == (36, 15, 7)
    np.testing.assert_allclose(ours.permute(2, 1, 0).flatten(), theirs, atol=1e-6)


@pytest.mark.parametrize("size", [(1, 1), (9, 14), (30, 3)])
@pytest.mark.parametrize("stiffness", [0.002, 0.3, 50])
def test_the_distance_transform_against_brute_force(size, stiffness):
    scores = torch.randn(3, *size).double()
    costs = torch.cat([torch.randn(3, 2), torch.rand(3, 2) + 0.1], dim=1).double() * stiffness
    places = torch.cartesian_prod(*map(torch.arange, size))
    moves = (places[None] - places[:, None]).double()
    paid = torch.einsum("abk,pk->pab", torch.cat([moves, moves**2], dim=2), costs)
    expected, chosen = (scores.flatten(1)[:, None] - paid).max(dim=2)
    best, moved = distance_transform(scores, costs)
    torch.testing.assert_close(best.flatten(1), expected)
    assert moved.flatten(1, 2).equal(places[chosen] - places)


def frames(folder, places):
    """A pyramid 3 m away, and a flat picture of it, which only depth tells from it."""
    y, x = np.mgrid[:60, :60] - 29.5
    for number, (left, top) in enumerate(places):
        photo, depth = Image.new("RGB", (250, 131), "grey"), np.full((131, 250), 3200, np.uint16)
        for start in left, (left + 100) % 190:
            ImageDraw.Draw(photo).ellipse((start + 1, top + 1, start + 58, top + 58), "red")
        depth[top : top + 60, left : left + 60] = 3000 + 6 * np.maximum(abs(x), abs(y))
        photo.save(folder / f"{number}.color.png")
        Image.fromarray(depth).save(folder / f"{number}.depth.png")
    data = coco(folder, [[*place, 60, 60] for place in places], (131, 250))

    def outline(content):
        for image in content["images"]:
            image["file_name"] = f"{image['id']}.color.png"
        angles = np.linspace(0, 6.28, 40)
        circle = np.stack([np.cos(angles), np.sin(angles)], 1) * 30 + np.array(places[0]) + 30
        content["annotations"][0]["segmentation"] = [circle.flatten().tolist()]

    return changed(data, outline)


def test_linemod(tmp_path):
    data = frames(tmp_path, [(20, 30), (133, 51), (0, 0), (189, 70)])
    assert "give --depths" in failing("train", "linemod", *data)
    depths = "--depths", tmp_path / "*.depth.png"
    run = fitted(tmp_path / "runs", "linemod", [*data, "--items=:1"], *depths)
    assert "was trained with --depths" in failing("eval", run, *data)
    found = scores(run, [*data, "--items=1:"], *depths)
    assert found["scores"]["worst_error"] < 5 < 30 < found["baseline_scores"]["median_error"]
    _, records = predicted(run, tmp_path / "runs/out", tmp_path, "--min-score=0.9", *depths)
    assert [record["file_name"][-11:] for record in records] == [f"{n}.color.png" for n in range(4)]
    found = models.load(run).predict(ODD, [own[0] for own in ODD])
    assert [len(own["boxes"]) for own in found] == [0] * 4
    (tmp_path / "2.depth.png").unlink()
    assert "2.color.png has no map" in failing("eval", run, *data, *depths)


@pytest.mark.parametrize(
    ("model", "score", "step"), [("rcnn", "box_ap50", "regress"), ("sds", "ap_r", "refine")]
)
def test_region_classifiers(model, score, step, tmp_path):
    data = outlines(tmp_path)
    results, _ = predicted("selective_search", tmp_path / "boxes", tmp_path / "photos")
    options = [f"--set={key}={own}" for key, own in (TINY | {"side": 64, "most": 40}).items()]
    listed, unseen = f"--proposals={results / 'results.json'}", [*data, "--items=5:"]
    run = fitted(tmp_path, model, [*data, "--items=:5"], *options, listed)
    found = scores(run, unseen, listed)
    assert found["scores"][score] > 0.9 > found["baseline_scores"][score]
    assert scores(run, unseen, "--proposals=selective_search") == found
    assert scores(run, unseen, listed, f"--set={step}=false")["scores"][score] > 0.9
    assert "was trained with --proposals" in failing("eval", run, *unseen)
    own, photo, boxes = models.load(run), torch.rand(3, 64, 64), torch.tensor([[0.0, 0, 30, 30]])
    assert own.describe(own.warped(photo, boxes)).equal(
        own.train().describe(own.warped(photo, boxes))
    )
    given = [torch.tensor([[0.0, 0, 1, 1]])[:count] for count in (1, 0, 1, 0)]
    assert [len(own["boxes"]) for own in models.load(run).predict(ODD, given)][1::2] == [0, 0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("hog_svm", [], "it finds one class, and there are 2"),
        ("hog_svm", ["--class-names=[red]", "--steps=5"], "hog_svm has no use for --steps"),
        ("hog_svm", ["--class-names=[red]"], "no object is at least 48 pixels high"),
        ("selective_search", [], "needs no training"),
    ],
)
def test_wrong_use(model, options, message, tmp_path):
    assert message in failing("train", model, *outlines(tmp_path), "--output", tmp_path, *options)


def test_a_model_that_was_not_fitted():
    with pytest.raises(ValueError, match="HogSvm has not been fitted"):
        models.create("hog_svm").predict(ODD)
