"""RoIPool with its gradient."""

from functools import partial

import torch
import torchvision

import pyops
from pyops.bench.case import Case, Workload, forward_and_backward, small_case
from pyops.bench.cases import _inputs


def pooling(
    device: torch.device,
    count: int = 512,
    shape: tuple[int, int, int, int] = (2, 256, 50, 84),
    stride: int = 16,
) -> Workload:
    input = torch.randn(shape, device=device, requires_grad=True)
    boxes = _inputs.indexed_boxes(count, shape[0], (stride * shape[2], stride * shape[3])).to(
        device
    )
    upstream = torch.randn(count, shape[1], 7, 7, device=device)
    ours, theirs = [
        forward_and_backward(
            partial(module.roi_pool, input, boxes, 7, 1 / stride), [input], upstream
        )
        for module in (pyops, torchvision.ops)
    ]
    return Workload(ours, {"torchvision": theirs}, 2 * (input.nbytes + upstream.nbytes))


CASES = (
    Case(
        "roi_pool",
        "forward and backward, 2x256x50x84, 512 boxes of 16 to 600 px at scale 1/16, 7x7",
        pooling,
        cpu={"torchvision": 10},
        cuda={"torchvision": 2},
    ),
    Case(
        "roi_pool/fine",
        "the same on RoIAlign's map and boxes",
        partial(pooling, count=1024, shape=(2, 256, 200, 336), stride=4),
        cpu={"torchvision": 10},
        cuda={"torchvision": 2},
        is_default=False,
    ),
    small_case(
        "roi_pool/one_box",
        "forward and backward, 1x16x32x32",
        partial(pooling, count=1, shape=(1, 16, 32, 32)),
        "torchvision",
        backward=True,
    ),
)
