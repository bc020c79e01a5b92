"""Builds the test-only targets of libraries.cmake on demand."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from pyops._native import instruction_sets

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / f"testing-{sys.implementation.cache_tag}"


def _cmake(*arguments):
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    environment = {**os.environ, "PATH": path, "LD_PRELOAD": ""}
    done = subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@functools.cache
def _configure():
    _cmake(
        f"-S{ROOT}",
        f"-B{FOLDER}",
        "-GNinja",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DPYOPS_TESTING_ISA={instruction_sets()[0]}",
    )


@functools.cache
def build(*targets):
    """Brings `targets` up to date, and returns the folder that they are in."""
    _configure()
    _cmake("--build", FOLDER, "--target", *targets)
    return FOLDER
