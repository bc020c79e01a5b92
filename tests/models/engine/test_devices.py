"""Runs on each device."""

import pytest

from tests.models.generated import (
    depths,
    dots,
    scores,
    squares,
    succeeding,
    trained,
)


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
