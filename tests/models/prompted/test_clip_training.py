"""Training `clip` from each source of captions, and opening its runs again."""

import hashlib
import shutil

import pytest
import torch
from PIL import Image

from pyops import models
from tests.helpers import assert_same, run_python
from tests.io.sets import outlines
from tests.models.generated import COLOURS, TINY, failing, scores, succeeding

QUIET = {"device": "cpu", "log": lambda line: None}


def captioned(folder):
    """Photos of one colour each, with a text file that names it."""
    (photos := folder / "photos").mkdir()
    for number in range(6):
        colour = COLOURS[number % 3]
        Image.new("RGB", (48 + number, 40), colour).save(photos / f"{number}.png")
        (photos / f"{number}.txt").write_text(f"{colour}\na {colour} square\n")
    return ["--images", photos, "--labels", photos]


def train(data, folder, model_options, **options):
    options = QUIET | {"crop": 32, "batch_size": 6, "steps": 2, "output": folder} | options
    return models.train("clip", data[1], data[3], model_options=model_options, **options)


def weights(run):
    return models.load(run).state_dict()


def layout(run):
    shapes = sorted((key, list(value.shape)) for key, value in weights(run).items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]


def test_a_backbone_learns_the_names_of_boxes_and_needs_only_its_checkpoint(bert, tmp_path):
    data, encoder = outlines(tmp_path), shutil.copytree(bert, tmp_path / "encoder")
    options = {"steps": 20, "learning_rate": 1e-2, "val_items": "6:", "validate_every": 20}
    run = train(data, tmp_path, TINY | {"text_encoder": encoder}, **options)
    shutil.rmtree(encoder)
    alone = (run / "best.ckpt").rename(tmp_path / "alone.ckpt")
    report = scores(alone, data, "--items=6:")
    assert (report["items"], report["scores"]) == (2, {"accuracy": 1, "mean": 1})
    found = models.predict(alone, data[1] / "7.png", boxes=data[3], output=tmp_path, **QUIET)
    assert [(x["name"], x["category_id"]) for x in found.records] == [("red", 0), ("green", 7)]
    assert "at least two labels" in failing("predict", alone, data[1], "--text=red")
    assert layout(run) == "486e6095"  # Users' checkpoints must always open.

    later = train(data, tmp_path, {}, init=run, learning_rate=0, freeze_norm=True)
    assert_same(weights(later), weights(run))


def test_a_checkpoint_is_fine_tuned_on_captions(clip, tmp_path):
    data, copy = captioned(tmp_path), shutil.copytree(clip, tmp_path / "copy")
    before = scores("clip", data, f"--set=checkpoint={copy}")["scores"]
    run = train(data, tmp_path, {"checkpoint": copy}, steps=25, learning_rate=3e-3)
    shutil.rmtree(copy)
    assert before["accuracy"] < 0.7
    assert set(scores(run, data)["scores"].values()) == {1}
    original = models.create("clip", checkpoint=clip).state_dict()
    assert weights(run)["encoders.net.logit_scale"] != original["encoders.net.logit_scale"]
    assert layout(run) == "2a3e52cf"

    assert "give --text" in failing("predict", run, data[1])
    texts = "--text=red", "--text=blue", "--set=template={}"
    succeeding("predict", run, data[1] / "2.png", *texts, "--output", tmp_path / "results")
    assert '"name": "blue"' in (tmp_path / "results/clip-1/results.json").read_text()

    saved = torch.load(run / "last.ckpt", weights_only=True)
    torch.save(saved | {"configuration": {"checkpoint": {"a/b.json": b"{}"}}}, tmp_path / "damaged")
    with pytest.raises(ValueError, match="is damaged: its configuration"):
        models.load(tmp_path / "damaged")


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_bits(bert, tmp_path):
    def stop(line):
        if line.startswith("step 3/"):
            raise InterruptedError

    data, encoder = captioned(tmp_path), shutil.copytree(bert, tmp_path / "encoder")
    options = TINY | {"text_encoder": encoder}
    whole = train(data, tmp_path, options, steps=4)
    with pytest.raises(InterruptedError):
        train(data, tmp_path, options, steps=4, save_every=2, log=stop)
    shutil.rmtree(encoder)
    assert_same(weights(models.train(resume=tmp_path / "clip-2", **QUIET)), weights(whole))


@pytest.mark.slow
def test_two_ranks_train_as_one_process(bert, tmp_path):
    data, options = outlines(tmp_path), TINY | {"text_encoder": bert}
    alone = train(data, tmp_path, options, steps=3, freeze_norm=True)
    shared = train(data, tmp_path, options, steps=3, freeze_norm=True, prepare_only=True)
    command = "train", "--resume", shared, "--device=cpu", "--devices=2"
    run_python("-m", "pyops", *command, timeout=300)
    # Adam's moments are means of the gradients. Its steps would hide a wrong factor in those.
    saved = [torch.load(run / "last.ckpt", weights_only=True) for run in (shared, alone)]
    moments = [checkpoint["optimizer_states"][0]["state"] for checkpoint in saved]
    assert max(state["exp_avg"].abs().max() for state in moments[1].values()) > 1e-2
    torch.testing.assert_close(*moments, atol=1e-5, rtol=1e-3)


def test_what_cannot_be_learnt_from_leaves_no_run(bert, tmp_path):
    data, options = outlines(tmp_path), TINY | {"text_encoder": bert}
    for wrong, message in [
        ({"batch_size": 1}, "batch_size must be at least 2"),
        ({"class_names": "red"}, "needs at least two different captions"),
        ({"class_names": "red,gren"}, "no category named 'gren'"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(data, tmp_path / "runs", options, **wrong)
    assert not (tmp_path / "runs").exists()
