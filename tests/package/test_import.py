"""What importing pyops costs, and what it says when something is missing."""

import os
import shutil
import subprocess
import sys

import pytest

from pyops._extras import require
from tests.helpers import ROOT, run_python


def test_nothing_heavy_is_imported():
    script = (
        "import sys, torch; before = set(sys.modules); import pyops;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    assert set(run_python("-c", script).split()) - sys.stdlib_module_names <= {"pyops", "torch"}


def test_a_cpu_only_build_says_how_to_get_the_cuda_one():
    script = """
import importlib.util, pathlib, sys, torch
path = next(pathlib.Path("pyops").glob(f"_native.{sys.implementation.cache_tag}*.so"))
spec = importlib.util.spec_from_file_location("pyops._native", path)
native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
native.cuda_version = ""
import pyops
image, boxes = torch.ones(1, 1, 2, 2), torch.zeros(1, 5)
print(pyops.roi_align(image, boxes, 1).item())
try:
    cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    torch.ops.pyops.roi_align.default.redispatch(cuda, image, boxes, 1, 1, 1.0, 0, False, False)
except RuntimeError as error:
    print(error)
"""
    value, message = run_python("-c", script).splitlines()
    assert value == "1.0"
    assert message.startswith("roi_align: got a CUDA tensor, but this is a CPU-only build")
    assert "nvcc" in message


def import_error(**options):
    command = [sys.executable, "-c", "import pyops"]
    return subprocess.run(command, capture_output=True, text=True, **options).stderr


def test_an_unbuilt_checkout(tmp_path):
    shutil.copytree(ROOT / "pyops", tmp_path / "pyops", ignore=shutil.ignore_patterns("*.so"))
    script = (
        "import sys; sys.modules['pyops._native'] = None\n"
        "try: import pyops\nexcept ImportError as error: print(error)"
    )
    assert "make install" in run_python("-c", script, cwd=tmp_path)


def test_an_unknown_instruction_set():
    error = import_error(cwd=ROOT, env={**os.environ, "PYOPS_ISA": "mmx"})
    assert "PYOPS_ISA must be one of" in error


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r"^absent_module must .* 'bench' extra"):
        require("bench", "torch", "absent_module")
