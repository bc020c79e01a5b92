"""Tiny YOLO models, and data sets of coloured rectangles that they learn in a few steps.

Tests import this before Ultralytics. It keeps that library offline, with no telemetry, update
checks or installs, and undoes what the library does to the rest of the process.
"""

import contextlib
import json
import os
import tempfile
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from pyops.bench.measure import threads


@contextlib.contextmanager
def contained():
    """Building a predictor sets torch's threads, and training its deterministic mode."""
    is_deterministic = torch.backends.cudnn.deterministic
    try:
        with threads(torch.get_num_threads()), mock.patch.dict(os.environ):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.deterministic = is_deterministic


def _import_offline(folder):
    (folder / "Ultralytics").mkdir()
    (folder / "Ultralytics/Arial.ttf").touch()  # Even offline it would download this unused font.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
    with (
        contained(),
        warnings.catch_warnings(),
        np.printoptions(),
        mock.patch.object(torch, "save", torch.save),
        mock.patch.object(Image, "open", Image.open),
    ):
        import_module("ultralytics")
    torch.set_printoptions(profile="default")


if find_spec("ultralytics"):
    _SETTINGS = tempfile.TemporaryDirectory()
    _import_offline(Path(_SETTINGS.name))

SIDE = 64
_HEADS = {
    "detect": ["Detect", ["nc"]],
    "segment": ["Segment", ["nc", 8, 16]],
    "pose": ["Pose", ["nc", "kpt_shape"]],
    "obb": ["OBB", ["nc", 1]],
}
TASKS = tuple(_HEADS)


def write_model(folder, task):
    """One level of stride 8. JSON is YAML too."""
    backbone = [[-1, 1, "Conv", [16, 3, stride]] for stride in (2, 2, 2, 1)]
    layout = {"nc": 2, "reg_max": 4, "backbone": backbone, "head": [[[3], 1, *_HEADS[task]]]}
    path = folder / f"tiny-{task}.yaml"
    path.write_text(json.dumps(layout | ({"kpt_shape": [1, 3]} if task == "pose" else {})))
    return path


def _label(task, corners):
    if task in ("segment", "obb"):
        return corners.flatten().tolist()
    centre = corners.mean(0).tolist()
    box = [*centre, *np.ptp(corners, axis=0)]
    return [*box, *centre, 2] if task == "pose" else box


def write_data(folder, task, photos=8):
    import cv2

    rng = np.random.default_rng(0)
    for name in "images", "labels":
        (folder / name).mkdir()
    for index in range(photos):
        photo, lines = rng.integers(60, size=(SIDE, SIDE, 3), dtype=np.uint8), []
        for kind, place in enumerate(rng.permutation([17, 47])):
            centre, sides = (place, rng.uniform(17, 47)), rng.uniform((18, 12), (26, 16))
            corners = cv2.boxPoints(((*map(float, centre),), (*sides,), rng.uniform(0, 30)))
            cv2.fillPoly(photo, [corners.round().astype(np.int32)], (255 * kind, 200, 0))
            lines.append(" ".join(map(str, [kind, *_label(task, corners / SIDE)])))
        cv2.imwrite(str(folder / f"images/{index}.png"), photo)
        (folder / f"labels/{index}.txt").write_text("\n".join(lines))
    data = {"path": str(folder), "train": "images", "val": "images", "names": ["green", "cyan"]}
    path = folder / "data.yaml"
    path.write_text(json.dumps(data | {"kpt_shape": [1, 3]}))
    return path
