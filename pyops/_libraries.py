"""Loads the compiled kernels: the best CPU library for this processor, and CUDA's if it can run."""

import ctypes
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

_REINSTALL = "install pyops again with `pip install --force-reinstall --no-deps --no-cache-dir`"


def _load(name: str) -> None:
    torch.ops.load_library(str(Path(__file__).with_name(f"libpyops_{name}.so")))


def _load_cpu() -> str:
    supported = native.instruction_sets()
    if not supported:
        raise ImportError(
            "pyops was built for an instruction set that this processor lacks. "
            "Install it again on this machine, or with PYOPS_BUILD_ISA=all."
        )
    name = os.environ.get("PYOPS_ISA") or supported[0]
    if name not in supported:
        raise ImportError(f"PYOPS_ISA must be one of {supported} here, got {name!r}")
    _load(name)
    return name


def driver_version() -> str | None:
    """The latest CUDA that the NVIDIA driver runs, such as "12.4", or None without a driver.

    This call needs no `cuInit`, after which a forked process could not use CUDA.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0 or version.value == 0:
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _load_cuda() -> str | None:
    if not native.cuda_version:
        return (
            "this is a CPU-only build of pyops. For the CUDA build, put nvcc (CUDA 12 or later) on "
            f"PATH or set CUDA_HOME, and {_REINSTALL}"
        )
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support. Install a CUDA build of torch"
    # A driver runs code from any release of its own major version, and from earlier ones.
    driver = driver_version()
    if driver and _major(driver) < _major(native.cuda_version):
        return (
            f"the NVIDIA driver is too old: it supports CUDA {driver}, and pyops was built with "
            f"CUDA {native.cuda_version}. Update the driver, or put an nvcc that it supports "
            f"(CUDA 12 or later) on PATH and {_REINSTALL}"
        )
    _load("cuda")
    return None


#: The instruction set of the CPU kernels in use.
INSTRUCTION_SET = _load_cpu()
#: Why the CUDA kernels are not loaded and how to get them, or None if they are.
CUDA_PROBLEM = _load_cuda()


def lacks_kernels(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is on a GPU that this installation cannot use."""
    return CUDA_PROBLEM is not None and tensor.is_cuda
