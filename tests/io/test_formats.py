"""YOLO's, Pascal VOC's and instance maps' labels give the scores of COCO's."""

import numpy as np
import pytest
import torch
from PIL import Image

from pyops.io.images import read_photo
from pyops.io.labels import open_labels, open_objects
from pyops.io.source import Source
from pyops.models.detection.data import BoxData, KeypointData, MaskData
from pyops.models.pose.data import PoseData
from tests.io.sets import (
    ColourDetector,
    content_of,
    detector_scores,
    options,
    outlines,
    segmenter_scores,
)
from tests.io.test_images import tagged
from tests.models.generated import COUNT, QUICK, SIDE, changed, dots, failing, squares, succeeding

pytest.importorskip("hotcoco")
NAMES = {0: "red", 7: "green"}


def write_each(data, ending, text_of):
    """A file for each photo, from its annotations."""
    folder = data[1].with_name("labels")
    folder.mkdir()
    for number in range(COUNT):
        annotations = [own for own in content_of(data)["annotations"] if own["image_id"] == number]
        (folder / f"{number}{ending}").write_text(text_of(annotations))
    return folder


def yolo_box(annotation):
    x, y, width, height = np.divide(annotation["bbox"], SIDE)
    return [x + width / 2, y + height / 2, width, height]


def yolo_outline(annotation):
    return np.divide(annotation["segmentation"][0], SIDE)


def yolo(data, numbers_of=yolo_box, names="green\nred\n"):
    def line(own):
        return " ".join([str(int(own["category_id"] == 0)), *[f"{n:.6f}" for n in numbers_of(own)]])

    folder = write_each(data, ".txt", lambda annotations: "\n".join(map(line, annotations)))
    if names:
        (folder / "classes.txt").write_text(names)
    return folder


def voc(data, first=1):
    def element(own):
        x, y, width, height = own["bbox"]
        corners = {"xmin": x + first, "ymin": y + first, "xmax": x + width, "ymax": y + height}
        box = "".join(f"<{key}>{value}</{key}>" for key, value in corners.items())
        part = f"<part><name>hand</name><bndbox>{box}</bndbox></part>"
        return (
            f"<object>{part}<name>{NAMES[own['category_id']]}</name><bndbox>{box}</bndbox></object>"
        )

    size = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>"
    return write_each(
        data,
        ".xml",
        lambda listed: f"<annotation>{size}{''.join(map(element, listed))}</annotation>",
    )


@pytest.mark.parametrize(
    ("convert", "kind"),
    [
        (yolo, BoxData),
        (lambda data: yolo(data, yolo_outline), MaskData),
        (voc, BoxData),
        (lambda data: voc(data, first=0), BoxData),
    ],
    ids=["YOLO boxes", "YOLO outlines", "VOC", "VOC from 0"],
)
def test_the_scores_of_cocos_form(convert, kind, tmp_path):
    data = outlines(tmp_path)
    coco, other = options(data), options(data, convert(data))
    expected, _ = detector_scores(coco, kind=kind)
    assert 0.3 < expected["box_ap"] < 0.9
    for pair in (other, other), (coco, other), (other, coco):
        assert detector_scores(*pair, kind)[0] == expected
    boxes = [[own.objects()[0] for own in kind.survey(d, 96).samples(d)] for d in (coco, other)]
    torch.testing.assert_close(*boxes)


def test_a_segmenter_on_yolos_outlines(tmp_path):
    data = outlines(tmp_path)
    found, _ = segmenter_scores(options(data), options(data, yolo(data, yolo_outline)))
    assert found == segmenter_scores(options(data))[0]


@pytest.mark.parametrize("names", ["[green, red]", "\n  1: red\n  0: green"])
def test_yolos_usual_folders(names, tmp_path):
    data = outlines(tmp_path)
    expected, _ = detector_scores(options(data))
    for folder, name in (yolo(data, names=""), "set/labels/val"), (data[1], "set/images/val"):
        (tmp_path / name).parent.mkdir(parents=True)
        data[1] = folder.rename(tmp_path / name)
    labels = tmp_path / "set/labels/val"
    with pytest.raises(ValueError, match=r"no classes.txt or data.yaml .* --class-names"):
        open_objects(options(data, labels))
    assert detector_scores(options(data, labels, class_names="green,red"))[0] == expected
    (tmp_path / "set/data.yaml").write_text(f"val: images/val\nnames: {names}")
    for given in labels, tmp_path / "set/data.yaml":
        assert detector_scores(options(data, given))[0] == expected


