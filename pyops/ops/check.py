"""Raising the wrong values that CUDA kernels have latched."""

import torch

from pyops._libraries import lacks_kernels
from pyops.ops._batching import sample_by_sample
from pyops.ops._operator import Operator

_check = Operator("check(Tensor anchor) -> ()", lambda anchor: None, batching=sample_by_sample)


def check(device: torch.device | str | int | None = None) -> None:
    """Waits for a CUDA device, and raises the first wrong value that an op has met on it.

    A CUDA kernel does not synchronise to report a batch index, level or label that is out of range.
    It records the error, and this function or the op's next call raises it. On the CPU ops raise at
    once, so there is nothing to check.

    Args:
        device: The device to check. The default is the current CUDA device, if CUDA is in use.

    Raises:
        ValueError: If an op has met a wrong value. The message names the op and the value.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
    anchor = torch.empty(0, device=device)
    if lacks_kernels(anchor):  # No op has run there.
        return
    if anchor.is_cuda:
        torch.cuda.synchronize(anchor.device)
    _check(anchor)
