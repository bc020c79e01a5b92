"""Training and scoring take the same COCO files, and refuse the same ones."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

from pyops import encode_rle, models
from pyops.io.classes import Category, ClassTable
from pyops.metrics import AveragePrecision
from pyops.models.detection.data import BoxData, KeypointData, MaskData
from pyops.models.pose.data import PoseData
from pyops.models.segmentation.data import SegmentationData, open_samples
from tests.io.sets import content_of, detector_scores, options, outlines
from tests.models.generated import (
    SIDE,
    changed,
    dots,
    segments,
    succeeding,
)

pytest.importorskip("hotcoco")
NAN = float("nan")


def as_rle(annotation):
    x, y, width, height = annotation["bbox"]
    mask = torch.zeros(1, SIDE, SIDE, dtype=torch.bool)
    mask[0, y : y + height, x : x + width] = True
    (encoded,) = encode_rle(mask)
    return encoded | {"counts": encoded["counts"].decode()}


def third(**fields):
    """Changes annotations[3]. A function gives the field from the annotation."""

    def change(content):
        own = content["annotations"][3]
        own |= {key: value(own) if callable(value) else value for key, value in fields.items()}

    return change


def each(part, **fields):
    def change(content):
        for own in content[part]:
            own |= {key: value(own) if callable(value) else value for key, value in fields.items()}

    return change


def counts(change):
    return third(segmentation=lambda own: as_rle(own) | {"counts": change(as_rle(own)["counts"])})


def results_for(data):
    records = [own | {"score": 0.9} for own in content_of(data)["annotations"]]
    path = data[3].with_name("results.json")
    path.write_text(json.dumps(records))
    return path


def scored(data, results, iou_type, **others):
    return models.evaluate(gt=data[3], results=results, iou_type=iou_type, log=len, **others)


def fractions(numbers):
    return [number / SIDE for number in numbers]


DAMAGE = {
    "str of bytes": (counts(lambda text: str(text.encode())), "segm", "start with b'"),
    "cut short": (counts(lambda text: text[:-9]), "segm", "counts are damaged"),
    "too long": (counts(lambda text: text + "7"), "segm", "counts are damaged"),
    "not ASCII": (counts(lambda text: "é" + text), "segm", "counts are damaged"),
    "short list": (counts(lambda text: [5, 5]), "segm", "counts are damaged"),
    "negative run": (counts(lambda text: [-1, SIDE**2 + 1]), "segm", "counts are damaged"),
    "no counts": (third(segmentation={"size": [SIDE, SIDE]}), "segm", "segmentation: .*counts"),
    "other size": (third(segmentation={"size": [5, 5], "counts": [25]}), "segm", "mask's size"),
    "no polygons": (third(segmentation=[]), "segm", "no outline"),
    "empty polygon": (third(segmentation=[[]]), "segm", "no outline"),
    "odd polygon": (third(segmentation=[[1, 1, 9, 1, 9, 9, 4]]), "segm", "7 numbers"),
    "NaN corner": (
        third(segmentation=[[1, 1, 9, 1, 9, NAN]]),
        "segm",
        "segmentation must be finite",
    ),
    "far corner": (third(segmentation=[[0, 0, 1e12, 0, 5, 5]]), "segm", "far outside"),
    "negative width": (third(bbox=[9, 9, -4, 4]), "bbox", "bbox, .* negative width"),
    "NaN box": (third(bbox=[9, NAN, 4, 4]), "bbox", "bbox must be finite"),
    "null in box": (third(bbox=[9, None, 4, 4]), "bbox", r"bbox\[1\]: expected"),
    "short box": (third(bbox=[9, 9, 4]), "bbox", "bbox: expected .*length"),
    "unknown image": (third(image_id=99), "bbox", "image_id"),
    "boxes in 0 to 1": (
        each("annotations", bbox=lambda own: fractions(own["bbox"])),
        "bbox",
        "0 and 1",
    ),
    "outlines in 0 to 1": (
        each("annotations", segmentation=lambda own: [fractions(own["segmentation"][0])]),
        "segm",
        "0 and 1",
    ),
    "corners": (
        each("annotations", bbox=lambda own: [*own["bbox"][:2], *own["segmentation"][0][4:6]]),
        "bbox",
        "x1, y1, x2, y2",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_wherever_it_is_read(name, tmp_path):
    (change, iou_type, cause), data = DAMAGE[name], outlines(tmp_path)
    clean, clean_results = tmp_path / "clean.json", results_for(data)
    clean.write_bytes(data[3].read_bytes())
    changed(data, change)
    kind = MaskData if iou_type == "segm" else BoxData
    readers = [
        lambda: kind.survey(options(data), 64),
        lambda: scored(data, clean_results, iou_type),
        lambda: AveragePrecision(data[3], iou_type),
    ]
    if iou_type == "segm":
        readers.append(lambda: SegmentationData.survey(options(data), 64))
    for read in readers:
        with pytest.raises(ValueError, match=rf"coco.json: annotations\[\d+\].*{cause}"):
            read()
    with pytest.raises(ValueError, match=rf"results.json: record \d+: .*{cause}"):
        scored([*data[:3], clean], results_for(data), iou_type)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop("images"), "missing required field `images`"),
        (
            lambda c: c["images"].append(c["images"][0]),
            r"images\[0\] and images\[8\] have the same",
        ),
        (lambda c: c["images"][2].update(file_name="absent.png"), "'absent.png' is not in"),
        (lambda c: c["categories"][1].update(id=0), r"categories\[1\]: its id, 0, is also"),
        (third(category_id=5), r"annotations\[3\]: its category_id, 5, is not listed"),
        (third(category_id=None), r"annotations\[3\].category_id: expected"),
        (third(iscrowd="perhaps"), r"annotations\[3\], on 1.png: iscrowd: expected"),
    ],
)
def test_wrong_files_are_named(change, message, tmp_path):
    with pytest.raises(ValueError, match=f"coco.json: .*{message}"):
        BoxData.survey(options(changed(outlines(tmp_path), change)), 64)


def ids_as_text(content):
    for part, key in ("categories", "id"), ("annotations", "category_id"), ("images", "id"):
        each(part, **{key: lambda own, key=key: str(own[key])})(content)


def ids_as_words(content):
    each("categories", id=lambda own: f"class-{own['id']}")(content)
    each("annotations", category_id=lambda own: f"class-{own['category_id']}")(content)


def other_ids(content):
    each("categories", id=lambda own: 7 - own["id"])(content)
    each("annotations", category_id=lambda own: 7 - own["category_id"])(content)


def split_category(content):
    content["categories"].append({"id": 9, "name": "green "})
    third(category_id=9)(content)


def named(prefix):
    return each("images", file_name=lambda own: prefix + own["file_name"])


HARMLESS = {
    "null sizes": each("images", width=None),
    "sizes as text": each("images", width=str(SIDE), height=float(SIDE)),
    "flat polygons": each("annotations", segmentation=lambda own: own["segmentation"][0]),
    "RLE": each("annotations", segmentation=as_rle),
    "no boxes or areas": each("annotations", bbox=[], area=None),
    "numbers as text": each(
        "annotations", bbox=lambda own: list(map(str, own["bbox"])), iscrowd="0"
    ),
    "other fields": each("annotations", keypoints="none", score=NAN, position={}, name=[], id=None),
    "ids as text": ids_as_text,
    "ids as words": ids_as_words,
    "other ids": other_ids,
    "stray spaces": each("categories", name=lambda own: f" {own['name']}\xa0"),
    "capitals": each("categories", name=lambda own: own["name"].upper()),
    "one class twice": split_category,
    "dot": named("./"),
    "subfolder": named("photos/"),
    "another machine": named("/home/someone/set/"),
    "Windows": named("C:\\set\\photos\\"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_other_spellings_give_the_clean_files_scores(name, tmp_path):
    clean, other = outlines(tmp_path / "a"), changed(outlines(tmp_path / "b"), HARMLESS[name])
    expected, _ = detector_scores(options(clean), kind=MaskData)
    assert 0.3 < expected["mask_ap"] < 0.9
    assert detector_scores(options(clean), options(other), MaskData)[0] == expected
    data = SegmentationData.survey(options(clean), 64)
    maps = [[own.read()[0] for own in data.samples(options(d))] for d in (clean, other)]
    torch.testing.assert_close(*maps)


def test_only_what_the_job_needs_is_checked(tmp_path):
    data = outlines(tmp_path)
    results = results_for(data)
    changed(data, third(segmentation={"counts": "b'"}))
    assert scored(data, results, "bbox")["scores"]["AP"] == 1
    assert BoxData.survey(options(data), 64).names == ["red", "green"]
    assert MaskData.survey(options(data, class_names=["red"]), 64).names == ["red"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings(encoding, tmp_path):
    data = outlines(tmp_path)
    data[3].write_text(data[3].read_text().replace("red", "Fußgänger"), encoding=encoding)
    assert BoxData.survey(options(data), 64).names == ["Fußgänger", "green"]


def test_results_with_names_are_matched_by_them(tmp_path):
    data = outlines(tmp_path)
    changed(data, each("annotations", name=lambda own: "green" if own["category_id"] else "red"))
    results = results_for(data)
    assert scored(changed(data, other_ids), results, "bbox")["scores"]["AP"] == 1


def test_an_id_that_training_ignored_stands_for_its_class(tmp_path):
    clean, other = outlines(tmp_path / "a"), changed(outlines(tmp_path / "b"), other_ids)
    data = SegmentationData.survey(options(clean, ignore_label=7), 64)
    maps = [data.samples(options(d, ignore_label=7))[0].read()[0] for d in (clean, other)]
    assert maps[0].equal(maps[1])
    assert maps[0].unique().tolist() == [-1, 0, 1]


def test_a_class_that_a_file_lacks_is_written_under_an_id_that_it_lacks():
    listed = [Category(3, "blue"), Category(7, "Red")]
    assert ClassTable.of([7, 3], ["green", "red"]).ids_in(listed) == [4, 7]


def test_a_categorys_sigmas_come_from_the_file_that_is_scored(tmp_path):
    given = changed(dots(tmp_path / "a"), each("categories", sigmas=[0.2] * 3))
    for trained_on, scored_on, sigma in (given, dots(tmp_path / "b"), 0.07), (given, given, 0.2):
        people = PoseData.survey(options(trained_on), 64).samples(options(scored_on))
        assert people[0].sigmas == [sigma] * 3


def test_every_class_that_is_not_scored_is_named(tmp_path):
    other = changed(outlines(tmp_path / "b"), lambda c: c["categories"][1].update(name="grean"))
    changed(other, lambda content: content["annotations"][0].update(iscrowd=1))
    _, summary = detector_scores(options(outlines(tmp_path / "a")), options(other, items=":6"))
    assert str(summary).splitlines() == [
        f"{other[3]}: COCO, 6 photos",
        "  class  stored as  objects  photos",
        "  red    0                5       5",
        "  No objects of: green",
        "  Left out: 2 photos: not in the range :6",
        "  Left out: 6 objects of grean: the model has no such class",
        "  Left out: 1 object of red: marked as crowds",
    ]


BRUSHED = {"segmentation": as_rle, "iscrowd": 1}


@pytest.mark.parametrize(
    "change", [each("annotations", **BRUSHED), third(**BRUSHED, attributes={"occluded": False})]
)
def test_brush_masks_marked_as_crowds_are_asked_about(change, tmp_path):
    clean, brushed = outlines(tmp_path / "a"), changed(outlines(tmp_path / "b"), change)
    with pytest.raises(ValueError, match=r"annotations\[\d\].* iscrowd.* --crowds objects"):
        MaskData.survey(options(brushed), 64)
    found, _ = detector_scores(options(brushed, crowds="objects"), kind=MaskData)
    assert found == detector_scores(options(clean), kind=MaskData)[0]
    facts = scored(brushed, results_for(clean), "segm", crowds="objects")
    assert [row["count"] for row in facts["data"]["classes"]] == [8, 8]


@pytest.mark.parametrize("kind", [PoseData, KeypointData])
def test_keypoints_in_a_level_line_are_learnt(kind, tmp_path):
    line = {"keypoints": [20, 40, 2, 50, 40, 2, 80, 40, 2], "bbox": [20, 40, 60, 0], "area": 0}
    dataset = options(changed(dots(tmp_path), each("annotations", **line)))
    samples = kind.survey(dataset, 64).samples(dataset)
    assert (samples.summary.classes[0].count, samples.summary.left_out) == (8, [])


def test_keypoints_are_matched_by_name(tmp_path):
    def reverse(content):
        each("categories", keypoints=lambda own: own["keypoints"][::-1])(content)
        flipped = lambda own: np.reshape(own["keypoints"], (3, 3))[::-1].tolist()  # noqa: E731
        each("annotations", keypoints=flipped)(content)

    clean, other = dots(tmp_path / "a"), changed(dots(tmp_path / "b"), reverse)
    data = PoseData.survey(options(clean), 64)
    people = [[own.keypoints for own in data.samples(options(d))] for d in (clean, other)]
    torch.testing.assert_close(*people)
    changed(other, each("categories", keypoints=list("abc")))
    with pytest.raises(ValueError, match=r"has the keypoints \['a', 'b', 'c'\], and the model"):
        data.samples(options(other))


def test_panoptic_results_are_matched_by_name_and_checked(tmp_path):
    truth, found = segments(tmp_path / "a"), segments(tmp_path / "b")

    def renumber(content):
        each("categories", id=lambda own: 10 - own["id"])(content)
        for own in content["annotations"]:
            each("segments_info", category_id=lambda segment: 10 - segment["category_id"])(own)

    assert scored(truth, changed(found, renumber)[3], "panoptic")["scores"]["pq"] == 1
    Image.new("RGB", (SIDE, SIDE), (5, 0, 0)).save(tmp_path / "b/truth/2.png")
    with pytest.raises(ValueError, match=r"b/truth/2.png has the id 5, which segments_info lacks"):
        scored(truth, found[3], "panoptic")


def test_the_summary_is_printed_and_is_in_the_json(tmp_path):
    data = outlines(tmp_path)
    command = "eval", "--gt", data[3], "--results", results_for(data), "--iou-type=bbox"
    assert re.search(r"green +7 +8 +8", succeeding(*command))
    classes = json.loads(succeeding(*command, "--json"))["data"]["classes"]
    assert classes[1] == {"name": "green", "stored_as": "7", "count": 8, "photos": 8}


def test_cocos_real_outlines_are_pycocotools(data):
    from pycocotools.coco import COCO

    path = data / "coco/annotations/instances_val2017.json"
    peer, dataset = COCO(path), options([None, data / "coco/val2017", None, path])
    samples = open_samples(dataset, None)
    ids = torch.tensor([own.id for own in samples[0].labels.classes.table.classes])
    crowded = [own for own in samples if any(a["iscrowd"] for a in peer.imgToAnns[own.image.id])]
    for sample in samples[:5] + crowded[:2]:
        (labels, objects), annotations = sample.read(), peer.imgToAnns[sample.image.id]
        masks = torch.tensor(np.array([peer.annToMask(own) for own in annotations])).bool()
        assert torch.equal(objects > 0, masks.any(0))
        for mask, annotation in zip(masks, annotations, strict=True):
            assert (ids[labels[mask & (masks.sum(0) == 1)]] == annotation["category_id"]).all()
    crowds = BoxData.survey(dataset, 64).samples(dataset).summary.left_out
    assert sum(own.count for own in crowds) == 10
