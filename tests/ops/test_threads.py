"""The CPU kernels' threads: after a fork, on shared cores, and under a floating-point mode.

Each check changes the whole process, so it runs in a fresh one.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import pyops
from pyops._nested import leaves
from tests.helpers import assert_same, run_python
from tests.ops.samples import random_boxes, results
from tests.ops.workloads import WORKLOADS

MAX_REGIONS = 10


def run_fresh(check, **environment):
    code = f"from {__name__} import *; torch.set_num_threads(2); {check.__name__}()"
    run_python("-c", code, env={**os.environ, **environment}, timeout=300)


def large_calls():
    """Each op's first workload at its realistic size, by name, as a call of the op alone."""
    firsts = {}
    for name, make in WORKLOADS.items():
        firsts.setdefault(name.partition("-")[0], make)
    for name, make in firsts.items():
        workload = make(lambda small, realistic: realistic)
        yield name, workload, workload.make()


def _forward_and_backward(workload, tensors, upstream):
    """Uses none of torch's own kernels, which hang in a forked process."""
    first = tensors[0].detach().requires_grad_(upstream is not None)
    outputs = leaves(workload.function(first, *tensors[1:]))
    if upstream is not None:
        outputs += torch.autograd.grad(outputs[0], first, upstream)
    return [output.detach().numpy().tobytes() for output in outputs]


def assert_same_in_a_fork(name, call):
    expected = call()

    def child():
        sys.exit(call() != expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0, f"{name} hung or differed in a forked process"


def check_forked_children():
    torch.rand(2**20).sin()  # Starts the pool.
    for name, workload, tensors in large_calls():
        if workload.prepares:
            continue
        upstream = results(workload, tensors)[0] if workload.differentiable else None
        assert_same_in_a_fork(name, partial(_forward_and_backward, workload, tensors, upstream))
    masks, logits = torch.rand(20, 500, 500) > 0.9, torch.randn(2, 3, 300, 300)
    labels = torch.randint(3, (2, 300, 300))
    assert_same_in_a_fork("encode_rle", lambda: pyops.encode_rle(masks))
    assert_same_in_a_fork("mask_iou", lambda: pyops.mask_iou(masks, masks).tolist())
    assert_same_in_a_fork("a copied input", lambda: pyops.cross_entropy(logits.mT, labels).item())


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
    for name, workload, tensors in large_calls():
        assert regions(partial(results, workload, tensors)) <= MAX_REGIONS, name

    # Each region now loses a time slice, and these calls take far less than one.
    ctypes.c_int.in_dll(shim, "delay_microseconds").value = 10_000
    assert regions(lambda: [pyops.nms(boxes[:4500], scores[:4500], 0.5) for _ in range(100)]) < 25


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="preloads a library of its own")
def test_few_regions_and_fewer_on_a_busy_machine(tmp_path):
    source, shim = Path(__file__).with_name("regions.cpp"), tmp_path / "regions.so"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", shim, "-ldl"], check=True)
    run_fresh(check_regions, LD_PRELOAD=str(shim))
