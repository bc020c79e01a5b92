"""RoIPool with its gradient."""

from functools import partial
from typing import Any

import torch
import torchvision

import pyops
from pyops.bench.case import OURS, Case, Workload, within
from pyops.bench.cases import _inputs, _runtimes
from pyops.bench.cases.roi_align import map_and_boxes
from pyops.bench.style import TRAINING, USUAL, Style


def pooling(
    device: torch.device,
    style: Style = TRAINING,
    *,
    count: int = 512,
    shape: _inputs.Shape = (2, 256, 50, 84),
    stride: float = 16,
    bins: tuple[int, int] = (7, 7),
    clustered: bool = False,
) -> Workload:
    input, boxes = map_and_boxes(device, style, count, shape, stride, clustered)
    ours, theirs = [
        style.either(
            partial(ops.roi_pool, output_size=bins, spatial_scale=1 / stride),
            modules.RoIPool(bins, 1 / stride),
        )
        for ops, modules in [(pyops, pyops.nn), (torchvision.ops, torchvision.ops)]
    ]
    calls = style.calls({OURS: ours, "torchvision": style.widened(theirs)}, input, boxes)
    if _runtimes.can_run(device, style):
        options: dict[str, Any] = {"pooled_shape": bins, "spatial_scale": 1 / stride}
        calls |= _runtimes.peers("MaxRoiPool", input, boxes, **options)
    bytes_moved = input.nbytes + count * shape[1] * bins[0] * bins[1] * style.dtype.itemsize
    if input.requires_grad:
        bytes_moved *= 2
    return Workload.of(calls, bytes_moved, within(style.tolerance(1e-4)))


CASES = (
    Case(
        "roi_pool",
        "forward and backward: 2x256x50x84 at scale 1/16, 512 boxes, 7x7 bins",
        pooling,
    ),
    Case(
        "roi_pool/forward",
        "forward: 2x256x50x84 at scale 1/16, 512 boxes, 7x7 bins",
        partial(pooling, style=USUAL),
    ),
    Case(
        "roi_pool/fine",
        "forward and backward: 2x256x200x336 at scale 1/4, 1,024 boxes, 7x7 bins",
        partial(pooling, count=1024, shape=(2, 256, 200, 336), stride=4),
        is_default=False,
    ),
    Case(
        "roi_pool/one_box",
        "forward and backward: 1x16x32x32, 1 box",
        partial(pooling, count=1, shape=(1, 16, 32, 32)),
        is_small=True,
    ),
)
