"""Keypoint AP on skeletons other than COCO's, through the metric and `pyops eval`."""

import json

import numpy as np
import pytest
import torch

from pyops.metrics import AveragePrecision, keypoint_sigmas
from pyops.metrics.keypoints import COCO_SIGMAS
from tests.metrics.test_detection import evaluated, write

PARTS = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
COCO_NAMES = ["nose", *[f"{side}_{part}" for part in PARTS for side in ("left", "right")]]


def test_cocos_sigmas_are_pycocotools():
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    assert list(COCO_SIGMAS) == pytest.approx(cocoeval.Params("keypoints").kpt_oks_sigmas)


@pytest.mark.parametrize(
    ("category", "count", "expected"),
    [
        ({"keypoints": COCO_NAMES}, None, COCO_SIGMAS),
        ({"keypoints": COCO_NAMES[::-1]}, None, COCO_SIGMAS[::-1]),
        ({"keypoints": [n.replace("left_", "L ").title() for n in COCO_NAMES]}, None, COCO_SIGMAS),
        ({}, 17, COCO_SIGMAS),
        ({}, 4, [0.07] * 4),
        ({"keypoints": COCO_NAMES[:5]}, None, [0.07] * 5),
        ({"keypoints": list("abcdefghijklmnopq")}, None, [0.07] * 17),
        ({"keypoints": COCO_NAMES, "sigmas": [0.1] * 17}, None, [0.1] * 17),
    ],
)
def test_a_categorys_sigmas(category, count, expected):
    assert keypoint_sigmas(category, count) == list(expected)


@pytest.mark.parametrize("sigmas", [[0.1], [0.1, 0], [0.1, float("nan")], [0.1, None], 0.1])
def test_wrong_sigmas_are_refused(sigmas):
    with pytest.raises(ValueError, match="sigmas"):
        keypoint_sigmas({"keypoints": ["a", "b"], "sigmas": sigmas})


def one_object(folder, points, **fields):
    annotation = {
        "id": 1,
        "image_id": 1,
        "category_id": 1,
        "keypoints": [value for x, y in points for value in (x, y, 2)],
        "bbox": [20, 20, 60, 50],
        "area": 3000,
    }
    content = {
        "images": [{"id": 1, "height": 99, "width": 99}],
        "categories": [{"id": 1, "keypoints": [f"corner{n}" for n in range(len(points))]}],
        "annotations": [annotation | fields],
    }
    return write(folder / "truth.json", content)


def found_at(points):
    keypoints = torch.tensor([[[x, y, 1.0] for x, y in points]])
    boxes, labels = torch.tensor([[20.0, 20, 80, 70]]), torch.tensor([1])
    return [{"boxes": boxes, "scores": torch.ones(1), "labels": labels, "keypoints": keypoints}], [
        1
    ]


def test_four_corners_five_pixels_off(tmp_path):
    """Their OKS is exp(-25 / (2 * 3000 * 0.14^2)) = 0.81, which passes seven thresholds."""
    corners = [(20, 20), (80, 20), (80, 70), (20, 70)]
    metric = AveragePrecision(one_object(tmp_path, corners), "keypoints")
    assert float(metric(*found_at([(x + 3, y + 4) for x, y in corners]))["AP"]) == pytest.approx(
        0.7
    )


def test_keypoints_in_a_level_line_have_a_scale(tmp_path):
    line = [(20, 20), (50, 20), (80, 20)]
    metric = AveragePrecision(one_object(tmp_path, line, bbox=[20, 20, 60, 0], area=0), "keypoints")
    assert float(metric(*found_at([(x + 1, y) for x, y in line]))["AP"]) == pytest.approx(1)


@pytest.mark.parametrize("count", [13, 18])
def test_a_result_with_another_number_of_keypoints_is_refused(count, tmp_path):
    metric = AveragePrecision(one_object(tmp_path, [(30, 30)] * 17), "keypoints")
    with pytest.raises(ValueError, match="17 keypoints"):
        metric(*found_at([(30, 30)] * count))


def reskeletoned(records, key, kept):
    """The records as category `key`, with only the keypoints `kept`."""
    changed = []
    for record in records:
        points = np.reshape(record["keypoints"], (-1, 3))[kept]
        count = int((points[:, 2] > 0).sum())
        fields = {"category_id": key, "keypoints": points.ravel().tolist(), "num_keypoints": count}
        changed.append(record | fields)
    return changed


def pycocotools_stats(content, records, key, sigmas):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO()
    truth.dataset = json.loads(json.dumps(content))
    truth.createIndex()
    peer = COCOeval(truth, truth.loadRes(json.loads(json.dumps(records))), "keypoints")
    peer.params.catIds, peer.params.kpt_oks_sigmas = [key], np.array(sigmas)
    peer.evaluate()
    peer.accumulate()
    peer.summarize()
    return peer.stats


@pytest.mark.parametrize("pair", ["keypoints_1img", "keypoints_4img"])
def test_each_category_scores_as_pycocotools_does_with_its_sigmas(data, pair, tmp_path):
    """COCO's people, copied into categories with other skeletons."""
    content = json.loads((data / f"coco_eval/{pair}_gt.json").read_text())
    people = json.loads((data / f"coco_eval/{pair}_results.json").read_text())
    given = [0.03, 0.2, 0.05, 0.1, 0.08]
    skeletons = {  # The keypoints that are kept, the category's fields, and its right sigmas.
        1: (range(17), {"keypoints": COCO_NAMES}, COCO_SIGMAS),
        2: (range(5, 17), {"keypoints": COCO_NAMES[5:]}, [0.07] * 12),
        3: ([0, 5, 6, 11, 12], {"keypoints": list("abcde"), "sigmas": given}, given),
        4: (range(16, -1, -1), {"keypoints": COCO_NAMES[::-1]}, COCO_SIGMAS[::-1]),
        5: ([*range(17), 5, 6, 7, 8], {}, [0.07] * 21),
    }
    annotations, records = [], []
    for key, (kept, _, _) in skeletons.items():
        annotations += reskeletoned(content["annotations"], key, list(kept))
        records += reskeletoned(people, key, list(kept))
    content["annotations"] = [record | {"id": n} for n, record in enumerate(annotations, 1)]
    content["categories"] = [{"id": key, **fields} for key, (_, fields, _) in skeletons.items()]
    expected = [pycocotools_stats(content, records, key, s[2]) for key, s in skeletons.items()]

    files = write(tmp_path / "truth.json", content), write(tmp_path / "found.json", records)
    found = evaluated(*files, "keypoints")
    assert [row["ap"] for row in found["classes"]] == pytest.approx([row[0] for row in expected])
    means = np.ma.masked_less(expected, 0).mean(axis=0).filled(-1)
    assert found["stats"] == pytest.approx(means, abs=1e-12)
