"""Panoptic FPN, and its merging of things and stuff."""

import json
from unittest import mock

import pytest
import torch
from PIL import Image

from pyops.models.common.crops import mask_boxes
from pyops.models.panoptic.model import merge
from tests.helpers import Recorder
from tests.models.generated import (
    failing,
    predicted,
    scores,
    segments,
    succeeding,
    trained,
)

pytest.importorskip("hotcoco")


FAST = "--batch-size=2", "--no-augment", "--freeze-norm"


@pytest.mark.slow
def test_panoptic_results_are_in_cocos_format(tmp_path):
    data = segments(tmp_path)
    run = trained(tmp_path, "panoptic", data, *FAST, steps=50)
    found = scores(run, data)
    assert found["scores"]["pq"] > 0.7 > 0.3 > found["baseline_scores"]["pq"]

    results, records = predicted(run, tmp_path / "out", tmp_path / "photos", "--ids", data[3])
    files = "--gt", data[3], "--results", results / "panoptic.json"
    again = json.loads(succeeding("eval", *files, "--iou-type=panoptic", "--json"))
    assert again["scores"]["pq"] == pytest.approx(found["scores"]["pq"])
    part, _ = predicted(run, tmp_path / "part", tmp_path / "photos/1.png", "--ids", data[3])
    files = "--gt", data[3], "--results", part / "panoptic.json", "--iou-type=panoptic"
    assert "has nothing for the image 0" in failing("eval", *files)
    again = json.loads(succeeding("eval", *files, "--items=1:2", "--json"))
    assert again["scores"]["pq"] == pytest.approx(scores(run, data, "--items=1:2")["scores"]["pq"])
    areas = {colour[0]: n for n, colour in Image.open(records[0]["map"]).getcolors() if colour[0]}
    assert areas == {own["id"]: own["area"] for own in records if own["image_id"] == 0}


@pytest.mark.parametrize(("count", "kinds"), [(0, 0), (0, 3), (12, 0), (12, 40)])
def test_merging_is_painting_one_segment_at_a_time_without_a_wait_for_each(count, kinds):
    masks = torch.rand(count, 20, 30) < torch.rand(count, 1, 1) * 0.2
    things = {"masks": masks, "labels": torch.randint(4, (count,)), "scores": torch.rand(count)}
    stuff = (torch.rand(20, 30) ** 3 * (kinds + 1)).long()
    order = things["scores"].argsort(descending=True)
    candidates = [
        *[(masks[n], masks[n].sum() / 2, things["labels"][n], things["scores"][n]) for n in order],
        *[(stuff == kind + 1, 0.004 * 600, 5 + kind, 1) for kind in range(kinds)],
    ]
    ids, segments = torch.zeros_like(stuff), []
    for mask, least, label, score in candidates:
        if (free := mask & (ids == 0)).sum() > least:
            segments.append((int(label), float(score), mask_boxes(free[None])[0].tolist()))
            ids[free] = len(segments)

    with Recorder() as recorder, mock.patch.object(torch.Tensor, "tolist", None):
        merged = merge(things, stuff, 5)
    assert torch.equal(merged["ids"], ids)
    columns = [merged[key].tolist() for key in ("labels", "scores", "boxes")]
    assert list(zip(*columns, strict=True)) == segments
    waits = "aten::_local_scalar_dense", "aten::bincount", "aten::nonzero"
    assert sum(operator.name() in waits for operator, _ in recorder.calls) <= 3


def test_merging_things_and_stuff():
    rows = ["xxxx......", "..xxxxx...", "xxx......."]
    masks = torch.tensor([[[c == "x" for c in row]] for row in rows])
    things = {
        "masks": masks,
        "labels": torch.tensor([1, 2, 1]),
        "scores": torch.tensor([0.7, 0.6, 0.55]),
    }
    merged = merge(things, torch.tensor([[1, 1, 1, 1, 1, 1, 1, 2, 2, 0]]), 5)
    assert merged["ids"].tolist() == [[1, 1, 1, 1, 2, 2, 2, 3, 3, 0]]
    assert merged["labels"].tolist() == [1, 2, 6]
    assert merged["boxes"].tolist() == [[0, 0, 4, 1], [4, 0, 7, 1], [7, 0, 9, 1]]
