"""No CUDA kernel spills registers, on any architecture that this installation was built for."""

from pathlib import Path

import pytest

from pyops import _native

ARCHITECTURES = [
    "sm_" + name.removesuffix("+PTX").replace(".", "")
    for name in _native.cuda_architectures.split()
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_spills(architecture):
    record = Path(_native.__file__).with_name("libpyops_cuda.spills")
    rows = [line.split() for line in record.read_text().splitlines()]
    spilt_bytes = [(kernel, int(size)) for target, size, kernel in rows if target == architecture]
    assert spilt_bytes
    assert {kernel: size for kernel, size in spilt_bytes if size} == {}
