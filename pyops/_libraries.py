"""Loads the compiled kernels: the best CPU library for this processor, and CUDA's if it can run."""

import os
from pathlib import Path

import torch

try:
    import pyops._native as native
except ModuleNotFoundError as error:
    raise ImportError(
        f"pyops was imported from {Path(__file__).parent}, which has no kernels for this Python. "
        "In a checkout, run `make install` or `pip install -e .`; to use an installed copy, "
        "start Python in another folder."
    ) from error


def _load(name: str) -> None:
    torch.ops.load_library(str(Path(__file__).with_name(f"libpyops_{name}.so")))


def _load_cpu() -> str:
    supported = native.instruction_sets()
    name = os.environ.get("PYOPS_ISA") or supported[0]
    if name not in supported:
        raise ImportError(f"PYOPS_ISA must be one of {supported} on this processor, got {name!r}")
    _load(name)
    return name


def _load_cuda() -> str | None:
    if not native.cuda_version:
        return (
            "this is a CPU-only build of pyops. For the CUDA build, put nvcc (CUDA 12 or later) on "
            "PATH or set CUDA_HOME, and install pyops again with "
            "`pip install --force-reinstall --no-deps --no-cache-dir`"
        )
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support. Install a CUDA build of torch"
    _load("cuda")
    return None


#: The instruction set of the CPU kernels in use.
INSTRUCTION_SET = _load_cpu()
#: Why the CUDA kernels are not loaded and how to get them, or None if they are.
CUDA_PROBLEM = _load_cuda()
