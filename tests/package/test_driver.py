"""What pyops does beside each NVIDIA driver, with a stand-in for the driver's library."""

import os
import subprocess

import pytest
import torch

from pyops import _native
from tests.helpers import run_python

pytestmark = pytest.mark.skipif(
    not (_native.cuda_version and torch.version.cuda), reason="needs CUDA builds"
)

_DRIVER = """
#include <cstdio>
extern "C" int cuDriverGetVersion(int* version) { return *version = VERSION, STATUS; }
extern "C" int cuInit(unsigned) { return puts("cuInit was called"), fflush(stdout), 100; }
"""


def run_beside_driver(folder, script, version, status=0):
    compiler = ["c++", "-shared", "-fPIC", "-xc++", f"-DVERSION={version}", f"-DSTATUS={status}"]
    subprocess.run(
        [*compiler, "-", "-o", folder / "libcuda.so.1"], input=_DRIVER.encode(), check=True
    )
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    return run_python("-c", script, env={**os.environ, "LD_LIBRARY_PATH": path, "COLUMNS": "400"})


def test_an_old_driver_is_named_by_ops_and_by_info(tmp_path):
    script = """
import torch, pyops
from pyops.cli.info import info
boxes, scores = torch.zeros(1, 4), torch.zeros(1)
print(pyops.nms(boxes, scores, 0.5).tolist())
try:
    cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    torch.ops.pyops.nms.default.redispatch(cuda, boxes, scores, None, 0.5, None)
except RuntimeError as error:
    print(error)
torch.cuda.device_count = lambda: 1  # Torch counts GPUs that it cannot open.
info()
"""
    kept, error, *info = run_beside_driver(tmp_path, script, 11040).splitlines()
    problem = "the NVIDIA driver is too old: it supports CUDA 11.4, and pyops was built with"
    assert kept == "[0]"
    assert error.startswith(f"nms: got a CUDA tensor, but {problem}")
    assert [line for line in info if line.startswith("CUDA kernels") and problem in line]


@pytest.mark.parametrize("status", [0, 34], ids=["the first of its major version", "a stub"])
def test_a_driver_that_may_do_is_not_initialised_by_the_import(tmp_path, status):
    """After `cuInit`, a forked process could not use CUDA."""
    version = 1 if status else 1000 * int(_native.cuda_version.partition(".")[0])
    script = "import pyops; print(pyops._libraries.CUDA_PROBLEM)"
    assert run_beside_driver(tmp_path, script, version, status) == "None\n"
