"""The CPU kernels' threads: after a fork, on shared cores, and under a floating-point mode.

Each check changes the whole process, so it runs in a fresh one.
"""

import ctypes
import multiprocessing
import os
import pickle
import subprocess
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor

import pyops
from pyops._nested import map_leaves
from tests.helpers import Recorder, assert_same, run_python
from tests.ops.samples import random_boxes, results
from tests.ops.workloads import WORKLOADS

MAX_REGIONS = 10


def run_fresh(check, **environment):
    code = f"from {__name__} import *; torch.set_num_threads(2); {check.__name__}()"
    run_python("-c", code, env={**os.environ, **environment}, timeout=300)


def large_calls():
    """Each call of an operator, backward ones too, in every op's first realistic workload."""
    firsts = {}
    for name, make in WORKLOADS.items():
        firsts.setdefault(name.partition("-")[0], make)
    for make in firsts.values():
        workload = make(lambda small, realistic: realistic)
        with Recorder("pyops") as recorder:
            results(workload, workload.make())
        for operator, args in recorder.calls:
            yield operator.name(), partial(operator, *map_leaves(Tensor, Tensor.detach, args))


def _digest(results):
    """Uses none of torch's own kernels, which hang in a forked process."""
    arrays = map_leaves(Tensor, lambda tensor: tensor.numpy().tobytes(), results)
    return zlib.crc32(pickle.dumps(arrays))


def assert_same_in_a_fork(name, call):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("fork")
    context.Process(target=lambda: sender.send(_digest(call())), daemon=True).start()
    expected = _digest(call())
    assert receiver.poll(60), f"{name} hung in a forked process"
    assert receiver.recv() == expected, f"{name} differed in a forked process"


def check_forked_children():
    """The public functions, whose Python must not start torch's own threads either."""
    torch.rand(2**20).sin()  # Starts the pool.
    masks, logits = torch.rand(20, 500, 500) > 0.9, torch.randn(2, 3, 300, 300)
    labels, encoded = torch.randint(3, (2, 300, 300)), pyops.encode_rle(masks)
    boxes, scores = random_boxes(50_000, 900, 900), torch.rand(50_000)
    classes = torch.randint(80, (50_000,))
    calls = {
        "batched_nms": lambda: pyops.batched_nms(boxes, scores, classes, 0.5),
        "roi_align": lambda: pyops.roi_align(logits[:1], [boxes[:5000]], 7),
        "encode_rle": lambda: pyops.encode_rle(masks),
        "decode_rle": lambda: pyops.decode_rle(encoded),
        "mask_iou": lambda: pyops.mask_iou(masks, masks),
        "a copied input": lambda: pyops.cross_entropy(logits.mT, labels),
    }
    for name, call in calls.items():
        assert_same_in_a_fork(name, call)


def test_ops_return_in_a_forked_child():
    run_fresh(check_forked_children)


IMPORTED_AFTER_THE_FORK = """
import multiprocessing, torch

def count(boxes):
    import pyops
    return len(pyops.nms(boxes, boxes[:, 0], 0.5))

torch.set_num_threads(2)
torch.rand(2**20).sin()
with multiprocessing.get_context("fork").Pool(1) as pool:
    boxes = torch.arange(5000.0)[:, None] + torch.tensor([0, 0, 1, 1])
    print(pool.apply_async(count, (boxes,)).get(120))
"""


def test_pyops_imported_only_in_the_forked_child():
    assert run_python("-c", IMPORTED_AFTER_THE_FORK).strip() == "5000"


def check_denormals():
    torch.rand(2**20).sin()  # The pool's threads start without flushing.
    logits, labels = torch.randn(4, 19, 128, 128) * 30, torch.randint(19, (4, 128, 128))
    tiny, boxes = torch.rand(2, 64, 50, 50) * 3e-38, random_boxes(200, 50, 50, 2)

    def run():
        leaf = logits.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(pyops.cross_entropy(leaf, labels), leaf)
        return [found.view(torch.int32) for found in (gradient, pyops.roi_align(tiny, boxes, 7))]

    unflushed = run()
    for flush in True, False:
        torch.set_flush_denormal(flush)
        torch.set_num_threads(1)
        expected = run()
        assert all(torch.equal(a, b) != flush for a, b in zip(expected, unflushed, strict=True))
        torch.set_num_threads(2)
        for _ in range(10):
            assert_same(run(), expected)


def test_workers_take_the_callers_floating_point_mode():
    run_fresh(check_denormals)


def check_regions():
    shim = ctypes.CDLL(os.environ["LD_PRELOAD"])
    opened = ctypes.c_int.in_dll(shim, "opened_regions")

    def regions(call):
        opened.value = 0
        call()
        return opened.value

    corners = torch.rand(30_000, 2) * 4000
    boxes, scores = torch.cat([corners, corners + 20], dim=1), torch.rand(30_000)
    assert 0 < regions(lambda: pyops.nms(boxes, scores, 0.5)) <= MAX_REGIONS
    for name, call in large_calls():
        assert regions(call) <= MAX_REGIONS, name
        # Making these calls takes long, so they serve for this check as well.
        has_unused_room = name.endswith("_edges")  # RLE is compared above, in its final form.
        assert_same_in_a_fork(name, (lambda call=call: len(call())) if has_unused_room else call)

    # Each region now loses a time slice, and these calls take far less than one.
    ctypes.c_int.in_dll(shim, "delay_microseconds").value = 10_000
    assert regions(lambda: [pyops.nms(boxes[:4500], scores[:4500], 0.5) for _ in range(100)]) < 25


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="preloads a library of its own")
def test_every_operator_opens_few_regions_and_returns_in_a_fork(tmp_path):
    source, shim = Path(__file__).with_name("regions.cpp"), tmp_path / "regions.so"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", shim, "-ldl"], check=True)
    run_fresh(check_regions, LD_PRELOAD=str(shim))
