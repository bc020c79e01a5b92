"""Choosing the device to run on."""

import torch

from pyops._libraries import CUDA_PROBLEM


def select_device(name: torch.device | str | None) -> torch.device:
    """Makes it the current device. By default it is a GPU, if there is one."""
    usable = ["cpu"]
    if not CUDA_PROBLEM and torch.cuda.is_available():
        usable = ["cuda", *[f"cuda:{i}" for i in range(torch.cuda.device_count())], "cpu"]
    if name is not None and str(name) not in usable:
        raise ValueError(f"--device must be one of {usable} here, got {name!r}; see `pyops info`")
    device = torch.device(name or usable[0])
    if device.index is not None:
        torch.cuda.set_device(device)
    return device
