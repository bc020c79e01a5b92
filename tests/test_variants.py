"""The op tests again, in processes that load other builds of the kernels."""

import os
import subprocess

import pytest

from pyops._native import instruction_sets
from tests.backends import SANITIZED
from tests.emulator.build import build
from tests.helpers import run_python

OP_TESTS = ("-m", "pytest", "-qx", "-p", "no:cacheprovider", "tests/ops")


@pytest.mark.parametrize("instruction_set", instruction_sets()[1:])
def test_older_instruction_sets(instruction_set):
    environment = {**os.environ, "PYOPS_ISA": instruction_set}
    # Tests that name their backends are about torch or memory, and are slow.
    run_python(*OP_TESTS, "--backend=cpu", "-m", "not backends", env=environment)


def test_under_address_and_undefined_behaviour_sanitizers():
    build(*[f"pyops_{name}" for name in SANITIZED])
    # The C++ runtime must be there from the start too, or exceptions cannot be intercepted.
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    backends = [f"--backend={name}" for name in SANITIZED]
    run_python(*OP_TESTS, *backends, "--capture=sys", env=environment)
