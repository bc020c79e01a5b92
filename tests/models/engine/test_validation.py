"""Validation during training, the best checkpoint, and starting from an earlier run."""

import csv
import json
import re
import shutil

import pytest
import torch

from pyops import models
from pyops.models.engine.monitor import Validator
from pyops.models.engine.runs import read_recipe
from tests.helpers import assert_same
from tests.models.generated import (
    QUICK,
    TINY,
    changed,
    depths,
    dots,
    failing,
    outlines,
    scores,
    segments,
    squares,
    succeeding,
    trained,
)

HELD_OUT = "--items=:6", "--val-items=6:", "--batch-size=2"


def step_of(path):
    return torch.load(path, weights_only=True)["global_step"]


def rig_scores(monkeypatch, name, values):
    """Validation gives these in turn, and then the run is interrupted."""
    remaining = list(values)

    def score(self, model):
        if not remaining:
            raise OSError("interrupted")
        return {name: remaining.pop(0)}

    monkeypatch.setattr(Validator, "score", score)


@pytest.mark.parametrize(
    ("model", "make", "name"),
    [
        ("fcn", squares, "mean_iou"),
        ("heatmap_pose", dots, "oks"),
        ("depth", depths, "abs_rel"),
        ("panoptic", segments, "pq"),
    ],
)
def test_validation_scores_as_eval_does_and_leaves_training_alone(model, make, name, tmp_path):
    data, options = make(tmp_path), ["--freeze-norm"] if model == "panoptic" else []
    plain = trained(tmp_path, model, data, "--items=:6", "--batch-size=2", *options)
    run = trained(tmp_path, model, data, *HELD_OUT, *options)
    assert_same(models.load(run / "last.ckpt").state_dict(), models.load(plain).state_dict())

    with open(run / "logs/version_0/metrics.csv") as file:
        history = [float(row[f"val_{name}"]) for row in csv.DictReader(file) if row[f"val_{name}"]]
    assert len(history) == 2
    best = min(history) if model == "depth" else max(history)
    assert scores(run, data, "--items=6:")["scores"][name] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "make", "name", "values"),
    [
        ("fcn", squares, "mean_iou", [0.2, 0.7, 0.3, float("nan"), 0.6]),
        ("depth", depths, "abs_rel", [0.7, 0.2, 0.6, float("nan"), 0.3]),
    ],
)
def test_the_best_checkpoint_survives_a_resume(model, make, name, values, tmp_path, monkeypatch):
    data = make(tmp_path)
    run = trained(tmp_path, model, data, *HELD_OUT, "--prepare-only", steps=5)
    assert "has no checkpoint yet" in failing("eval", run, *data)
    rig_scores(monkeypatch, name, values[:3])
    assert "interrupted" in failing("train", "--resume", run, "--save-every=1", "--device=cpu")
    text = succeeding("eval", run, *data)
    assert "step 2 of 5, the best in validation. The run is unfinished, at step 3." in text

    rig_scores(monkeypatch, name, values[3:])
    succeeding("train", "--resume", run, "--device=cpu")
    assert (step_of(run / "best.ckpt"), step_of(run / "last.ckpt")) == (2, 5)
    assert "unfinished" not in succeeding("eval", run, *data)
    assert "was finished already" in succeeding("train", "--resume", run / "last.ckpt")
    assert_same(models.load(run).state_dict(), models.load(run / "best.ckpt").state_dict())


def test_the_python_interface_and_its_lines(tmp_path):
    _, images, _, labels = squares(tmp_path)
    lines, options = [], {"model_options": TINY, "crop": 64, "batch_size": 2, "output": tmp_path}
    validation = {"val_images": images, "val_labels": labels, "validate_every": 15}
    run = models.train("fcn", images, labels, steps=20, log=lines.append, **options, **validation)
    progress = [line for line in lines if re.fullmatch(r"step \d+/20  loss \S+  \S+ left", line)]
    assert len(progress) == 10
    assert re.findall(r"step (\d+)/20  validation mean_iou", str(lines)) == ["15", "20"]
    assert "8 validation photos are also trained on" in str(lines)

    assert (
        models.evaluate(run, images, labels)["scores"]
        == (scores(run, ["--images", images, "--labels", labels])["scores"])
    )
    results = models.predict(run, images / "0.png", output=tmp_path / "out")
    assert results.records == json.loads((results.folder / "results.json").read_text())
    for wrong, message in [({"steps": 0}, "at least 1"), ({"step": 5}, "no use for --step")]:
        with pytest.raises(ValueError, match=message):
            models.train("fcn", images, labels, **options, **wrong)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("fcn", ["--val-images=a"], "give --val-images and --val-labels"),
        ("fcn", ["--validate-every=3"], "give --val-images and --val-labels"),
        ("fcn", ["--val-items=9:"], "none in 9:"),
        ("fcn", ["--val-items=2:4"], "to train on with --items"),
        ("fcn", ["--val-items=4:", "--val-proposals=a"], "no use for --val-proposals"),
        ("fcn", ["--init=absent"], "absent could not be read"),
        ("ssd", ["--init=a", "--set=weights=b"], "leave out --set weights"),
        ("kmeans", ["--val-items=4:"], "no use for --val-items"),
    ],
)
def test_wrong_validation_leaves_no_run(model, options, message, tmp_path):
    arguments = *squares(tmp_path), *QUICK, "--output", tmp_path / "runs"
    assert message in failing("train", model, *arguments, *options)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("held_out", "others"), [("6:", ":6"), (":2", "2:"), ("-1:", ":-1")])
def test_validation_items_are_not_trained_on(held_out, others, tmp_path):
    run = trained(tmp_path, "fcn", squares(tmp_path), f"--val-items={held_out}", "--prepare-only")
    recipe = read_recipe(run)
    assert (recipe.source.items, recipe.validation.items) == (others, held_out)


def test_validation_photos_need_an_object(tmp_path):
    def empty_the_last_photo(content):
        content["annotations"] = [own for own in content["annotations"] if own["image_id"] != 7]

    data = changed(outlines(tmp_path), empty_the_last_photo)
    arguments = *data, *QUICK, "--val-items=7:", "--output", tmp_path / "runs"
    assert "nothing to score" in failing("train", "centernet", *arguments)


def test_a_run_starts_from_an_earlier_ones_weights(tmp_path):
    data = outlines(tmp_path)
    earlier = trained(tmp_path, "yolo", data, "--set=cells=4", "--batch-size=2")
    weights = models.load(earlier).state_dict()
    still = "--steps=1", "--learning-rate=0", "--freeze-norm", "--batch-size=2"
    options = *data, "--init", earlier, *still, "--prepare-only", "--output", tmp_path
    succeeding("train", "yolo", *options)
    assert "its backbone does not fit" in failing("train", "ssd", *options)
    changed(data, lambda content: content["categories"][0].update(name="cat"))
    assert "The classes differ" in succeeding("train", "yolo", *options)

    shutil.rmtree(earlier)
    for name, new_keys in ("yolo-2", set()), ("yolo-3", {"head.weight", "head.bias"}):
        succeeding("train", "--resume", tmp_path / name, "--device=cpu")
        model = models.load(tmp_path / name)
        assert {k for k, v in model.state_dict().items() if not v.equal(weights[k])} == new_keys
        assert (model.cells, model.transform.size) == (4, 64)
