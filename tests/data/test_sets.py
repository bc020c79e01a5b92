"""Data sets as people have them give the right labels, or a message with the file and the cause."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

from tests.models.generated import SIDE, dots, outlines, squares  # isort: skip

from pyops.data.labels import labelled_photos
from pyops.data.source import Source
from pyops.models.common import crops
from pyops.models.common.dataset import DatasetOptions
from pyops.models.depth.data import read_depth
from pyops.models.pose.data import PoseData
from pyops.models.segmentation.data import SegmentationData


def source(options, **hints):
    return DatasetOptions(options[1], options[3], **hints)


def survey(options, **hints):
    return SegmentationData.survey(source(options, **hints), 64)


@pytest.mark.parametrize(
    ("values", "hints", "classes", "ignored"),
    [
        ((0, 255, 255), {}, [0, 255], []),
        ((0, 1, 255), {}, [0, 1], [255]),
        ((1, 2, 255), {}, [1, 2], [255]),
        ((0, 128, 255), {"ignore_label": []}, [0, 128, 255], []),
        ((0, 15, 255), {"ignore_label": [255]}, [0, 15], [255]),
        ((0, 1, 3), {"class_names": "abcde", "ignore_label": [1]}, [0, 2, 3, 4], [1]),
    ],
)
def test_which_labels_are_classes(values, hints, classes, ignored, tmp_path):
    task = survey(squares(tmp_path, values), **hints)
    assert (task.values, task.ignored) == (classes, ignored)


def test_an_ambiguous_255_is_asked_about(tmp_path):
    with pytest.raises(ValueError, match=r"0.png has the label 255, .* --ignore-label"):
        survey(squares(tmp_path / "grey", (0, 128, 255)))
    mixed = squares(tmp_path / "mixed", (0, 1, 1))
    Image.fromarray(np.eye(SIDE, dtype=np.uint8) * 255).save(mixed[3] / "5.png")
    with pytest.raises(ValueError, match=r"5.png has the label 255"):
        survey(mixed)


def test_names_in_natural_order_with_any_endings_and_stray_files(tmp_path):
    for name in "10.color.JPG", "10.depth.png", "2.color.jpg", "2.depth.PNG", "9.depth.png":
        Image.new("L", (4, 4)).save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    pairs = Source(str(tmp_path / "*.color.jpg"), str(tmp_path / "*.depth.png")).pairs()
    assert [(a.name, b.name) for a, b in pairs] == [
        ("2.color.jpg", "2.depth.PNG"),
        ("10.color.JPG", "10.depth.png"),
    ]
    with pytest.raises(ValueError, match="has no map of the same name"):
        Source(str(tmp_path), str(tmp_path)).pairs()


@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp"])
def test_exif_rotation(ending, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6, 4)).save(tmp_path / f"a.photo.{ending}", exif=exif)
    given = Source(str(tmp_path / f"*.photo.{ending}"), str(tmp_path / "*.map.png"))
    Image.new("L", (4, 6)).save(tmp_path / "a.map.png")
    assert len(given.pairs()) == 1
    Image.new("L", (6, 4)).save(tmp_path / "a.map.png")
    with pytest.raises(ValueError, match=r"is 4 x 6 when upright, .*a.map.png is for 6 x 4.* EXIF"):
        given.pairs()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "maps/2.png").unlink(), "2.png has no map"),
        (lambda folder: (folder / "maps/2.png").write_bytes(b""), "2.png could not be read"),
        (lambda folder: (folder / "photos/2.jpg").touch(), "2.png have the same name"),
        (
            lambda folder: Image.new("RGB", (SIDE, SIDE), "red").save(folder / "maps/2.png"),
            "2.png is in colour",
        ),
    ],
)
def test_wrong_folders(spoil, message, tmp_path):
    data = squares(tmp_path)
    spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        survey(data)


def test_palettes_must_agree(tmp_path):
    data, colours = squares(tmp_path), [0, 0, 0, 255, 0, 0, 0, 255, 0]

    def recolour(path, palette):
        image = Image.open(path).copy()
        image.putpalette(palette)
        image.save(path)

    for path in data[3].iterdir():
        recolour(path, colours)
    assert survey(data).values == [0, 1, 2]
    recolour(data[3] / "6.png", colours[::-1])
    with pytest.raises(ValueError, match=r"has the colour .* in .*6.png, and another in"):
        survey(data)


def test_a_label_that_the_model_never_saw(tmp_path):
    task, other = survey(squares(tmp_path / "a")), squares(tmp_path / "b", (9, 9, 9))
    with pytest.raises(ValueError, match=r"0.png has the label 9, and the model was trained on"):
        task.example(task.samples(source(other))[0], random.Random(0))


def changed(options, change):
    content = json.loads(options[3].read_text())
    change(content)
    options[3].write_text(json.dumps(content), encoding="utf-8-sig")
    return options


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop("images"), "the file lacks 'images'"),
        (lambda c: c["images"].append(c["images"][0]), "two images have the same id"),
        (lambda c: c["annotations"][3].update(image_id=99), r"annotations\[3\] .* image_id, 99,"),
        (lambda c: c["annotations"][0].update(segmentation=[]), "0.png .* a box and no outline"),
        (lambda c: c["annotations"][0].update(segmentation=[[0, 0, 1e12, 0, 5, 5]]), "far outside"),
        (
            lambda c: c["annotations"][0].update(segmentation={"size": [96, 96], "counts": [5]}),
            "0.png",
        ),
    ],
)
def test_wrong_coco_files(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"coco.json: .*{message}"):
        survey(changed(outlines(tmp_path), change))


def test_cocos_real_outlines_are_pycocotools(data):
    from pycocotools.coco import COCO

    path = data / "coco/annotations/instances_val2017.json"
    peer = COCO(path)
    items = labelled_photos(Source(str(data / "coco/val2017"), str(path)))[0]
    crowded = [item for item in items if any(a["iscrowd"] for a in item.entry.annotations)]
    for item in items[:5] + crowded[:2]:
        labels, objects = item.read()
        masks = torch.tensor(np.array([peer.annToMask(a) for a in item.entry.annotations])).bool()
        assert torch.equal(objects > 0, masks.any(0))
        for mask, annotation in zip(masks, item.entry.annotations, strict=True):
            assert (labels[mask & (masks.sum(0) == 1)] == annotation["category_id"]).all()


def test_real_sensor_depth_has_holes(data):
    depth = read_depth(data / "rgbd_metric/frame-000150.depth.png")
    assert 0.09 < (depth == 0).float().mean() < 0.13
    assert 900 < depth[depth > 0].min() < depth.max() < 3000


def test_a_crop_of_a_map_lies_on_the_crop_of_its_photo():
    values, box = torch.arange(48.0).view(6, 8) + 1, torch.tensor([-2.0, 1, 2, 5])
    cut = crops.cut_map(values, box, 4, 0)
    assert cut[0].tolist() == [0, 0, 9, 10]
    assert torch.equal(crops.cut_photo(values[None], box[None], 4)[0, 0, :, 2:], cut[:, 2:])


def test_mirroring_swaps_left_and_right(tmp_path):
    names = ["left_eye", "right_eye", "nose"]
    given = source(changed(dots(tmp_path), lambda c: c["categories"][0].update(keypoints=names)))
    task = PoseData.survey(given, 64)
    person, seen = task.samples(given)[0], set()
    for seed in range(8):
        example = task.example(person, random.Random(seed))
        x, y = (example["keypoints"] * 64).long().T
        seen.add(tuple(example["photo"][:, y, x].argmax(dim=0).tolist()))
    assert seen == {(0, 1, 2), (1, 0, 2)}
