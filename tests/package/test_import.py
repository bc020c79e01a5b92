"""What importing pyops costs, and what it says when something is missing."""

import os
import shlex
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


def install_command(extra):
    with pytest.raises(ModuleNotFoundError, match=rf"^absent must .* '{extra}' extra") as raised:
        require(extra, "torch", "absent")
    return shlex.split(str(raised.value).partition("run: ")[2])


def test_a_missing_extra_names_the_packages_to_install(tmp_path, monkeypatch):
    """Someone who installed a wheel has no checkout, so `pip install ".[extra]"` is no use."""
    folder = tmp_path / "pyops_vision-1.dist-info"
    folder.mkdir()
    requirements = [
        "always-needed",
        'pytest; extra == "small"',
        'first-absent>=1.2; extra == "small"',
        'pyops-vision[small]; extra == "large"',
        'second-absent; extra == "large"',
        'pytest; extra == "broken"',
    ]
    lines = ["Name: pyops-vision", *(f"Requires-Dist: {line}" for line in requirements)]
    (folder / "METADATA").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    assert install_command("small") == ["pip", "install", "first-absent>=1.2"]
    assert install_command("large") == ["pip", "install", "first-absent>=1.2", "second-absent"]
    assert install_command("broken") == ["pip", "install", "pytest"]


def test_a_missing_extra_in_a_checkout_that_is_not_installed(monkeypatch):
    monkeypatch.setattr("pyops._extras._DISTRIBUTION", "not-installed")
    assert install_command("bench") == ["pip", "install", ".[bench]"]
