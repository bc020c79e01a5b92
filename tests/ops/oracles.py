"""What the ops that choose, rank and threshold must give, by peers and by sorting."""

import torch
import torch.nn.functional as F
import torchvision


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