def test_labels_beside_their_photos_and_ones_that_are_missing(tmp_path):
    data = outlines(tmp_path)
    for path in yolo(data).iterdir():
        path.rename(data[1] / path.name.replace("3", "33"))
    _, summary = detector_scores(options(data, data[1]))
    assert "Left out: 1 label file: no photo (33.txt)" in str(summary)
    assert "no file of labels count as empty: 1 (3.png)" in str(summary)
    (data[1] / "0.xml").touch()
    with pytest.raises(ValueError, match=r"several formats: 0.txt, 0.xml"):
        open_objects(options(data, data[1]))


@pytest.mark.parametrize("width", [2, 3])
def test_yolos_poses(width, tmp_path):
    def pose(own):
        points = np.reshape(own["keypoints"], (3, 3)) / [SIDE, SIDE, 1]
        return [*yolo_box(own), *points[:, :width].ravel()]

    data = dots(tmp_path)
    coco, other = options(data), options(data, yolo(data, pose, "figure"))
    if width == 2:  # Without flags they look like outlines.
        with pytest.raises(ValueError, match="kpt_shape"):
            PoseData.survey(other, 64)
        (tmp_path / "data.yaml").write_text("names: [figure]\nkpt_shape: [3, 2]")
    task = PoseData.survey(coco, 64)
    people = [[person[1:] for person in task.samples(d)] for d in (coco, other)]
    torch.testing.assert_close(*people, atol=0.01, rtol=0)
    assert KeypointData.survey(other, 64).sigmas == task.sigmas


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("2.txt", "\n5 0.5 0.5 0.2 0.2", "line 2: its class, 5, has no name"),
        ("2.txt", "0 48 48 20 20", "line 1: coordinates must be fractions"),
        ("2.txt", "0 0,5 0,5 0,2 0,2", "line 1 must be numbers"),
        ("2.txt", "0 0.5 0.5 0.2 0.2 0.9", "line 1: it has 6 numbers"),
        ("2.txt", "0 0.5 0.5 -0.2 0.2", "line 1: its bbox, .* negative width"),
        ("2.txt", "0 0.5 nan 0.2 0.2", "line 1 has a number that is not finite"),
        ("2.xml", "<annotation><object>", "could not be read as XML"),
        ("2.xml", "<annotations/>", "no <annotation> at its root"),
        ("2.xml", "<annotation><object><name>a</name></object></annotation>", "object 1: .*bndbox"),
    ],
)
def test_wrong_records_are_named(name, text, message, tmp_path):
    data = outlines(tmp_path)
    folder = yolo(data) if name.endswith(".txt") else voc(data)
    (folder / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        BoxData.survey(options(data, folder), 64)


def test_difficult_objects_are_not_scored(tmp_path):
    data = outlines(tmp_path)
    path = voc(data) / "0.xml"
    path.write_text(path.read_text().replace("<object>", "<object><difficult>1</difficult>", 1))
    _, summary = detector_scores(options(data, path.parent))
    assert list(map(str, summary.left_out)) == ["1 object of red: marked as difficult"]


def as_one_class(content):
    content["categories"] = [{"id": 3, "name": "square"}]
    for own in content["annotations"]:
        own["category_id"] = 3


def in_palette(image):
    image.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 255])
    return image


def with_void(image):
    image.paste(255, (46, 0, 49, SIDE))
    return image


@pytest.mark.parametrize(
    ("values", "convert"),
    [
        ((0, 1, 2), Image.Image.copy),
        ((0, 255, 128), Image.Image.copy),
        ((0, 1000, 40000), Image.Image.copy),
        ((0, 1, 2), in_palette),
        ((0, 1, 2), lambda image: in_palette(image).convert("RGB")),
        ((0, 1, 2), lambda image: in_palette(image).remap_palette([2, 1, 0])),
        ((0, 1, 2), with_void),
    ],
)
def test_instance_maps(values, convert, tmp_path):
    coco = options(changed(outlines(tmp_path / "a"), as_one_class))
    data = squares(tmp_path / "b", values, np.uint8 if max(values) < 256 else np.uint16)
    for path in list(data[3].iterdir()):
        convert(Image.open(path).copy()).save(path.with_stem(path.stem + "_mask"))
        path.unlink()
    scores = [
        detector_scores(*pair, MaskData, ColourDetector([1, 1]))[0]
        for pair in [(coco, coco), (options(data), options(data)), (options(data), coco)]
    ]
    assert 0.3 < scores[0]["mask_ap"] < 0.9
    assert scores[0] == scores[1] == scores[2]
    assert MaskData.survey(options(data, class_names="person"), 64).names == ["person"]


def test_the_command_trains_on_instance_maps(tmp_path):
    command = "train", "mask_rcnn", *squares(tmp_path), *QUICK, "--output", tmp_path / "runs"
    printed = succeeding(*command, "--class-names=person", "--prepare-only")
    assert ["person", "-", "16", "8"] in map(str.split, printed.splitlines())


