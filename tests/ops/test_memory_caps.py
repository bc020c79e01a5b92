"""The CPU kernels under a cap on the address space, which also sees memory outside torch's."""

import contextlib
import os
import resource
from pathlib import Path

import pytest
import torch

import pyops
from tests.helpers import run_python, with_gradient

MIB = 2**20


@contextlib.contextmanager
def room(spare_bytes):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def check_long_boxes():
    """Tables of taps for all of these boxes would take 240 MB."""
    side, count = 20_000, 1000
    for height, width in (1, side), (side, 1):
        boxes = torch.tensor([[0.0, 0, 0, width, height]]).repeat(count, 1)
        for pool in pyops.roi_align, pyops.roi_pool:
            maps, upstream = torch.rand(1, 5, height, width), torch.ones(count, 5, 1, 1)

            def pooled(x, pool=pool, boxes=boxes):
                return pool(x, boxes, 1)

            with_gradient(pooled, maps, upstream)  # Whatever torch loads, it loads now.
            with room(16 * MIB):
                with_gradient(pooled, maps, upstream)


def check_running_out():
    count = 1_000_000
    boxes, scores, classes = torch.rand(count, 4), torch.rand(count), torch.arange(count)
    noise = torch.rand(4, 1000, 1000) > 0.5
    for spare in 2, 20, 60:
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"), room(spare * MIB):
            pyops.batched_nms(boxes, scores, classes, 0.5)
    encoded = pyops.encode_rle(noise) * 200
    with pytest.raises(torch.OutOfMemoryError, match="mask_iou: CPU out of memory"), room(20 * MIB):
        pyops.mask_iou(encoded, encoded)


@pytest.mark.parametrize("check", [check_long_boxes, check_running_out])
def test_under_a_cap(check):
    # With a fixed threshold malloc gives large blocks back, so they cannot hide under the cap.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    run_python("-c", f"from {__name__} import *; {check.__name__}()", env=environment)
