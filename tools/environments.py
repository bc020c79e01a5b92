"""The conda-forge environments in which wheels are built and checked."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "wheels"
#: Those from 3.11 that the newest torch supports.
PYTHONS = "3.11", "3.12", "3.13", "3.14", "3.15"


def conda_environment(name: str, *packages: str) -> Path:
    """The folder of an environment. It is made again only if `packages` have changed."""
    folder = WORK / name
    record, wanted = folder / "requested.txt", "\n".join(packages)
    if record.exists() and record.read_text() == wanted:
        return folder
    if shutil.which("micromamba") is None:
        sys.exit("This needs micromamba on PATH, to install its tools from conda-forge.")
    shutil.rmtree(folder, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(folder)]
    subprocess.run([*create, "--override-channels", "-c", "conda-forge", *packages], check=True)
    record.write_text(wanted)
    return folder


def python(version: str) -> Path:
    return conda_environment(f"python{version}", f"python={version}", "pip") / "bin" / "python"
