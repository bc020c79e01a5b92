"""Runs nvcc for the build, and records the registers that each kernel spills.

Usage: record_spills.py NVCC ARGUMENTS... Beside the object file it writes OBJECT.txt, with a line
for each function: its architecture, the bytes of registers that it spills, and its name.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_STATISTICS = re.compile(r"ptxas info|\s+\d+ bytes stack frame")


def spills(log: str) -> Iterator[str]:
    architecture = function = ""
    for line in log.splitlines():
        if found := re.search(r"Compiling entry function .* for '(\w+)'", line):
            architecture = found[1]
        elif found := re.search(r"Function properties for (\S+)", line):
            function = found[1]
        elif found := re.search(r"(\d+) bytes spill stores", line):
            yield f"{architecture} {found[1]} {function}\n"


def main(*command: str) -> int:
    done = subprocess.run([*command, "-Xptxas=-v"], stderr=subprocess.PIPE, errors="replace")
    lines = done.stderr.splitlines(keepends=True)
    sys.stderr.writelines(line for line in lines if not _STATISTICS.match(line))
    Path(f"{command[command.index('-o') + 1]}.txt").write_text("".join(spills(done.stderr)))
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
