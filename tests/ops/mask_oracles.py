"""What the ops on whole-image mask logits must give, by torch's steps in float64."""

import torch
import torch.nn.functional as F

import pyops
from pyops import reference
from pyops.ops._arguments import sum_dtype
from tests.helpers import assert_same


def blobs(*shape, cell=12):
    """Logits of a few smooth regions on a wide background, of which the kernels skip much."""
    *leading, height, width = shape
    coarse = 6 * torch.randn(*leading, height // cell + 2, width // cell + 2) - 5
    return reference.resized_logits(coarse, (height, width))


def _logits_and_slack(masks, size, **sizes):
    """The resized logits in float64, and how far rounding may move each.

    Rounding moves a position by a share of the longest side, and a logit by that times the cells
    round it. Beside a cell that is not finite the slack is huge.
    """
    eps = torch.finfo(sum_dtype(masks)).eps
    planes = masks.cpu().double().flatten(0, -3)[:, None]

    def logits(planes):
        return reference.resized_logits(planes, size, **sizes).view(*masks.shape[:-2], *size)

    nearby = F.max_pool2d(planes.abs().nan_to_num(1e300, 1e300), 3, 1, 1)
    if sizes:  # The second resize can slip onto a pixel that is many cells away.
        reach = [
            -(-side // own) + 1
            for side, own in zip(planes.shape[2:], sizes["padded_size"], strict=True)
        ]
        for window in (2 * reach[0] + 1, 1), (1, 2 * reach[1] + 1):
            nearby = F.max_pool2d(nearby, window, 1, [side // 2 for side in window])
    slack = 8 * eps * (sum(planes.shape[2:]) + 4) * logits(nearby) + 1e-37
    return logits(planes.where(planes.isfinite(), 0)), slack


def assert_resized(actual, masks, size, threshold=0.0, **sizes):
    """Returns the share of pixels that could be checked."""
    assert (actual.shape, actual.dtype) == ((*masks.shape[:-2], *size), torch.bool)
    if not actual.numel():
        return 1.0
    exact, slack = _logits_and_slack(masks, size, **sizes)
    settled = (exact - threshold).abs() > slack
    wrong = settled & (actual.cpu() != (exact > threshold))
    assert not wrong.any(), f"pixels {wrong.nonzero()[:4].tolist()} have logits {exact[wrong][:4]}"
    return settled.double().mean().item()


def cut_to_boxes(images, boxes):
    boxes = boxes.cpu().double()
    is_finite = boxes.isfinite().all(-1)[..., None, None]
    return images.cpu() & reference.box_masks(boxes, images.shape[-2:]) & is_finite


def assert_measured(actual, masks, size, threshold=0.0, stability_offset=1.0, **sizes):
    """The counts must be exactly those of `resize_masks`, which has tests of its own."""
    loose, plain, strict = [
        pyops.resize_masks(masks, size, threshold + step * stability_offset, **sizes).cpu()
        for step in (-1, 0, 1)
    ]
    plane, dtype = (-2, -1), sum_dtype(masks)
    assert_same(actual.areas.cpu(), plain.sum(plane))
    stability = strict.sum(plane).to(dtype) / loose.sum(plane).clamp(min=1)
    assert_same(actual.stability.cpu(), stability)
    if not plain.numel():
        return
    assert_same(actual.boxes.cpu(), reference.mask_statistics(plain.float(), size, 0.5)[1])

    exact, slack = _logits_and_slack(masks, size, **sizes)
    low, high = [
        logits.sigmoid().where(plain, 0).sum(plane) / plain.sum(plane).clamp(min=1)
        for logits in (exact - slack, exact + slack)
    ]
    scores, margin = actual.mean_scores.cpu(), 100 * torch.finfo(dtype).eps
    assert scores.dtype == dtype
    assert ((low - margin <= scores) & (scores <= high + margin)).all()


def assert_merged(actual, masks, scores, size, threshold=0.0, activation="sigmoid", **sizes):
    """No winner may be outbid by more than rounding. Returns the share with only one such mask."""
    is_set = pyops.resize_masks(masks, size, threshold, **sizes).cpu()
    indices, inside, areas, won_areas, won_inside_areas = [result.cpu() for result in actual]
    assert_same(areas, is_set.sum((-2, -1)))
    if not is_set.numel():
        assert_same(indices, torch.full((*masks.shape[:-3], *size), -1))
        assert not any(result.any() for result in (inside, won_areas, won_inside_areas))
        return 1.0
    has_won = F.one_hot(indices, masks.shape[-3]).movedim(-1, -3).bool()
    assert_same(inside, (has_won & is_set).any(-3))
    assert_same(won_areas, has_won.sum((-2, -1)))
    assert_same(won_inside_areas, (has_won & is_set).sum((-2, -1)))

    weights = scores.cpu().to(sum_dtype(masks)).double()[..., None, None]
    if activation == "step":
        assert_same(indices, (weights * is_set).max(-3).indices)
        return 1.0
    exact, slack = _logits_and_slack(masks, size, **sizes)
    ends = torch.stack([exact - slack, exact + slack])
    ends = weights * (ends.sigmoid() if activation == "sigmoid" else ends)
    margin = 16 * torch.finfo(sum_dtype(masks)).eps * ends.abs().amax(0) + 1e-37 * weights.abs()
    # A bid that may be NaN, or may overflow, can win or lose against any other.
    is_known = (ends.abs().amax(0) < 1e37) & (slack < 1e200)
    low = (ends.amin(0) - margin - 1e-37).where(is_known, -torch.inf)
    high = (ends.amax(0) + margin).where(is_known, torch.inf)
    may_win = high >= low.amax(-3, keepdim=True)
    assert may_win[has_won].all()
    return (may_win.sum(-3) == 1).double().mean().item()
