"""How errors on a GPU reach the host. The emulator's stream can be put into each state."""

import os

import pytest
import torch

import pyops
from tests.backends import Backend
from tests.helpers import run_python

on_gpus = pytest.mark.backends("emulated", "cuda")
MAP, RIGHT, WRONG = torch.ones(1, 1, 8, 8), torch.zeros(1, 5), torch.tensor([[3.0, 0, 0, 1, 1]])


def run_out_of_memory(input, boxes):
    pyops.roi_align(input.expand(1, 4096, 8, 8), boxes.expand(2**20, 5), 1024)


def in_a_fresh_process(function, *arguments):
    run_python("-c", f"from {__name__} import *; {function.__name__}(*{arguments!r})")


@on_gpus
def test_a_batch_of_wrong_labels_raises_once_while_its_kernel_still_runs(backend):
    side = 2048 if backend.name == "cuda" else 32
    logits, labels = backend(torch.zeros(1, 2, side, side), torch.full((1, side, side), 255))
    small = backend(torch.zeros(1, 2), torch.tensor([0]))
    for _ in range(3):
        pyops.cross_entropy(logits, labels)
        with pytest.raises(ValueError, match="got 255"):
            for _ in range(100_000):
                pyops.cross_entropy(*small)
        pyops.check(backend.device)


@on_gpus
def test_each_op_keeps_its_own_wrong_value(backend):
    input, boxes = backend(MAP, WRONG)
    pyops.roi_pool(input, boxes, 1)
    pyops.roi_align(input, boxes, 1)
    for op in "roi_align", "roi_pool":
        with pytest.raises(ValueError, match=f"^{op}: .* got 3"):
            pyops.check(backend.device)


@pytest.mark.backends("cuda")
def test_each_gpu_keeps_its_own_wrong_value(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    pyops.roi_align(MAP.to("cuda:1"), WRONG.to("cuda:1"), 1).item()
    pyops.roi_align(*backend(MAP, RIGHT), 1)
    pyops.check("cuda:0")
    with pytest.raises(ValueError, match="got 3"):
        pyops.check("cuda:1")


def capture_a_first_call_on_cuda():
    input, boxes, graph = MAP.cuda(), RIGHT.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pooled = pyops.roi_align(input, boxes, 1)
    graph.replay()
    pyops.check()
    assert pooled.item() == 1
    boxes.copy_(WRONG)
    for _ in range(2):
        graph.replay()
        with pytest.raises(ValueError, match="got 3"):
            pyops.check()


def capture_a_first_call_on_the_emulator():
    with Backend("emulated").active():
        os.environ["PYOPS_EMULATED_STREAM"] = "capturing"
        pyops.roi_align(MAP, WRONG, 1)
        assert pyops.roi_align(MAP, RIGHT, 1).item() == 1  # Nothing is raised during capture.
        del os.environ["PYOPS_EMULATED_STREAM"]
        with pytest.raises(ValueError, match="got 3"):
            pyops.check()


@pytest.mark.backends("cuda")
def test_an_ops_first_call_can_be_captured(backend):
    in_a_fresh_process(capture_a_first_call_on_cuda)


def test_an_ops_first_call_makes_no_call_that_capture_forbids():
    in_a_fresh_process(capture_a_first_call_on_the_emulator)


def allocate_after_a_device_assert():
    input, boxes = MAP.cuda(), RIGHT.cuda()
    with pytest.raises(RuntimeError, match="device-side assert"):
        boxes[torch.tensor([9], device="cuda")].cpu()
    with pytest.raises(RuntimeError, match="device-side assert"):
        run_out_of_memory(input, boxes)
    os._exit(0)  # Freeing tensors on the broken device could abort the process.


@pytest.mark.backends("cuda")
def test_a_device_assert_is_not_called_a_lack_of_memory(backend):
    in_a_fresh_process(allocate_after_a_device_assert)


@pytest.mark.parametrize(
    ("stream", "error", "message"),
    [
        ("idle", torch.OutOfMemoryError, "out of memory"),
        ("busy", torch.OutOfMemoryError, "out of memory"),
        ("capturing", torch.OutOfMemoryError, "out of memory"),
        ("asserted", RuntimeError, "device-side assert"),
        ("invalidated", RuntimeError, "previous error during capture"),
        ("old driver", RuntimeError, "Update the NVIDIA driver"),
    ],
)
def test_a_failed_allocation_names_its_cause(stream, error, message):
    with Backend("emulated").active(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYOPS_EMULATED_STREAM", stream)
        with pytest.raises(RuntimeError, match=message) as raised:
            run_out_of_memory(MAP, RIGHT)
    assert raised.type is error
