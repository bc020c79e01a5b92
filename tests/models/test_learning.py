"""Each dense model learns a tiny generated set, through the commands."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.models.generated import (
    depths,
    dots,
    outlines,
    predicted,
    scores,
    squares,
    succeeding,
    trained,
)

FAST = "--batch-size=4", "--learning-rate=0.01"


@pytest.mark.parametrize(
    ("model", "options", "least"),
    [
        ("fcn", [], 0.75),
        ("unet", [], 0.85),
        ("segnet", [], 0.6),
        ("sliding_classifier", ["--set=window=32"], 0.5),
    ],
)
def test_segmenters(model, options, least, tmp_path):
    data = squares(tmp_path, (0, 500, 60_000), np.uint16)
    run = trained(tmp_path, model, data, *FAST, *options, steps=70)
    found = scores(run, data)
    assert found["scores"]["mean_iou"] > least > found["baseline_scores"]["mean_iou"]

    results, records = predicted(run, tmp_path / "out", tmp_path / "photos/3.png")
    labels, truth = [
        np.asarray(Image.open(p)) for p in (records[0]["map"], tmp_path / "maps/3.png")
    ]
    assert (labels == truth).mean() > least
    assert {r["value"]: r["pixels"] for r in records} == dict(
        zip(*np.unique(labels, return_counts=True), strict=True)
    )
    assert Image.open(results / "3.png.overlay.jpg").size == (96, 96)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("model", "make"),
    [("unet", squares), ("segnet", squares), ("heatmap_pose", dots), ("depth", depths)],
)
def test_a_run_in_mixed_precision_scores_alike_on_each_device(backend, model, make, tmp_path):
    data, device = make(tmp_path), f"--device={backend.device}"
    run = trained(tmp_path, model, data, device, "--precision=bf16-mixed", steps=3)
    assert scores(run, data, device)["scores"] == pytest.approx(
        scores(run, data)["scores"], rel=0.02, abs=0.02
    )
    succeeding("predict", run, tmp_path / "photos/0.png", "--output", tmp_path / "out", device)
    assert (tmp_path / f"out/{model}-1/0.png.overlay.jpg").exists()


def test_a_segmenter_from_cocos_outlines(tmp_path):
    data = outlines(tmp_path)
    run = trained(tmp_path, "unet", data, *FAST, steps=50)
    assert scores(run, data)["scores"]["mean_iou"] > 0.8
    table = succeeding("eval", run, *data, "--confusion-matrix", tmp_path / "matrix.png")
    assert [line.split()[0] for line in table.splitlines()[1:4]] == [
        "background",
        "[red]",
        "$\\green$",
    ]
    assert len(Image.open(tmp_path / "matrix.png").getcolors(2**16)) > 10


@pytest.mark.parametrize(
    ("model", "options"),
    [("heatmap_pose", []), ("heatmap_pose", ["--set=decoding=soft_argmax"]), ("deeppose", [])],
)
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


@pytest.mark.parametrize("loss", ["l1", "scale_invariant", "scale_shift_invariant"])
def test_depth(loss, tmp_path):
    data = depths(tmp_path)
    run = trained(tmp_path, "depth", data, *FAST, f"--set=loss={loss}", steps=60)
    found = scores(run, data)
    assert found["scores"]["abs_rel"] < 0.4 * found["baseline_scores"]["abs_rel"]
    assert "'none'" in scores(run, data, "--align=none")["method"]

    _, (record,) = predicted(run, tmp_path / "out", tmp_path / "photos/3.png")
    depth, truth = [np.asarray(Image.open(p)) for p in (record["map"], tmp_path / "maps/3.png")]
    near, far = [np.median(depth[truth == value]) for value in (1000, 3000)]
    assert near < far
    if loss == "l1":
        assert (near, far) == pytest.approx((1000, 3000), rel=0.25)
