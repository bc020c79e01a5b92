"""Each pose model learns a tiny generated set."""

import json

import numpy as np
import pytest

from tests.models.generated import (
    dots,
    predicted,
    scores,
    trained,
)

FAST = "--batch-size=4", "--learning-rate=0.01"


@pytest.mark.parametrize(
    ("model", "options"),
    [("heatmap_pose", []), ("heatmap_pose", ["--set=decoding=soft_argmax"]), ("deeppose", [])],
)
@pytest.mark.slow
def test_pose_models(model, options, tmp_path):
    data = dots(tmp_path)
    run = trained(tmp_path, model, data, *FAST, *options, steps=100)
    found = scores(run, data)
    assert found["scores"]["oks"] > 0.7 > 0.4 > found["baseline_scores"]["oks"]

    _, records = predicted(run, tmp_path / "out", tmp_path / "photos", "--boxes", data[-1])
    truth = json.loads(data[-1].read_text())["annotations"]
    assert [record["image_id"] for record in records] == [own["image_id"] for own in truth]
    points = [
        np.reshape([own["keypoints"] for own in some], (-1, 3))[:, :2] for some in (records, truth)
    ]
    assert np.median(np.abs(points[0] - points[1])) < 5
