"""Which class each value or colour of a label map stands for."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from pyops.io.labels import open_objects
from pyops.io.names import ClassName, read_names
from pyops.models.segmentation.data import SegmentationData
from tests.io.sets import options, outlines, segmenter_scores
from tests.models.generated import SIDE, squares

pytest.importorskip("hotcoco")
PALETTE = [0, 0, 0, 200, 0, 0, 0, 200, 0]
TABLE = "background 0 0 0\nred 200 0 0\ngreen 0 200 0"


def survey(data, **others):
    return SegmentationData.survey(options(data, **others), 64)


def resaved(data, change, pattern="*"):
    for path in data[3].glob(pattern):
        change(Image.open(path).copy()).save(path)
    return data


def in_palette(image):
    image.putpalette(PALETTE)
    return image


def in_colour(image):
    return in_palette(image).convert("RGB")


def reordered(image):
    return in_palette(image).remap_palette([2, 0, 1])


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    scores, _ = segmenter_scores(options(outlines(tmp_path_factory.mktemp("coco"))))
    assert 0.7 < scores["mean_iou"] < 0.9
    return scores


@pytest.mark.parametrize(
    ("values", "others", "classes", "ignored"),
    [
        ((0, 255, 255), {}, {0: "0", 255: "255"}, []),
        ((0, 1, 255), {}, {0: "0", 1: "1"}, [255]),
        ((1, 2, 255), {}, {1: "1", 2: "2"}, [255]),
        ((0, 128, 255), {"ignore_label": []}, {0: "0", 128: "128", 255: "255"}, []),
        ((0, 15, 255), {"ignore_label": [255]}, {0: "0", 15: "15"}, [255]),
        ((0, 1, 3), {"class_names": "a,b,c,d"}, {0: "a", 1: "b", 2: "c", 3: "d"}, []),
        ((0, 1, 2), {"class_names": "a,b,c", "ignore_label": [0]}, {1: "a", 2: "b", 3: "c"}, [0]),
        ((0, 1, 2), {"class_names": "a,b", "ignore_label": [0]}, {1: "a", 2: "b"}, [0]),
        ((0, 1, 2), {"class_names": "void,a,b", "ignore_label": [0]}, {1: "a", 2: "b"}, [0]),
        ((0, 1, 2), {"class_names": "a,b,c", "ignore_label": ["b"]}, {0: "a", 2: "c"}, [1]),
        ((0, 1, 2), {"class_names": "a,b,b"}, {0: "a", 1: "b"}, []),
    ],
)
def test_which_labels_are_classes(values, others, classes, ignored, tmp_path):
    data = squares(tmp_path, values)
    task = survey(data, **others)
    assert (dict(zip(task.values, task.names, strict=True)), task.ignored) == (classes, ignored)
    summary = task.samples(options(data, **others)).summary
    assert [own.count for own in summary.classes] == task.pixels
    assert sum(task.pixels) + sum(own.count for own in summary.left_out) == 8 * SIDE**2


def test_an_ambiguous_255_is_asked_about(tmp_path):
    with pytest.raises(ValueError, match=r"0.png has the label 255, .* --ignore-label"):
        survey(squares(tmp_path / "grey", (0, 128, 255)))
    mixed = squares(tmp_path / "mixed", (0, 1, 1))
    Image.fromarray(np.eye(SIDE, dtype=np.uint8) * 255).save(mixed[3] / "5.png")
    with pytest.raises(ValueError, match=r"5.png has the label 255"):
        survey(mixed)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "maps/2.png").unlink(), "2.png has no map"),
        (lambda folder: (folder / "maps/2.png").write_bytes(b""), "2.png could not be read"),
        (lambda folder: (folder / "photos/2.jpg").touch(), "2.png have the same name"),
        (lambda folder: Image.new("L", (9, 9)).save(folder / "maps/2.png"), "2.png is for 9 x 9"),
        (
            lambda folder: Image.new("RGB", (SIDE, SIDE), "red").save(folder / "maps/2.png"),
            "2.png is in colour, and .* has plain numbers",
        ),
    ],
)
def test_wrong_folders(spoil, message, tmp_path):
    data = squares(tmp_path)
    spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        survey(data)


@pytest.mark.parametrize("trained", [in_palette, in_colour])
@pytest.mark.parametrize("scored", [in_palette, in_colour, reordered])
def test_colours_are_matched(trained, scored, expected, tmp_path):
    a, b = resaved(squares(tmp_path / "a"), trained), resaved(squares(tmp_path / "b"), scored)
    order = (0, 1, 2) if trained is in_palette else (0, 2, 1)
    assert segmenter_scores(options(a), options(b), order)[0] == pytest.approx(expected)


@pytest.mark.parametrize("form", [in_palette, in_colour, reordered, Image.Image.copy])
def test_a_colour_table_gives_the_scores_of_cocos_form(form, expected, tmp_path):
    coco, table = options(outlines(tmp_path / "a")), written(tmp_path / "colours.txt", TABLE)
    maps = options(resaved(squares(tmp_path / "b"), form), class_names=table)
    for pair in (maps, maps), (maps, coco), (coco, maps):
        assert segmenter_scores(*pair)[0] == expected


@pytest.mark.parametrize("form", [reordered, in_colour])
@pytest.mark.parametrize(
    "others",
    [{"class_names": "a,b,c"}, {"ignore_label": [0]}, {"class_names": "b,c", "ignore_label": [0]}],
)
def test_validation_takes_trainings_options_with_another_palette(others, form, tmp_path):
    a, b = resaved(squares(tmp_path / "a"), in_palette), resaved(squares(tmp_path / "b"), form)
    task = survey(a, **others)
    first, second = [task.samples(options(data, **others))[0].read()[0] for data in (a, b)]
    assert first.equal(second)


def test_a_named_class_that_only_the_validation_maps_have(tmp_path):
    a, b = [resaved(squares(tmp_path / str(v), (0, 1, v)), in_palette) for v in (1, 2)]
    classes = survey(a, class_names="a,b,c").samples(options(b)).summary.classes
    assert (classes[2].stored_as, classes[2].count) == ("2 #00c800", 8 * 1600)


def test_a_class_is_ignored_by_its_name(tmp_path):
    data = squares(tmp_path)
    task = survey(data, class_names="a,b,c")
    summary = task.samples(options(data, ignore_label="b")).summary
    assert [own.count for own in summary.classes] == [task.pixels[0], 0, task.pixels[2]]
    with pytest.raises(ValueError, match="--ignore-label d is not the name of a class"):
        task.samples(options(data, ignore_label="d"))


def test_an_optimisers_masks_of_one_bit(tmp_path):
    data = squares(tmp_path, (0, 255, 255))
    task = survey(data)
    assert survey(resaved(data, lambda image: image.convert("1"), "[0-3].png")) == task
    resaved(data, lambda image: image.convert("1"))
    assert [own.count for own in task.samples(options(data)).summary.classes] == task.pixels


def test_real_maps(data):
    camvid = [None, data / "camvid/val", None, data / "camvid/valannot"]
    task = survey(camvid, items=":4", ignore_label=11)
    maps = [np.asarray(Image.open(path)) for path in sorted(camvid[3].iterdir())[:4]]
    assert task.pixels == np.bincount(np.ravel(maps))[task.values].tolist()


def test_each_map_may_have_its_own_palette_or_be_grey(tmp_path):
    data = resaved(resaved(squares(tmp_path), in_palette, "[0-3].png"), reordered, "[4-7].png")
    Image.new("L", (SIDE, SIDE)).save(data[3] / "7.png")
    task = survey(data, class_names=written(tmp_path / "colours.txt", TABLE))
    assert (task.names, task.pixels[1:]) == (["background", "red", "green"], [7 * 1600] * 2)


def test_a_colour_that_the_table_lacks(tmp_path):
    data = resaved(squares(tmp_path), in_colour)
    table = written(tmp_path / "colours.txt", TABLE.replace("0 200 0", "0 0 9"))
    with pytest.raises(
        ValueError, match=r"0.png has the colour #00c800, which --class-names lacks"
    ):
        survey(data, class_names=table)
    assert survey(data, class_names=table, ignore_label=["#00C800"]).pixels[2] == 0
    with pytest.raises(ValueError, match="which colour is which"):
        survey(data, class_names="a,b,c")


def test_names_are_matched_whatever_the_values(expected, tmp_path):
    trained = options(squares(tmp_path / "a"), class_names="ground,red,green")
    other = squares(tmp_path / "b", (30, 20, 10))
    for names in (
        "Green,red ,ground",
        written(tmp_path / "n.txt", "20 = red\n30 = ground\n10 = green"),
    ):
        assert segmenter_scores(trained, options(other, class_names=names))[0] == expected
    assert segmenter_scores(trained, options(outlines(tmp_path / "c")))[0] == expected
    _, summary = segmenter_scores(trained, options(other, class_names="blue,red,ground"))
    assert "12,800 pixels of blue: the model has no such class" in str(summary)
    with pytest.raises(ValueError, match=r"0.png has the label 10, and the model was trained on"):
        segmenter_scores(trained, options(other))


def test_numbers_are_never_taken_for_names(tmp_path):
    maps, coco = options(squares(tmp_path / "a")), options(outlines(tmp_path / "b"))
    for pair in (maps, coco), (coco, maps):
        with pytest.raises(ValueError, match="--class-names"):
            segmenter_scores(*pair)


def test_what_training_ignored_is_ignored_in_scoring(tmp_path):
    data = squares(tmp_path)
    task = survey(data, class_names="red,blue,green", ignore_label=[0])
    for others in {}, {"class_names": "red,blue,green"}:
        classes = task.samples(options(data, **others)).summary.classes
        assert [(own.name, own.stored_as) for own in classes[:2]] == [("red", "1"), ("blue", "2")]


def test_maps_that_number_instances_show_in_the_summary(tmp_path):
    data = squares(tmp_path)
    assert not survey(data).samples(options(data)).summary.notes
    image = Image.open(data[3] / "3.png").copy()
    image.paste(3, (46, 0, 49, 9))
    image.save(data[3] / "3.png")
    assert "number instances" in str(survey(data).samples(options(data)).summary)
    assert survey(data, mask_threshold=1).pixels[1] == 16 * 1600 + 27


@pytest.mark.parametrize(
    "soften",
    [
        lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
        lambda image: image.resize((2 * SIDE,) * 2, Image.BILINEAR).resize((SIDE,) * 2, Image.BOX),
    ],
)
def test_soft_masks_are_asked_about(soften, tmp_path):
    data = resaved(squares(tmp_path, (0, 255, 255)), soften)
    for read in survey, lambda data: open_objects(options(data)):
        with pytest.raises(ValueError, match=r"\d.png seems to have soft edges.* --mask-threshold"):
            read(data)
    assert survey(data, mask_threshold=128).pixels[1] == pytest.approx(16 * 1600, rel=0.01)


PLAIN = [ClassName("road"), ClassName("traffic light")]
NUMBERED = [ClassName("road", 0), ClassName("traffic light", 19)]
COLOURED = [ClassName("road", None, (128, 64, 128)), ClassName("traffic light", None, (0, 9, 0))]


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("a.txt", "\ufeffroad \r\n\r\ntraffic light\r\n", PLAIN),
        ("a.txt", "road, traffic light", PLAIN),
        ("a.json", '["road", "traffic light"]', PLAIN),
        ("a.txt", "0 road\n19 traffic light", NUMBERED),
        ("a.csv", "Id;Name\n0;road\n19;traffic light", NUMBERED),
        ("a.yaml", "names:\n  0: road\n  19: traffic light", NUMBERED),
        ("a.json", '{"road": 0, "traffic light": 19}', NUMBERED),
        ("a.csv", 'name, r, g, b\nroad, 128, 64, 128\n"traffic light", 0, 9, 0', COLOURED),
        ("a.txt", "128 64 128\troad\n0 9 0\t\ttraffic light", COLOURED),
        (
            "a.txt",
            "# label:color_rgb:parts:actions\nroad:128,64,128::\ntraffic light:0,9,0::",
            COLOURED,
        ),
        ("a.json", '{"road": "#804080", "traffic light": [0, 9, 0]}', COLOURED),
    ],
)
def test_files_of_names(name, text, names, tmp_path):
    assert read_names(written(tmp_path / name, text)) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2 3\nb 1 2 3", "'a' and 'b' are both given as"),
        ("a 1 2 3\nb 1 2 300", "line 2: colour"),
        ("a 1 2 3\nb 1 2\nc 4 5 6", "line 2, 'b 1 2', is not like the others"),
        ("\n", "names no class"),
    ],
)
def test_wrong_files_of_names(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"a.txt.* {message}"):
        read_names(written(tmp_path / "a.txt", text))
