"""Each detector learns a tiny generated set through the commands."""

import json

import pytest
import torch

import pyops
from pyops import models
from pyops.io.images import read_photo
from tests.helpers import assert_same
from tests.models.generated import (
    COUNT,
    TINY,
    changed,
    dots,
    failing,
    outlines,
    predicted,
    scores,
    succeeding,
    trained,
)

pytest.importorskip("hotcoco")


FAST = "--batch-size=2", "--no-augment", "--freeze-norm"


def proposals(folder):
    """A grid of squares on each photo."""
    records = [
        {"file_name": f"photos/{number}.png", "bbox": [x, y, 40, 40]}
        for number in range(COUNT)
        for x in (0, 8, 25, 46, 54)
        for y in range(0, 57, 8)
    ]
    (folder / "proposals.json").write_text(json.dumps(records))
    return f"--proposals={folder / 'proposals.json'}"


@pytest.mark.parametrize(
    ("model", "options"),
    [("fast_rcnn", []), ("ssd", []), ("yolo", ["--set=cells=4"]), ("centernet", [])],
)
@pytest.mark.slow
def test_box_detectors(model, options, tmp_path):
    data = outlines(tmp_path)
    given = [proposals(tmp_path)] if model == "fast_rcnn" else []
    run = trained(tmp_path, model, data, *FAST, *options, *given, steps=80)
    found = scores(run, data, *given)
    assert found["scores"]["box_ap50"] > 0.8 > 0.4 > found["baseline_scores"]["box_ap50"]

    everything = tmp_path / "photos", "--ids", data[3], "--min-score=0", *given
    results, records = predicted(run, tmp_path / "out", *everything)
    assert {(r["category_id"], r["name"]) for r in records} == {(0, "[red]"), (7, "$\\green$")}
    files = "--gt", data[3], "--results", results / "results.json"
    again = json.loads(succeeding("eval", *files, "--iou-type=bbox", "--json"))
    assert again["stats"][0] == pytest.approx(found["scores"]["box_ap"])


@pytest.mark.slow
def test_mask_rcnn_scores_the_same_with_torchvisions_ops(tmp_path):
    data = outlines(tmp_path)
    run = trained(tmp_path, "mask_rcnn", data, *FAST, steps=60)
    found = scores(run, data)["scores"]
    assert min(found["box_ap50"], found["mask_ap50"], found["ap_r"]) > 0.8

    model = models.load(run)
    assert "mask paste" in str(pyops.unpatch(model))
    metric = pyops.metrics.AveragePrecision(data[3], "segm", category_ids={1: 0, 2: 7})
    with torch.no_grad():
        for number in range(COUNT):
            metric.update(model.predict([read_photo(tmp_path / f"photos/{number}.png")]), [number])
    assert float(metric.compute()["AP"]) == pytest.approx(found["mask_ap"], abs=1e-3)

    # Categories are known by their names, whatever their ids in another file.
    def renumber(content):
        for own in content["annotations"]:
            own["category_id"] = 7 - own["category_id"]
        for own in content["categories"]:
            own["id"] = 7 - own["id"]

    assert scores(run, changed(data, renumber))["scores"] == pytest.approx(found)
    changed(data, lambda content: [own.update(name="cat") for own in content["categories"]])
    assert "has none of the model's categories, [red]" in failing("eval", run, *data)


@pytest.mark.slow
def test_keypoint_rcnn(tmp_path):
    data = dots(tmp_path)
    run = trained(tmp_path, "keypoint_rcnn", data, *FAST, steps=90)
    found = scores(run, data)
    assert found["scores"]["keypoint_ap50"] > 0.8 > found["baseline_scores"]["keypoint_ap50"]
    _, records = predicted(run, tmp_path / "out", tmp_path / "photos/0.png")
    truth = json.loads(data[3].read_text())["annotations"][0]
    assert records[0]["keypoints"] == pytest.approx(truth["keypoints"], abs=6)


def test_a_resumed_detector_samples_the_same_boxes(tmp_path, monkeypatch):
    data, options = outlines(tmp_path), ["--batch-size=1"]
    whole = trained(tmp_path, "faster_rcnn", data, *options, steps=4)
    run = trained(tmp_path, "faster_rcnn", data, *options, "--prepare-only", steps=4)
    saves, save = [], torch.save

    def once(content, file):
        if saves:
            raise OSError("the disk is full")
        saves.append(save(content, file))

    with monkeypatch.context() as context:
        context.setattr(torch, "save", once)
        assert "disk is full" in failing("train", "--resume", run, "--save-every=2", "--device=cpu")
    succeeding("train", "--resume", run, "--device=cpu")
    assert_same(models.load(run).state_dict(), models.load(whole).state_dict())


@pytest.mark.parametrize(
    ("model", "change", "options", "message"),
    [
        ("yolo", None, ["--class-names=dog"], "has no category named 'dog'"),
        ("yolo", None, ["--proposals=a.json"], "yolo has no use for --proposals"),
        ("yolo", None, ["--set=size=128"], "size comes from --crop"),
        ("yolo", {"bbox": [0, 0, -5, 5]}, [], "has a negative width or height"),
        ("yolo", {"iscrowd": 1}, [], "has no object to learn"),
        ("mask_rcnn", {"segmentation": []}, [], "it has no outline or mask"),
        ("keypoint_rcnn", None, [], "no annotation has keypoints"),
        ("panoptic", None, [], "it has no segments_info"),
        ("fast_rcnn", None, ["--proposals=absent.json"], "absent.json"),
        ("ssd", None, ["--set=weights=a.pth"], "backbone must be one of ssd300_vgg16"),
        ("sam", None, [], "sam needs no training"),
    ],
)
def test_wrong_data_leaves_no_run(model, change, options, message, tmp_path):
    data = outlines(tmp_path)
    changed(data, lambda content: [own.update(change or {}) for own in content["annotations"]])
    assert message in failing("train", model, *data, "--output", tmp_path / "runs", *options)
    assert not (tmp_path / "runs").exists()


def test_an_untrained_detector_predicts_nothing(tmp_path):
    for name, options in ("yolo", []), ("ssd", [f"--set={k}={v}" for k, v in TINY.items()]):
        assert "has not been trained" in failing("predict", name, tmp_path, *options)
