"""What `eval` and `predict` read, print and save."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, features

from pyops import models
from tests.models.generated import (
    COUNT,
    failing,
    outlines,
    predicted,
    pyops,
    scores,
    succeeding,
    trained,
)

pytest.importorskip("hotcoco")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return outlines(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def detector(data):
    options = "--set=cells=4", "--batch-size=2", "--no-augment", "--freeze-norm"
    return trained(data[3].parent, "yolo", data, *options, steps=12)


@pytest.fixture(scope="module")
def segmenter(data):
    return trained(data[3].parent, "fcn", data)


def perfect_results(data, folder, count):
    """The true boxes of the first `count` photos, as the options of `eval`."""
    truth = json.loads(data[3].read_text())["annotations"]
    records = [record | {"score": 1} for record in truth if record["image_id"] < count]
    (folder / "results.json").write_text(json.dumps(records))
    return "--gt", data[3], "--results", folder / "results.json", "--iou-type=bbox"


def test_the_display_threshold_cuts_only_the_picture(data, detector, tmp_path):
    results, records = predicted(detector, tmp_path, data[1], "--ids", data[3], "--min-score=1")
    files = "--gt", data[3], "--results", results / "results.json", "--iou-type=bbox"
    expected = scores(detector, data)["scores"]["box_ap"]
    assert json.loads(succeeding("eval", *files, "--json"))["stats"][0] == pytest.approx(expected)
    assert (expected > 0, len(records) > COUNT) == (True, True)
    overlay, photo = [Image.open(p) for p in (results / "0.png.overlay.jpg", data[1] / "0.png")]
    assert np.abs(np.asarray(overlay, float) - np.asarray(photo)).mean() < 10


def test_predict_writes_the_ids_of_the_file_that_it_is_given(data, detector, tmp_path):
    content = json.loads(data[3].read_text())
    for part, key in ("categories", "id"), ("annotations", "category_id"):
        for record in content[part]:
            record[key] = 7 - record[key]
    (other := tmp_path / "other.json").write_text(json.dumps(content))
    results, records = predicted(detector, tmp_path / "out", data[1], "--ids", other)
    ids = {category["name"]: category["id"] for category in content["categories"]}
    assert all(record["category_id"] == ids[record["name"]] for record in records)
    files = "--gt", other, "--results", results / "results.json", "--iou-type=bbox"
    found = json.loads(succeeding("eval", *files, "--json"))["stats"][0]
    assert found == pytest.approx(scores(detector, data)["scores"]["box_ap"])


def test_results_for_a_part_of_the_set(data, tmp_path):
    files = perfect_results(data, tmp_path, 2)
    assert "2 of 8 images have results" in succeeding("eval", *files)
    for options, images, ap in ([], 8, 0.25), (["--items=:2"], 2, 1), (["--items=1:3"], 2, 0.5):
        facts = json.loads(succeeding("eval", *files, *options, "--json"))
        assert (facts["images"], facts["stats"][0]) == (images, pytest.approx(ap, abs=0.01))


@pytest.mark.parametrize("option", ["--curves", "--confusion-matrix", "--examples"])
def test_no_picture_replaces_a_file(option, data, segmenter, tmp_path):
    what = perfect_results(data, tmp_path, 8) if option == "--curves" else [segmenter, *data]
    (tmp_path / "mine.png").write_text("mine")
    for name in "mine", "mine.png":
        assert "mine.png is there already" in failing("eval", *what, option, tmp_path / name)
    assert "must end in" in failing("eval", *what, option, tmp_path / "mine.txt")
    succeeding("eval", *what, option, tmp_path / "new")
    assert Image.open(tmp_path / "new.png").format == "PNG"
    assert (tmp_path / "mine.png").read_text() == "mine"


def test_predict_reads_exactly_the_users_photos(data, segmenter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(segmenter, "runs/fcn-1")
    names = ["a.jfif", "b.PNG", *(["c.avif"] if features.check("avif") else [])]
    for name in names:
        Image.open(data[1] / "0.png").save(name)
    (tmp_path / "linked").symlink_to(data[1])
    expected = {*names, *[f"linked/{number}.png" for number in range(COUNT)]}
    for number in 1, 2:
        succeeding("predict", "runs/fcn-1", ".")
        records = json.loads((tmp_path / f"results/fcn-{number}/results.json").read_text())
        assert {record["file_name"] for record in records} == expected


def test_an_unfinished_run_shows_its_step(data, segmenter, tmp_path):
    saved = torch.load(segmenter / "last.ckpt", weights_only=True)
    saved["global_step"], saved["pyops"]["steps"] = 20, 80
    torch.save(saved, path := tmp_path / "last.ckpt")
    text = "is from step 20 of 80. The run is unfinished"
    assert text in succeeding("eval", path, *data)
    assert text in pyops("predict", path, data[1] / "0.png", "--output", tmp_path).stderr
    facts = scores(path, data)["checkpoint"]
    assert (facts["step"], facts["steps"]) == (20, 80)
    assert "unfinished" not in succeeding("eval", segmenter, *data)


def test_a_photo_whose_name_is_too_long_is_passed_over(tmp_path):
    long, short = tmp_path / f"{'a' * 245}.png", tmp_path / "b.png"
    for path in long, short:
        Image.effect_noise((16, 16), 80).save(path)
    results = models.predict("kmeans", [long, short], output=tmp_path / "results")
    assert list(results.errors) == [long]
    assert (results.folder / "b.png.overlay.jpg").exists()
