"""Non-maximum suppression of proposals."""

from functools import partial

import torch
import torchvision

import pyops
from pyops.bench.case import Case, Workload, small_case, within
from pyops.bench.cases import _inputs


def suppression(device: torch.device, count: int = 5000, classes: int | None = None) -> Workload:
    # No ties, and whole pixels: torchvision orders ties in any way, and rounds the boxes it shifts.
    arguments = [_inputs.boxes(count, 800, 1333).round(), torch.randperm(count) / count]
    if classes:
        arguments.append(torch.randint(classes, (count,)))
    ours, theirs = [
        partial(
            module.batched_nms if classes else module.nms, *[t.to(device) for t in arguments], 0.7
        )
        for module in (pyops, torchvision.ops)
    ]
    return Workload(ours, {"torchvision": theirs}, compare=within(0))


CASES = (
    Case("nms", "5000 boxes at 0.7", suppression, cpu={"torchvision": 10}, cuda={"torchvision": 2}),
    Case(
        "nms/batched",
        "the same in 80 classes",
        partial(suppression, classes=80),
        cpu={"torchvision": 4},
        cuda={"torchvision": 2},
    ),
    small_case(
        "nms/small",
        "10 boxes",
        partial(suppression, count=10),
        "torchvision",
    ),
)
