"""The depth model learns a tiny generated set with each loss."""

import numpy as np
import pytest
import torch
from PIL import Image

from pyops.models.depth.model import depth_loss
from tests.models.generated import (
    depths,
    predicted,
    scores,
    trained,
)

FAST = "--batch-size=4", "--learning-rate=0.01"


@pytest.mark.parametrize("loss", ["l1", "scale_invariant", "scale_shift_invariant"])
@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("kind", "free", "bound"),
    [
        ("l1", (1, 0), (2, 0)),
        ("scale_invariant", (3, 0), (1, 2)),
        ("scale_shift_invariant", (3, 2), (-1, 9)),
    ],
)
def test_depth_losses_ignore_missing_depth_and_what_they_leave_free(kind, free, bound):
    truth = torch.rand(3, 9, 9) + 1
    target = truth.clone()
    target[0, 0, :4], target[2] = torch.tensor([0, -1, torch.nan, torch.inf]), 0
    assert depth_loss(kind, truth * free[0] + free[1], target).mean() < 1e-5
    wrong = (truth * bound[0] + bound[1]).requires_grad_()
    loss = depth_loss(kind, wrong, target)
    assert (loss.mean() > 0.005, loss.weight) == (True, 2 * 81 - 4)
    (gradient,) = torch.autograd.grad(loss.mean(), wrong)
    assert gradient.isfinite().all()
    assert not gradient[2].any()
    assert not gradient[0, 0, :4].any()
