"""Average precision and panoptic quality, through the metrics and `pyops eval`."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

from pyops import to_coco
from pyops.metrics import AveragePrecision, PanopticQuality
from tests.cli.test_commands import pyops

hotcoco = pytest.importorskip("hotcoco")
BOX = [0, 0, 10, 10]


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def truth(folder, *objects, images=(1, 2, 3)):
    """From (image, box). Every annotation's id is 0."""
    content = {
        "images": [{"id": n, "file_name": "", "height": 400, "width": 400} for n in images],
        "categories": [{"id": 1, "name": "[cat]"}],
        "annotations": [
            {
                "id": 0,
                "image_id": n,
                "category_id": 1,
                "bbox": box,
                "area": box[2] * box[3],
                "segmentation": [[0, 0, 9, 0, 9, 9]],
            }
            for n, box in objects
        ],
    }
    return write(folder / "truth.json", content)


def detections(*boxes):
    """From (x, y, width, height), best first."""
    corners = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    corners[:, 2:] += corners[:, :2]
    count = len(boxes)
    return {
        "boxes": corners,
        "scores": 1 / (1 + torch.arange(count)),
        "labels": torch.ones(count).long(),
    }


def evaluated(truth, results, iou_type, *options):
    done = pyops(
        "eval", "--gt", truth, "--results", results, "--iou-type", iou_type, "--json", *options
    )
    assert done.exit_code == 0, (done.output, done.exception)
    return json.loads(done.stdout)


@pytest.mark.parametrize("pair", ["bbox", "segm", "keypoints_1img", "keypoints_4img"])
def test_pycocotools_figures(data, pair, tmp_path):
    folder = data / "coco_eval"
    expected = json.loads((folder / "expected.json").read_text())[pair]
    files = folder / expected["gt"], folder / expected["results"]
    found = evaluated(*files, expected["iou_type"], "--curves", tmp_path / "curves.png")
    assert found["stats"] == pytest.approx(expected["stats"], abs=1e-12)
    assert np.mean(found["curves"]["0.50"]) == pytest.approx(expected["stats"][1])
    assert len(Image.open(tmp_path / "curves.png").getcolors(2**16)) > 10


def test_areas_and_volumes_by_hand(tmp_path):
    """A hit, a miss, and a box of IoU 0.65, for three objects."""
    objects = [(1, [x, 0, 10, 10]) for x in (0, 50, 100)]
    found = detections(BOX, [200, 0, 9, 9], [50, 0, 10, 6.5])
    scores = AveragePrecision(truth(tmp_path, *objects), areas=True)([found], [1])
    loose, strict = (1 + 2 / 3) / 3, 1 / 3
    assert float(scores["ap_b"]) == pytest.approx(loose)
    assert float(scores["ap_b_vol"]) == pytest.approx((6 * loose + 3 * strict) / 9)


def test_region_areas_against_pycocotools_on_a_fine_grid(data):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    files = [data / f"coco_eval/instances_val2014_{n}.json" for n in ("100", "fakesegm100_results")]
    true = COCO(files[0])
    peer = COCOeval(true, true.loadRes(str(files[1])), "segm")
    peer.params.iouThrs, peer.params.recThrs = np.arange(1, 10) / 10, (np.arange(2520) + 0.5) / 2520
    peer.params.areaRng, peer.params.maxDets = [[0, 1e10]], [100]
    peer.evaluate()
    peer.accumulate()
    areas = np.ma.masked_less(peer.eval["precision"], 0).mean(axis=(1, 2, 3, 4))
    found = evaluated(*files, "segm")["scores"]
    assert (found["ap_r"], found["ap_r_vol"]) == pytest.approx((areas[4], areas.mean()), abs=2e-5)


def test_an_annotation_id_of_0_no_detections_and_a_cap_of_300(tmp_path):
    boxes = [[x, y, 10, 10] for x in range(0, 400, 20) for y in range(0, 200, 20)]
    path = truth(tmp_path, *[("a", box) for box in boxes], images="ab")
    assert AveragePrecision(path, max_detections=300)([detections(*boxes)], ["a"])["AP"] == 1
    assert AveragePrecision(path)([detections(*boxes)], ["a"])["AP"] == pytest.approx(51 / 101)
    assert AveragePrecision(path)([detections()], ["a"])["AP"] == 0
    assert evaluated(path, write(tmp_path / "none.json", []), "bbox")["scores"]["ap_b_vol"] == 0


def test_an_image_that_comes_twice_counts_once(tmp_path):
    once, twice = (AveragePrecision(truth(tmp_path, (1, BOX), (2, BOX))) for _ in range(2))
    outputs = {1: detections(BOX), 2: detections([99, 0, 5, 5], BOX)}
    for metric, images in (once, [1, 2]), (twice, [2, 1, 2]):
        for image in images:
            metric.update([outputs[image]], [image])
    assert 0.5 < once.compute()["AP"] < 1
    torch.testing.assert_close(twice.compute(), once.compute())


def test_a_masks_area_is_its_pixels_in_the_metric_and_the_command(tmp_path):
    """A false diagonal of 90 pixels is a small object, though its box is not."""
    masks = torch.zeros(2, 400, 400, dtype=torch.bool)
    masks[0, 100:190, 100:190], masks[1, :10, :10] = torch.eye(90), True
    found = detections([100, 100, 90, 90], BOX) | {"masks": masks}
    path = truth(tmp_path, (1, BOX))
    content = json.loads(path.read_text())
    content["annotations"][0]["segmentation"] = [[0, 0, 10, 0, 10, 10, 0, 10]]
    write(path, content)
    assert float(AveragePrecision(path, "segm")([found], [1])["APs"]) == pytest.approx(0.5)

    records = to_coco([found], [1])
    outline = [[100, 100, 101, 100, 190, 189, 189, 189]]
    without_box = {key: value for key, value in records[0].items() if key != "bbox"}
    for first in records[0], without_box, records[0] | {"segmentation": outline, "area": 8100}:
        results = write(tmp_path / "found.json", [first, records[1]])
        assert evaluated(path, results, "segm")["scores"]["APs"] == pytest.approx(0.5)


