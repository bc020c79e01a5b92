"""Every op of pyops, taking and returning CuPy arrays in place of tensors.

Each function has the name and arguments of the one in `pyops`. It runs on CuPy's current stream,
and has no gradient. This module needs the `cupy` extra.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

import pyops
from pyops._extras import require
from pyops._nested import map_leaves

require("cupy", "cupy")

import cupy  # noqa: E402


def _to_tensor(array: Any) -> torch.Tensor:
    if any(stride < 0 for stride in array.strides):  # No tensor can view these.
        array = array.copy()
    return torch.from_dlpack(array)


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.get("out")
        if isinstance(out, cupy.ndarray) and any(stride < 0 for stride in out.strides):
            raise ValueError(
                f"{function.__name__}: out must have no negative stride, got {out.strides}"
            )
        # Torch's kernels and allocations go on CuPy's stream, so neither side has to wait.
        device, handle = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        stream = (
            torch.cuda.ExternalStream(handle, device)
            if handle
            else torch.cuda.default_stream(device)
        )
        with torch.cuda.stream(stream):
            args, kwargs = map_leaves(cupy.ndarray, _to_tensor, (args, kwargs))
            result = function(*args, **kwargs)
            return out if out is not None else map_leaves(torch.Tensor, _to_array, result)

    return call


def _to_array(tensor: torch.Tensor) -> Any:
    # Given the tensor itself, CuPy would pass its stream to `__dlpack__`, and torch refuses the
    # per-thread default stream. Both libraries are on one stream already, so -1 skips the sync.
    capsule = (tensor if tensor.is_cuda else tensor.cuda()).__dlpack__(stream=-1)
    return cupy.from_dlpack(capsule)


__all__ = [name for name in pyops.__all__ if name not in ("nn", "patch", "unpatch")]
globals().update({name: _on_arrays(getattr(pyops, name)) for name in __all__})
