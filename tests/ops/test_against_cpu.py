"""Every op's CUDA kernels give the results and gradients of its CPU kernels. It needs no peer."""

import math
import os

import pytest
import torch

import pyops
from pyops import reference
from tests.backends import Backend
from tests.helpers import FLOATS, LAYOUTS, Recorder, assert_matches, assert_same
from tests.ops.samples import SAMPLES, results
from tests.ops.workloads import WORKLOADS

CPU = Backend("cpu")
formats = pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.float32, "contiguous"),
        (torch.float32, "channels_last"),
        (torch.float16, "contiguous"),
        (torch.bfloat16, "channels_last"),
        (torch.float64, "cropped"),
    ],
    ids=str,
)
pytestmark = pytest.mark.backends("emulated", "cuda")


@pytest.fixture
def backend(request):
    """Not yet active, because the emulator takes the CPU kernels' place while it is."""
    return Backend(request.param)


def small(value, _):
    return value


def realistic(_, value):
    return value


def compare(backend, sample, dtype, layout="contiguous", flips=0, pixels=0):
    with backend.active():
        first, *rest = sample.tensors(backend, dtype)
        actual = results(sample, [LAYOUTS[layout](first), *rest], layout=LAYOUTS[layout])
    # Left in float32, the CPU's results add no rounding to that of 16-bit ones.
    first = first.to(torch.promote_types(dtype, torch.float32))
    expected = results(sample, [tensor.cpu() for tensor in (first, *rest)])

    for index, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        found = found.cpu()
        assert found.shape == wanted.shape
        assert found.dtype in (wanted.dtype, dtype)
        if not found.is_floating_point():
            assert (found != wanted).count_nonzero() <= math.ceil(flips * found.numel())
        elif pixels and index == 0:
            torch.testing.assert_close(found, wanted, rtol=1e-6, atol=pixels)
        else:
            assert_matches(found, wanted, scale=2)


def compare_workload(backend, workload, dtype, layout):
    compare(backend, workload, dtype, layout, workload.flips, workload.pixels)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", SAMPLES)
def test_samples(backend, name, dtype):
    compare(backend, SAMPLES[name], dtype)


@formats
@pytest.mark.parametrize("name", WORKLOADS)
def test_small_workloads(backend, name, dtype, layout):
    compare_workload(backend, WORKLOADS[name](small), dtype, layout)


@pytest.mark.backends("cuda", *(["emulated"] if os.environ.get("PYOPS_REALISTIC") else []))
@formats
@pytest.mark.parametrize("name", WORKLOADS)
def test_realistic_workloads(backend, name, dtype, layout):
    compare_workload(backend, WORKLOADS[name](realistic), dtype, layout)


def test_rle_decodes_to_its_masks(backend):
    masks = torch.rand(3, 37, 50) < torch.tensor([0.01, 0.5, 0.99])[:, None, None]
    with backend.active():
        assert_same(reference.decode_rle(pyops.encode_rle(backend(masks))), masks)


def test_every_operator_has_a_workload():
    with Recorder("pyops") as recorder:
        for make in WORKLOADS.values():
            workload = make(small)
            results(workload, workload.tensors(CPU))
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("pyops::")}
    assert defined - {operator.name() for operator, _ in recorder.calls} == {"pyops::check"}
