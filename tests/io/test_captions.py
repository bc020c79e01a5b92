"""Captions in COCO's file and in text files."""

import json

import pytest
from PIL import Image

from pyops.io.captions import summarise_captions
from pyops.io.labels import open_objects
from pyops.io.source import Source

CAPTIONS = {"a.jpg": ["A café, at 5.", "2 cats"], "b.jpg": ["1984"]}


@pytest.fixture
def photos(tmp_path):
    for name in *CAPTIONS, "c.jpg", "d.jpg":
        exif = Image.Exif()
        exif[0x0112] = 6  # A caption fits either way up, so nothing is asked.
        Image.new("RGB", (8, 6)).save(tmp_path / name, exif=exif)
    return tmp_path


def coco_file(folder, *more):
    names = *CAPTIONS, "c.jpg", "absent.jpg"
    images = [{"id": n, "file_name": x, "width": 80, "height": 60} for n, x in enumerate(names)]
    texts = [(0, "A café,\n at 5. "), ("1", "1984"), (0, "2 cats"), (2, " "), *more]
    annotations = [{"image_id": key, "caption": text} for key, text in texts]
    path = folder / "captions.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations}))
    return path


def text_files(folder):
    (folder / "a.txt").write_bytes("\ufeffA cafe\u0301, at 5.\r\n\r\n 2 cats".encode())
    (folder / "b.txt").write_text("1984\n")
    (folder / "c.txt").write_text("\n")
    return folder


def opened(photos, labels, **options):
    return open_objects(Source(photos, labels, **options), captions=True)


@pytest.mark.parametrize("write", [coco_file, text_files])
def test_both_forms_give_the_same_captions(write, photos):
    dataset = opened(photos, write(photos))
    assert {image.photo.path.name: image.captions for image in dataset.images} == CAPTIONS
    summary = str(summarise_captions(dataset))
    assert "Left out: 2 photos: no caption (c.jpg, " in summary
    assert "3 captions, 3 of them distinct" in summary
    assert len(opened(photos, write(photos), items="1:").images) == 1
    with pytest.raises(ValueError, match="has no caption for these photos"):
        opened(photos, write(photos), items="2:")
    with pytest.raises(ValueError, match="no use for --class-names"):
        opened(photos, write(photos), class_names="cat,dog")


def test_wrong_files_are_named(photos):
    with pytest.raises(ValueError, match=r"annotations\[4\]: its image_id, 9, is not listed"):
        opened(photos, coco_file(photos, (9, "a")))
    with pytest.raises(ValueError, match=r"annotations\[4\].caption: expected `str`"):
        opened(photos, coco_file(photos, (0, None)))
    with pytest.raises(ValueError, match="Only clip takes captions"):
        open_objects(Source(photos, coco_file(photos)))
    (text_files(photos) / "b.txt").write_text("a cat", "utf-16")
    with pytest.raises(ValueError, match=r"b\.txt is not text in UTF-8"):
        opened(photos, photos)


def test_yolos_labels_are_not_taken_for_captions_even_if_one_is_damaged(photos):
    (photos / "classes.txt").write_text("cat")
    for name in "ab":
        (photos / f"{name}.txt").write_text("0 0.5 .5 2e-1 0.2\n")
    assert opened(photos, photos, exif="apply").format == "YOLO"
    (photos / "a.txt").write_text("0 0.5 oops\n")
    with pytest.raises(ValueError, match=r"a\.txt: line 1"):
        opened(photos, photos, exif="apply")
