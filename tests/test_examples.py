"""The scripts in examples/, run as their guides run them, on small inputs."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image

from pyops.bench import results
from tests.helpers import ROOT, code_blocks

pytestmark = pytest.mark.slow

SMALL_DETECTOR = "fasterrcnn_mobilenet_v3_large_320_fpn"
MODEL_FILE = """
import torch, torchvision

def build(device):
    pool = torchvision.ops.RoIAlign(2, 1, 2)
    maps, boxes = torch.randn(1, 3, 8, 8), torch.tensor([[0.0, 1, 1, 6, 6]])
    def run():
        is_stock = type(pool) is torchvision.ops.RoIAlign
        return {"pooled": [pool(maps, boxes)], "changed": torch.tensor([is_stock, True])}
    return pool, run
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script in an empty folder, and returns what it printed, or else its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")  # The benchmark sets it.

    def run_script(command):
        script, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        printed = capsys.readouterr().out
        return stopped.value.code or printed

    return run_script


def test_speed_up_with_random_weights(run):
    printed = run(f"speed_up.py {SMALL_DETECTOR} --seconds 0")
    assert "pyops: swapped 3 of 3" in printed
    assert "scores [100]: equal to rounding" in printed
    assert "times as fast" in printed


def test_speed_up_with_a_checkpoint(run):
    model = torchvision.models.get_model(SMALL_DETECTOR, weights_backbone=None, num_classes=4)
    model.roi_heads.box_predictor.cls_score.bias.data[0] = 100  # It sees only background.
    torch.save({"model": model.state_dict()}, "model.pth")
    Image.new("L", (64, 64)).save("photo.png")
    command = f"speed_up.py {SMALL_DETECTOR} --weights model.pth --image photo.png --seconds 0"
    assert "Check --classes" in run(command)
    assert "boxes [0, 4]: empty in both" in run(f"{command} --classes 4")


def test_speed_up_with_a_file_names_the_outputs_that_differ(run):
    assert "neither a file nor one of" in run("speed_up.py mine.py")
    Path("mine.py").write_text(MODEL_FILE)
    printed = run("speed_up.py mine.py --seconds 0 --device cpu")
    assert "pooled.0 [1, 3, 2, 2]: equal to rounding" in printed
    assert "changed [2]: 1 of 2 values differ" in printed


def test_fine_tune_and_the_guides_program(run, capsys):
    tiny = "--backbone test_resnet --no-pretrained --steps 1 --batch-size 2 --crop 64 --hold-out 2"
    assert "box_ap" in run(f"fine_tune.py {tiny}")
    assert list(Path("runs/centernet-1").glob("*/0.png.overlay.jpg"))

    (data,) = Path("runs").glob("shapes-*")
    printed = run(f"fine_tune.py {data}/photos {data}/labels.json --model mask_rcnn {tiny}")
    assert "mask_ap" in printed
    recipe = json.loads(Path("runs/mask_rcnn-1/recipe.json").read_text())
    assert (recipe["validation"]["items"], recipe["source"]["items"]) == (":2", "2:")

    shutil.copy(data / "photos/0.png", "photo.jpg")
    (program,) = code_blocks(ROOT / "docs/guides/fine-tune.md", "py")
    exec(program, names := {})
    assert names["detections"]["boxes"].shape[1] == 4


def test_benchmark(run):
    sizes = "--size 64 96 --channels 4 --proposals 8 --candidates 50 --classes 3 --masks 2"
    printed = run(f"benchmark.py {sizes} --dtype bfloat16 --channels-last --seconds 0")
    (path,) = Path("results").glob("*.json")
    assert str(path) in printed
    cases = results.load(path)["cases"]
    assert [case["contenders"]["torchvision"]["agrees"] for case in cases] == [True] * 3
