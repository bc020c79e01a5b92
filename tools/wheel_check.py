"""Installs the wheel in dist/ into other environments, and runs the op tests in each.

It also checks that no kernel spills registers, on any of the wheel's architectures.

Usage: wheel_check.py PYTHON... Each interpreter needs torch, torchvision, hypothesis and pytest.
It is given no compiler, and cannot see the checkout's package.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
_CONTENTS = """
import pathlib, pyops, torch
from pyops import _native
print("torch", torch.__version__, "with CUDA code for", _native.cuda_architectures or "nothing")
assert _native.cuda_architectures
assert all((pathlib.Path(pyops.__file__).parent / n).exists() for n in ("py.typed", "_native.pyi"))
"""


def check(python: Path, wheel: Path) -> bool:
    with TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "tests", Path(folder, "tests"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        install = ["-m", "pip", "install", "--quiet", "--only-binary=:all:", str(wheel)]
        steps = [
            [*install, "--force-reinstall", "--no-deps"],
            install,
            ["-c", _CONTENTS],
            ["-m", "pytest", "-qrf", "--tb=short", "--backend=cpu", "tests/ops", "tests/fuzz"],
            ["-m", "pytest", "-qrf", "--tb=short", "tests/package/test_registers.py"],
        ]
        environment = {**os.environ, "PATH": str(python.parent), "PYTHONPATH": ""}
        return all(
            subprocess.run([python, *step], cwd=folder, env=environment).returncode == 0
            for step in steps
        )


def main(*interpreters: str) -> None:
    wheels = list(ROOT.glob("dist/*.whl"))
    if len(wheels) != 1 or not interpreters:
        sys.exit(f"{__doc__}\ndist/ must hold one wheel, as `make wheel` leaves it.")
    if failed := [name for name in interpreters if not check(Path(name).absolute(), wheels[0])]:
        sys.exit(f"The wheel failed under {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