def test_masks_with_boxes_score_as_pycocotools_scores_them_without(data, tmp_path):
    from pycocotools.mask import toBbox

    folder = data / "coco_eval"
    expected = json.loads((folder / "expected.json").read_text())["segm"]
    records = json.loads((folder / expected["results"]).read_text())
    boxed = [record | {"bbox": toBbox(record["segmentation"]).tolist()} for record in records]
    found = evaluated(folder / expected["gt"], write(tmp_path / "found.json", boxed), "segm")
    assert found["stats"] == pytest.approx(expected["stats"], abs=1e-12)


@pytest.mark.parametrize("area", [None, 0])
def test_an_object_without_an_area_is_measured(area, tmp_path):
    box = [0, 0, 200, 200]
    content = json.loads(truth(tmp_path, (1, box)).read_text())
    content["annotations"][0]["area"] = area
    scores = AveragePrecision(write(tmp_path / "truth.json", content))([detections(box)], [1])
    assert (float(scores["APs"]), float(scores["APl"])) == pytest.approx((-1, 1))


@pytest.mark.parametrize(
    ("change", "iou_type", "message"),
    [
        ({"image_id": 9}, "bbox", "record 1: .*image_id, 9, is not in"),
        ({"score": None}, "bbox", "record 1: it has no score"),
        ({"score": float("nan")}, "bbox", "record 1: .*score is NaN"),
        ({"bbox": [0, 0, float("inf"), 1]}, "bbox", "record 1: .*bbox must be finite"),
        (
            {"segmentation": {"size": [5, 5], "counts": "i0"}},
            "segm",
            r"record 1: .*size is \[5, 5\]",
        ),
        ({}, "keypoints", "truth.json: no annotation has keypoints"),
    ],
)
def test_wrong_results_are_named(change, iou_type, message, tmp_path):
    record = {
        "image_id": 1,
        "category_id": 1,
        "bbox": BOX,
        "score": 1,
        "segmentation": [[0, 0, 5, 0, 5, 5]],
    }
    results = write(tmp_path / "found.json", [record, record | change])
    done = pyops(
        "eval", "--gt", truth(tmp_path, (1, BOX)), "--results", results, "--iou-type", iou_type
    )
    assert done.exit_code == 2
    assert re.search(message, done.stderr), done.stderr


def test_the_table_names_classes_and_counts_results_of_other_categories(tmp_path):
    records = [{"image_id": 1, "category_id": key, "bbox": BOX, "score": 1} for key in (1, 5)]
    files = "--gt", truth(tmp_path, (1, BOX)), "--results", write(tmp_path / "found.json", records)
    printed = pyops("eval", *files, "--iou-type=bbox").stdout
    assert ["1", "[cat]", "1.000", "1.000"] in map(str.split, printed.splitlines())
    assert "1 results have a category" in printed


def test_predictions_on_void_are_no_errors():
    segments = [{"id": n, "category_id": 7} for n in (1, 2, 3)]
    metric = PanopticQuality([{"id": 7, "isthing": 1}, {"id": 8, "isthing": 0}])
    scores = metric(
        torch.tensor([1, 1, 2, 2, 3, 3]), segments, torch.tensor([0, 0, 1, 1, 0, 0]), segments[:1]
    )
    assert (scores["pq"], scores["pq_things"], scores["pq_stuff"].isnan()) == (1, 1, True)
    with pytest.raises(ValueError, match="preds has the id 4, with no segment"):
        metric.update(torch.tensor([4]), segments, torch.tensor([1]), segments)
    assert metric.compute()["pq"] == 1


def test_the_rows_of_a_single_category():
    categories, segments = [{"id": 7, "isthing": 1}], [{"id": 1, "category_id": 7}]
    scores = PanopticQuality(categories)(
        torch.tensor([1, 1, 1, 0]), segments, torch.tensor([1, 1, 1, 1]), segments
    )
    expected = {"id": 7, "name": "7", "pq": 0.75, "sq": 0.75, "rq": 1}
    assert PanopticQuality.rows(scores, categories) == [expected]


def test_panoptic_quality_is_hotcocos(data, tmp_path):
    """The predictions are the truth, shifted, with some segments given other categories."""
    true = data / "coco_panoptic/panoptic_examples.json"
    content = json.loads(true.read_text())
    (tmp_path / "found").mkdir()
    for own in content["annotations"]:
        colours = np.roll(Image.open(true.with_suffix("") / own["file_name"]), (3, 6), (0, 1))
        Image.fromarray(colours).save(tmp_path / "found" / own["file_name"])
        for segment in own["segments_info"][::7]:
            segment["category_id"] = 1
    found = write(tmp_path / "found.json", content)
    peer = hotcoco.panoptic.PanopticEval(true, found)
    peer.evaluate()
    expected = [
        peer.results()[part][name]
        for part in ("All", "Things", "Stuff")
        for name in ("pq", "sq", "rq")
    ]
    assert 0.2 < expected[0] < 0.8
    assert evaluated(true, found, "panoptic")["stats"] == pytest.approx(expected, abs=1e-12)
