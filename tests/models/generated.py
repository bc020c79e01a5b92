"""Tiny data sets with known answers, and the command that trains on them."""

import json
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw

from pyops import models
from tests.cli.test_commands import pyops

SIDE, COUNT = 96, 8
COLOURS = ("red", "lime", "blue")
#: One of timm's own test networks: a ResNet of 0.4 million weights.
TINY = {"backbone": "test_resnet", "pretrained": False}
QUICK = [f"--set={key}={value}" for key, value in TINY.items()] + ["--crop=64", "--device=cpu"]
SEGMENTERS = "fcn", "unet", "segnet", "sliding_classifier"


def create(name, **options):
    classes = {"num_classes": 3} if name in SEGMENTERS else {}
    return models.create(name, **TINY | classes | options)


def _scene(folder, number):
    """A red and a green square on grey noise, and the squares' boxes."""
    rng = random.Random(number)
    noise = np.random.default_rng(number).integers(100, 140, (SIDE, SIDE, 3), np.uint8)
    photo, boxes = Image.fromarray(noise), []
    for colour, left in zip(COLOURS, rng.sample([0, 50], 2), strict=False):
        x, y = left + rng.randint(0, 5), rng.randint(0, 52)
        boxes.append((x, y, x + 40, y + 40))
        photo.paste(colour, boxes[-1])
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    photo.save(folder / f"photos/{number}.png")
    return boxes


def squares(folder, values=(0, 1, 2), dtype=np.uint8):
    """Maps with a value for the ground and for each square."""
    (folder / "maps").mkdir(parents=True)
    for number in range(COUNT):
        labels = np.full((SIDE, SIDE), values[0], dtype)
        for value, (x1, y1, x2, y2) in zip(values[1:], _scene(folder, number), strict=True):
            labels[y1:y2, x1:x2] = value
        Image.fromarray(labels).save(folder / f"maps/{number}.png")
    return ["--images", folder / "photos", "--labels", folder / "maps"]


def _coco(folder, categories, annotations):
    images = [
        {"id": n, "file_name": f"{n}.png", "height": SIDE, "width": SIDE} for n in range(COUNT)
    ]
    annotations = [{"id": i, **annotation} for i, annotation in enumerate(annotations)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "coco.json").write_text(json.dumps(content))
    return ["--images", folder / "photos", "--labels", folder / "coco.json"]


def outlines(folder):
    pytest.importorskip("pycocotools")
    annotations = [
        {"image_id": number, "category_id": key, "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
        | {"bbox": [x1, y1, 40, 40], "area": 1600}
        for number in range(COUNT)
        for key, (x1, y1, x2, y2) in zip((0, 7), _scene(folder, number), strict=True)
    ]
    return _coco(folder, [{"id": 0, "name": "[red]"}, {"id": 7, "name": "$\\green$"}], annotations)


def segments(folder):
    """In COCO's panoptic format: the squares are things, and the ground is stuff."""
    (folder / "truth").mkdir(parents=True)
    annotations = []
    for number in range(COUNT):
        ids = Image.new("RGB", (SIDE, SIDE), (0, 0, 1))
        listed = [{"id": 2**16, "category_id": 9, "bbox": [0, 0, SIDE, SIDE]}]
        for key, box in enumerate(_scene(folder, number), 1):
            ids.paste((0, key, 0), box)
            listed.append({"id": 256 * key, "category_id": key, "bbox": [*box[:2], 40, 40]})
        ids.save(folder / f"truth/{number}.png")
        name = f"{number}.png"
        annotations.append({"image_id": number, "file_name": name, "segments_info": listed})
    names = {1: "red", 2: "green", 8: "sky", 9: "ground"}
    categories = [{"id": key, "name": own, "isthing": int(key < 8)} for key, own in names.items()]
    data = _coco(folder, categories, annotations)
    return [*data[:3], data[3].rename(folder / "truth.json")]


def changed(data, change):
    """Lets `change` edit the COCO file."""
    content = json.loads(data[3].read_text())
    change(content)
    data[3].write_text(json.dumps(content))
    return data


def dots(folder):
    """One figure to a photo, whose keypoints are a dot of each colour."""
    annotations = []
    (folder / "photos").mkdir(parents=True)
    for number in range(COUNT):
        rng, photo, points = random.Random(number), Image.new("RGB", (SIDE, SIDE), "grey"), []
        for colour, left in zip(COLOURS, rng.sample([20, 46, 72], 3), strict=True):
            points += [left + rng.uniform(-3, 3), rng.uniform(20, 76), 2]
            ImageDraw.Draw(photo).circle(points[-3:-1], 9, colour)
        photo.save(folder / f"photos/{number}.png")
        box = {"bbox": [8, 8, 80, 80], "area": 6400}
        annotations.append({"image_id": number, "category_id": 1, "keypoints": points, **box})
    return _coco(
        folder, [{"id": 1, "keypoints": COLOURS, "skeleton": [[1, 2], [2, 3]]}], annotations
    )


def depths(folder):
    """In millimetres. The red square's depth is missing."""
    return squares(folder, (3000, 0, 1000), np.uint16)


def succeeding(*arguments):
    done = pyops(*arguments)
    assert done.exit_code == 0, (done.output, done.exception)
    return done.stdout


def trained(folder, model, data, *options, steps=2):
    """The new run's folder."""
    succeeding("train", model, *data, *QUICK, f"--steps={steps}", "--output", folder, *options)
    return max(folder.glob(f"{model}-*"), key=lambda run: int(run.name.split("-")[1]))


def failing(*arguments):
    """The one line of the error."""
    done = pyops(*arguments)
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1), (done.output, done.exception)
    return done.stderr


def predicted(run, folder, *arguments):
    succeeding("predict", run, *arguments, "--output", folder, "--device=cpu")
    (results,) = folder.iterdir()
    return results, json.loads((results / "results.json").read_text())


def scores(run, data, *options):
    return json.loads(succeeding("eval", run, *data, "--json", "--device=cpu", *options))
