"""Pytest on each older instruction set that was built and that this processor has.

Usage: python -m tests.instruction_sets [pytest's arguments]
"""

import os
import subprocess
import sys

from pyops._native import instruction_sets


def main(*arguments):
    # Tests that name their backends are about torch or memory, and are slow.
    command = [sys.executable, "-m", "pytest", "--backend=cpu", "-m", "not backends", *arguments]
    for name in instruction_sets()[1:]:
        print(f"The {name} kernels", flush=True)
        if status := subprocess.run(command, env={**os.environ, "PYOPS_ISA": name}).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
