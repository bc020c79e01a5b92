import json

import numpy as np
import pytest
import torch

import pyops


def detections():
    masks = torch.zeros(2, 1, 20, 30)
    masks[0, 0, 2:8, 1:5], masks[1, 0, 10:, 9:] = 0.9, 0.6
    boxes = torch.tensor([[1, 2, 5, 8], [9, 10, 30, 20.0]])
    return {
        "boxes": boxes,
        "scores": torch.tensor([0.75, 0.5]),
        "labels": torch.tensor([1, 0]),
        "masks": masks + 0.05,
    }


def test_records():
    found = {**detections(), "keypoints": torch.arange(12.0).view(2, 2, 3)}
    nothing = {name: tensor[:0] for name, tensor in found.items()}
    records = pyops.to_coco([nothing, found], torch.tensor([5, 6]), np.array([17, 90]))
    assert json.loads(json.dumps(records)) == records
    assert {**records[0], "segmentation": None} == {
        "image_id": 6,
        "category_id": 90,
        "bbox": [1, 2, 4, 6],
        "score": 0.75,
        "segmentation": None,
        "keypoints": [0, 1, 2, 3, 4, 5],
    }
    bools = found["masks"] > 0.5
    for masks in (bools, pyops.encode_rle(bools)):
        assert pyops.to_coco([{**found, "masks": masks}], [6], {0: 17, 1: 90}) == records


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_pycocotools_scores_the_truth_as_perfect(kind):
    coco, cocoeval = (
        pytest.importorskip("pycocotools.coco"),
        pytest.importorskip("pycocotools.cocoeval"),
    )
    records = pyops.to_coco([detections()], [6])
    truth = coco.COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": 6, "height": 20, "width": 30}],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [{**r, "id": i + 1, "iscrowd": 0, "area": 9} for i, r in enumerate(records)],
    }
    truth.createIndex()
    assert [truth.annToMask(a).sum() for a in truth.dataset["annotations"]] == [24, 210]
    evaluation = cocoeval.COCOeval(truth, truth.loadRes(records), kind)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([detections()], [1, 2]), "outputs must be a list of 2 dicts"),
        (
            ([{"loss_mask": 1}], [1]),
            r"outputs\[0\] must be a dict with boxes, .* got \['loss_mask'\]",
        ),
        (([detections()], [1], [17]), "an entry for label 1"),
        (([{**detections(), "scores": torch.ones(1)}], [1]), "entries of one length"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=f"^to_coco: .*{message}"):
        pyops.to_coco(*arguments)
