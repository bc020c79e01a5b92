"""Runs are never overwritten, resume after any death, and are the same on two ranks."""

import json
import signal
import subprocess
import sys

import pytest
import torch

from pyops import models
from pyops.io import labels
from tests.helpers import ROOT, assert_same, run_python
from tests.models.generated import QUICK, outlines, pyops, scores, squares, succeeding, trained

# Dies in the middle of writing its nth checkpoint.
DYING = """
import os, signal, sys, torch
from pyops.cli import main
saves, save = iter(range(int(sys.argv.pop()) - 1)), torch.save
def dying(content, file):
    if next(saves, None) is None:
        file.write(b"half"), file.flush(), os.kill(os.getpid(), signal.SIGKILL)
    save(content, file)
torch.save = dying
main()
"""


def weights(run):
    return models.load(run).state_dict()


@pytest.mark.parametrize("fatal_save", [1, 3])
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(fatal_save, tmp_path):
    data = squares(tmp_path)
    whole = trained(tmp_path, "fcn", data, steps=7)
    before = (whole / "last.ckpt").read_bytes()
    run = trained(tmp_path, "fcn", data, "--prepare-only", steps=7)
    command = [
        sys.executable,
        "-c",
        DYING,
        "train",
        "--resume",
        run,
        "--save-every=2",
        "--device=cpu",
    ]
    done = subprocess.run([*command, str(fatal_save)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert (run / "last.ckpt").exists() == (fatal_save > 1)

    moved = run.rename(tmp_path / "moved")
    for _ in range(2):
        succeeding("train", "--resume", moved, "--device=cpu", "--workers=1")
    assert_same(weights(moved), weights(whole))
    assert {path.name for path in moved.iterdir()} == {path.name for path in whole.iterdir()}
    assert (whole / "last.ckpt").read_bytes() == before


@pytest.mark.slow
def test_two_gloo_ranks_equal_one_process(tmp_path):
    """The ranks' pixels have different weights, so the mean of their means would differ."""
    data, options = squares(tmp_path, (0, 255, 1)), ("--freeze-norm", "--batch-size=4")
    alone = trained(tmp_path, "fcn", data, *options, "--items=:6", steps=4)
    options = *options, "--val-items=6:", "--validate-every=3"
    shared, command = tmp_path / "fcn-2", ["train", "fcn", *data, *QUICK, *options, "--steps=4"]
    run_python("-m", "pyops", *command, "--output", tmp_path, "--devices=2", timeout=300)
    assert weights(alone)["scores.0.weight"].abs().max() > 1e-3
    torch.testing.assert_close(weights(shared / "last.ckpt"), weights(alone), atol=2e-5, rtol=1e-4)
    assert len(list(tmp_path.glob("fcn-*"))) == 2
    assert (shared / "best.ckpt").exists()


def test_a_file_of_labels_is_parsed_once_for_each_command(tmp_path, monkeypatch):
    data, paths, read_json = outlines(tmp_path), [], labels.read_json
    monkeypatch.setattr(labels, "read_json", lambda path: paths.append(path) or read_json(path))
    trained(tmp_path, "fcn", data, "--val-items=7:", "--batch-size=2", steps=1)
    assert paths == [data[3]]
    run = trained(tmp_path, "fcn", data, "--val-items=7:", "--prepare-only", steps=1)
    succeeding("train", "--resume", run, "--device=cpu")
    assert paths == [data[3]] * 3


def test_mixed_precision(tmp_path):
    data = squares(tmp_path)
    runs = [trained(tmp_path, "fcn", data, f"--precision={p}") for p in ("32-true", "bf16-mixed")]
    exact, mixed = [weights(run)["scores.0.weight"] for run in runs]
    assert 0 < (exact - mixed).abs().mean() < 0.3 * exact.abs().mean()


def test_a_diverged_run_saves_no_broken_weights(tmp_path):
    run = trained(
        tmp_path, "fcn", squares(tmp_path), "--learning-rate=1e30", "--prepare-only", steps=9
    )
    done = pyops("train", "--resume", run, "--save-every=1", "--device=cpu")
    assert (done.exit_code, "training diverged" in done.stderr) == (2, True)
    assert all(parameter.isfinite().all() for parameter in models.load(run).parameters())


def test_checkpoints(tmp_path):
    data = squares(tmp_path)
    path = trained(tmp_path, "fcn", data) / "last.ckpt"
    saved = torch.load(path, weights_only=True)
    assert saved["pyops"] == json.loads(path.with_name("recipe.json").read_text())
    assert saved["pyops"]["format"] == 2
    assert scores(path, data) == scores(path.parent, data)

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for change, message in [
        ({"pyops": saved["pyops"] | {"format": 3}}, "has format 3.* Upgrade pyops"),
        ({"pyops": {"format": 1}}, "is damaged"),
        ({"state_dict": {}}, "does not hold the weights of its fcn"),
        ({"more": Payload()}, "is not a whole checkpoint"),
    ]:
        torch.save(saved | change, tmp_path / "changed")
        with pytest.raises(ValueError, match=f"changed {message}"):
            models.load(tmp_path / "changed")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--crop=70"], "--crop must be a multiple of 32"),
        (["--devices=3"], "multiple of the number of devices, 3"),
        (["--nodes=2"], "--prepare-only"),
        (["--set=stride"], "KEY=VALUE"),
        (["--set=stride=5"], "stride must be one of"),
        (["--set=num_classes=5"], "num_classes comes from the labels"),
        (["--items=9:"], "has 8 photos, and none in 9:"),
        (["--class-names=a,b"], "2 classes are named"),
        (["--resume=runs"], "has settled its"),
    ],
)
def test_a_wrong_option_leaves_no_run(arguments, message, tmp_path):
    done = pyops("train", "fcn", *squares(tmp_path), "--output", tmp_path / "runs", *arguments)
    assert (done.exit_code, message in done.stderr, done.stderr.count("\n")) == (2, True, 1), (
        done.output
    )
    assert not (tmp_path / "runs").exists()


def test_predict_passes_over_a_broken_photo_and_keeps_earlier_results(tmp_path):
    run = trained(tmp_path, "fcn", squares(tmp_path))
    (tmp_path / "photos/4.png").write_bytes(b"cut")
    (tmp_path / "photos/more").mkdir()
    (tmp_path / "photos/5.png").rename(tmp_path / "photos/more/0.png")
    for number in 1, 2:
        done = pyops("predict", run, tmp_path / "photos", "--output", tmp_path / "out")
        assert (done.exit_code, "4.png could not be read" in done.stderr) == (1, True)
        assert len(list((tmp_path / f"out/fcn-{number}").rglob("*.overlay.jpg"))) == 7
