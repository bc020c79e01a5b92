"""Builds the test-only targets of CMakeLists.txt on demand."""

import fcntl
import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _cmake(*arguments):
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    environment = {**os.environ, "PATH": path, "LD_PRELOAD": ""}
    done = subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@functools.cache
def build(*targets):
    """Brings `targets` up to date, and returns the folder that they are in.

    They are built where `make install` builds, to share its objects. Test processes take turns.
    """
    folder = ROOT / "build" / sys.implementation.cache_tag
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "build.ninja").exists():
            python = f"-DPython_EXECUTABLE={sys.executable}"
            _cmake(f"-S{ROOT}", f"-B{folder}", "-GNinja", python, "-DPYOPS_CUDA=OFF")
        _cmake("--build", folder, "--target", *targets)
    return folder / "tests" / "emulator"
