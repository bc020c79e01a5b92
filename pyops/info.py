"""What this installation is, and what it runs on."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import pyops
from pyops import _native
from pyops._libraries import CUDA_PROBLEM, INSTRUCTION_SET, driver_version

_PEERS = (
    "torchvision",
    "torchmetrics",
    "transformers",
    "onnxruntime",
    "pycocotools",
    "hotcoco",
    "openvino",
    "triton",
    "torch-ms-deform-attn",
    "detectron2",
    "ultralytics",
    "segmentation-models-pytorch",
    "monai",
)


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _gpu(index: int) -> str:
    try:
        gpu = torch.cuda.get_device_properties(index)
    except RuntimeError as error:  # Torch counts GPUs even where the driver is too old for it.
        return f"one that torch cannot open: {error}"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def describe() -> dict[str, Any]:
    """The versions, build and devices, as plain JSON values."""
    versions = {
        "pyops": pyops.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name in _PEERS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "versions": versions,
        "compiler": _native.compiler,
        "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]).strip(),
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "instruction_set": INSTRUCTION_SET,
        "instruction_sets": _native.instruction_sets(),
        "cuda_version": _native.cuda_version or None,
        "cuda_architectures": _native.cuda_architectures or None,
        "cuda_driver": driver_version(),
        "cuda_problem": CUDA_PROBLEM,
        "gpus": [_gpu(index) for index in range(torch.cuda.device_count())],
    }
