import contextlib
import io

import numpy as np
import pytest
import torch

from pyops.metrics import DepthErrors, KeypointAccuracy


def people():
    torch.manual_seed(0)
    target = torch.cat([torch.rand(5, 17, 2) * 100, torch.randint(3, (5, 17, 1))], dim=2)
    target[4, :, 2] = 0
    boxes = torch.tensor([0.0, 0, 60, 100]).expand(5, 4)
    return target[..., :2] + 7 * torch.randn(5, 17, 2), target, boxes, torch.rand(5) * 3000 + 2000


def depths():
    torch.manual_seed(0)
    target = torch.rand(3, 7, 9) + 1
    predicted = 2 * target + 1 + 0.5 * torch.rand(3, 7, 9)
    target[0, 0, :3], target[2] = torch.tensor([0, torch.nan, torch.inf]), 0
    return predicted, target


def test_oks_is_pycocotools():
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    predicted, target, boxes, areas = people()
    with contextlib.redirect_stdout(io.StringIO()):
        peer = cocoeval.COCOeval(iouType="keypoints")
    for n in range(4):
        points = torch.cat([predicted[n], torch.ones(17, 1)], dim=1)
        peer._dts[n, 1] = [{"keypoints": points.flatten().tolist(), "score": 1}]
        truth = {"keypoints": target[n].flatten().tolist(), "area": float(areas[n])}
        peer._gts[n, 1] = [{**truth, "bbox": [0, 0, 60, 100]}]
    scores = KeypointAccuracy()(predicted, target, boxes, areas)
    assert float(scores["oks"]) == pytest.approx(np.mean([peer.computeOks(n, 1) for n in range(4)]))
    distances = (predicted - target[..., :2]).norm(dim=2)[target[..., 2] > 0]
    assert float(scores["pck"]) == pytest.approx((distances <= 10).double().mean())


@pytest.mark.parametrize(("box", "area"), [([0, 0, 60, 50], 3000), ([0, 20, 60, 20], 3600)])
def test_a_person_without_an_area_is_scaled_by_the_box(box, area):
    """The second box is that of keypoints in a horizontal line, which counts as a square."""
    target = torch.tensor([[[0.0, 20, 2], [60, 20, 2]]])
    predicted = target[..., :2] + torch.tensor([3, 4])
    scores = KeypointAccuracy([0.07] * 2)(predicted, target, torch.tensor([box]), torch.zeros(1))
    assert float(scores["oks"]) == pytest.approx(np.exp(-25 / (2 * area * 0.14**2)))


def test_a_batch_of_no_people_adds_nothing():
    metric = KeypointAccuracy()
    expected = metric(*people())
    metric.update(*[tensor[:0] for tensor in people()])
    torch.testing.assert_close(metric.compute(), expected, equal_nan=True)


@pytest.mark.parametrize("alignment", ["none", "scale", "scale_shift"])
def test_depth_errors_against_numpy(alignment):
    rows = []
    for predicted, true in list(zip(*[t.double().numpy() for t in depths()], strict=True))[:2]:
        known = np.isfinite(true) & (true > 0)
        p, t = predicted[known], true[known]
        if alignment == "scale":
            p = p * np.median(t) / np.median(p)
        elif alignment == "scale_shift":
            p = np.polyval(np.polyfit(p, t, 1), p)
        within = [np.mean(np.abs(np.log(p / t)) < k * np.log(1.25)) for k in (1, 2, 3)]
        rows.append([np.mean(np.abs(p - t) / t), np.sqrt(np.mean((p - t) ** 2)), *within])
    found = DepthErrors(alignment)(*depths())
    np.testing.assert_allclose(list(map(float, found.values())), np.mean(rows, axis=0))


def test_the_median_of_an_even_count_is_the_mean_of_the_middle_two():
    predicted, true = torch.tensor([[[[2, 2.2, 2.4, 2.6]]], [[[1, 1, 5, 5]]]])
    assert float(DepthErrors("scale")(predicted, true)["abs_rel"]) == pytest.approx(1.043, abs=1e-3)


def test_half_precision_people_score_as_their_exact_values():
    batch = [tensor.bfloat16() for tensor in people()]
    exact = [tensor.double() for tensor in batch]
    torch.testing.assert_close(KeypointAccuracy()(*batch), KeypointAccuracy()(*exact))


def test_wrong_shapes():
    with pytest.raises(ValueError, match="the shapes must be"):
        KeypointAccuracy([0.1] * 5).update(*people())
    with pytest.raises(ValueError, match=r"both have shape \[N, H, W\]"):
        DepthErrors("none").update(torch.ones(2, 1, 4, 4), torch.ones(2, 4, 4))
