"""No CUDA kernel spills registers on an H100."""

import re
import shutil
import subprocess

import pytest

from tests.helpers import ROOT

SOURCES = sorted(path.relative_to(ROOT) for path in ROOT.glob("csrc/*/cuda*.cu"))


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_no_spills(source, tmp_path):
    flags = (ROOT / "csrc/nvcc.flags").read_text().split()
    command = ["nvcc", "-std=c++20", "-Icsrc", *flags, "-arch=sm_90", "-cubin", "-Xptxas=-v"]
    done = subprocess.run(
        [*command, source, "-o", tmp_path / "cubin"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    spills = re.findall(r"properties for (\S+)\n.* (\d+) bytes spill stores", done.stderr)
    assert spills
    assert [kernel for kernel, size in spills if size != "0"] == []
