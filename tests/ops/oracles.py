"""What the ops that choose, rank and threshold must give, by peers and by sorting."""

import torch
import torch.nn.functional as F
import torchvision

from pyops import reference


def kept_boxes(boxes, scores, classes, threshold):
    """Torchvision's NMS on each class alone. A box that is not finite meets no other."""
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    order = scores.double().argsort(descending=True, stable=True)
    boxes, classes = boxes[order].to(dtype), classes[order]
    finite = boxes.isfinite().all(1)
    keep = ~finite
    for value in classes.unique():
        rows = ((classes == value) & finite).nonzero()[:, 0]
        keep[rows[torchvision.ops.nms(boxes[rows], -rows.to(dtype), threshold)]] = True
    return order[keep]


def assert_peaks(actual, maps, k):
    """Against a sorted list of every local maximum."""
    maps = maps.double()
    is_peak = F.max_pool2d(maps, 3, 1, 1) == maps if maps.numel() else maps.bool()
    expected = []
    for image, mask in zip(maps, is_peak, strict=True):
        found = sorted(zip((-image[mask]).tolist(), mask.nonzero().tolist(), strict=True))[:k]
        expected.append([([x, y], -score, c) for score, (c, y, x) in found])
        expected[-1] += [([-1, -1], 0, -1)] * (k - len(found))
    images = zip(*[t.tolist() for t in actual], strict=True)
    assert [list(zip(*image, strict=True)) for image in images] == expected


def assert_resized(actual, masks, size, threshold=0.0, **sizes):
    """Against torch's steps in float64. Returns the share of pixels that could be checked.

    Rounding moves a position by a share of the longest side, and a logit by that times the cells
    round it. A pixel beside a cell that is not finite is left out.
    """
    assert (actual.shape, actual.dtype) == ((*masks.shape[:-2], *size), torch.bool)
    if not actual.numel():
        return 1.0
    eps = torch.finfo(torch.promote_types(masks.dtype, torch.float32)).eps
    planes = masks.cpu().double().flatten(0, -3)[:, None]
    finite = planes.where(planes.isfinite(), 0)

    def logits(planes):
        return reference.resized_logits(planes, size, **sizes).view(actual.shape)

    nearby = F.max_pool2d(planes.abs().nan_to_num(1e300, 1e300), 3, 1, 1)
    if sizes:  # The second resize can slip onto a pixel that is many cells away.
        reach = [
            -(-side // own) + 1
            for side, own in zip(planes.shape[2:], sizes["padded_size"], strict=True)
        ]
        for window in (2 * reach[0] + 1, 1), (1, 2 * reach[1] + 1):
            nearby = F.max_pool2d(nearby, window, 1, [side // 2 for side in window])
    exact, slack = logits(finite), 8 * eps * (sum(planes.shape[2:]) + 4) * logits(nearby)
    settled = (exact - threshold).abs() > slack + 1e-37
    wrong = settled & (actual.cpu() != (exact > threshold))
    assert not wrong.any(), f"pixels {wrong.nonzero()[:4].tolist()} have logits {exact[wrong][:4]}"
    return settled.double().mean().item()
