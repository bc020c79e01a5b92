"""Installs each wheel in dist/ into an empty environment with no compiler, and tests it there.

Usage: wheel_check.py [pytest's arguments]. By default it runs the op tests and the fuzzer. It also
checks every GPU architecture for register spills. The oldest Python gets the oldest torch that
pyops supports, and the others get the newest.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

from environments import PYTHONS, ROOT, WORK, conda_environment, python

OLDEST_TORCH = "torch==2.11.*"
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
TEST_TOOLS = _PROJECT["tool"]["cibuildwheel"]["test-requires"]
TESTS = "tests/ops", "tests/fuzz"
_CONTENTS = """
import pathlib, pyops
from pyops import _native
assert _native.cuda_version.startswith("12.") and pyops._libraries.CUDA_PROBLEM is None
assert all((pathlib.Path(pyops.__file__).parent / n).exists() for n in ("py.typed", "_native.pyi"))
"""


def check(version: str, wheel: Path, tests: tuple[str, ...]) -> bool:
    # Uv shares torch's gigabytes of libraries between the environments.
    uv = conda_environment("uv", "uv") / "bin" / "uv"
    torch = OLDEST_TORCH if version == PYTHONS[0] else "torch"
    with TemporaryDirectory(dir=WORK) as folder:
        # The tests are copied, so that they cannot import the checkout's package.
        shutil.copytree(ROOT / "tests", Path(folder, "tests"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        venv = Path(folder, "venv")
        steps: list[list[str | Path]] = [
            [uv, "venv", "--no-project", "--python", python(version), venv],
            [uv, "pip", "install", "--quiet", "--only-binary=:all:", wheel, torch, *TEST_TOOLS],
            ["pyops", "info"],
            ["python", "-c", _CONTENTS],
            ["pytest", "-qrf", "--tb=short", "--backend=cpu", *tests],
            ["pytest", "-qrf", "--tb=short", "tests/package/test_registers.py"],
        ]
        isolated = {"PATH": str(venv / "bin"), "PYTHONPATH": "", "VIRTUAL_ENV": str(venv)}
        return all(
            subprocess.run(step, cwd=folder, env=os.environ | isolated).returncode == 0
            for step in steps
        )


def main(*tests: str) -> None:
    wheels = {
        version: wheel
        for version in PYTHONS
        for wheel in ROOT.glob(f"dist/*-cp{version.replace('.', '')}-*.whl")
    }
    if not wheels:
        sys.exit("dist/ has no wheel. Run `make wheel` first.")
    passed = {version: check(version, wheel, tests or TESTS) for version, wheel in wheels.items()}
    for version, has_passed in passed.items():
        print(f"Python {version}: {'passed' if has_passed else 'failed'}")
    sys.exit(0 if all(passed.values()) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