def test_instance_maps_need_a_background(tmp_path):
    data = squares(tmp_path, (255, 1, 7))
    with pytest.raises(ValueError, match=r"no background .* --ignore-label"):
        open_objects(options(data))
    assert len(list(open_objects(options(data, ignore_label=[255])).annotations())) == 2 * COUNT


@pytest.mark.parametrize("orientation", [2, 3, 4, 6])
@pytest.mark.parametrize("convert", [lambda data: data[3], yolo, voc])
def test_an_exif_tag_that_the_size_leaves_open(convert, orientation, tmp_path):
    data = outlines(tmp_path)
    labels, (expected, _) = convert(data), detector_scores(options(data))
    Image.open(data[1] / "5.png").copy().save(data[1] / "5.png", exif=tagged(orientation))
    with pytest.raises(ValueError, match=r"5.png has the EXIF .* --exif apply .* --exif ignore"):
        open_labels(options(data, labels))
    assert detector_scores(options(data, labels, exif="ignore"))[0] == expected
    assert detector_scores(options(data, labels, exif="apply"))[0] != expected


@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp"])
def test_exif_and_maps(ending, tmp_path):
    def size(orientation, map_size, map_orientation=1, **others):
        photo = tmp_path / f"a.photo.{ending}"
        Image.new("RGB", (6, 4)).save(photo, exif=tagged(orientation))
        Image.new("L", map_size).save(tmp_path / "a.map.png", exif=tagged(map_orientation))
        data = [None, tmp_path / f"*.photo.{ending}", None, tmp_path / "*.map.png"]
        return read_photo(open_labels(options(data, **others)).images[0].photo).shape[1:]

    assert size(6, (4, 6)) == size(6, (6, 4), 6) == (6, 4)
    assert size(6, (6, 4), exif="ignore") == size(3, (6, 4), 3) == (4, 6)
    with pytest.raises(ValueError, match=r"4 x 6 when upright, .*map.png is for 6 x 4.* --exif"):
        size(6, (6, 4))
    with pytest.raises(ValueError, match="EXIF orientation 3"):
        size(3, (6, 4))


def test_names_in_natural_order_with_any_endings_and_stray_files(tmp_path):
    for name in "10.color.JPG", "10.depth.png", "2.color.jpg", "2.depth.PNG", "9.depth.png":
        Image.new("L", (4, 4)).save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    opened = open_labels(options([None, tmp_path / "*.color.jpg"], tmp_path / "*.depth.png"))
    assert [(own.file_name, own.label_file.name) for own in opened.images] == [
        ("2.color.jpg", "2.depth.PNG"),
        ("10.color.JPG", "10.depth.png"),
    ]
    with pytest.raises(ValueError, match="has no map"):
        open_labels(options([None, tmp_path], tmp_path))


@pytest.fixture
def yolo_set(tmp_path):
    """One photo, whose one box is of class 1."""
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("1 0.5 0.5 0.2 0.2")

    def box_class(names, **others):
        (tmp_path / "classes.txt").write_text(names)
        dataset = open_labels(Source(tmp_path, tmp_path, **others))
        return dataset.categories[1].name

    return box_class


def test_each_line_of_yolos_classes_is_a_class(yolo_set):
    assert yolo_set("1 euro\n2 euro\n5 euro\n\n") == "2 euro"
    assert yolo_set("0 cat\n1 dog\n") == "dog"
    with pytest.raises(ValueError, match="line 2 is blank"):
        yolo_set("cat\n\ndog\nfox")


@pytest.mark.parametrize(("given", "name"), [("dog\ncat", "dog"), ("dog", "dog"), ("a\nb", "b")])
@pytest.mark.parametrize("file", ["chosen.names", "chosen.lst"])
def test_a_file_of_yolos_own_names_does_not_renumber_them(yolo_set, given, name, file, tmp_path):
    (tmp_path / file).write_text(given)
    assert yolo_set("cat\ndog", class_names=str(tmp_path / file)) == name


def test_yolos_poses_are_not_taken_for_outlines(yolo_set, tmp_path):
    (tmp_path / "a.txt").write_text("1 0.5 0.5 0.6 0.5 0.6 0.7 0.5 0.7")
    assert yolo_set("cat\ndog") == "dog"
    (tmp_path / "a.txt").write_text("1 0.5 0.5 0.2 0.2 0.45 0.55 0 0 0.5 0.42")
    with pytest.raises(ValueError, match=r"kpt_shape: \[3, 2\]"):
        yolo_set("cat\ndog")


def test_voc_files_without_any_object(tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png")
    (tmp_path / "a.xml").write_text("<annotation></annotation>")
    assert "has no object" in failing("train", "ssd", "--images", tmp_path, "--labels", tmp_path)
    scoring = "--gt", tmp_path, "--results=a.json", "--iou-type=bbox"
    assert "must be a COCO file" in failing("eval", *scoring)
