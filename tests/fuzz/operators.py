"""Calls made straight to `torch.ops.pyops`: as a public function made them, and spoilt."""

import contextlib

import torch
from torch import Tensor

import pyops
from tests.fuzz.source import NON_FINITE
from tests.helpers import FLOATS, INTEGERS, assert_same

# Sizes between these and the limits are right, and would only be slow.
_INTEGERS = (-(2**63), -1, 0, 1, 2, 3, 40, 2**31, 2**32 + 1, 2**63 - 1)
_FLOATS = (*NON_FINITE, 0.0, -1.0, 1e-300, 1e-30, 0.5, 1e30, 1e300)
# The places that their masks take in the result depend on timing.
_UNORDERED = ("dense_edges", "pasted_edges", "resized_edges")


def _spoilt_tensor(source, tensor):
    way = source.randrange(6) if tensor.dim() else source.randrange(2, 6)
    if way < 2:
        shape, dim = list(tensor.shape), source.randrange(tensor.dim())
        shape[dim] = source.one_of(0, 1, shape[dim] + 1, max(shape[dim] - 1, 0))
        return tensor.new_zeros(shape)
    if way == 2:
        return source.one_of(tensor[None], tensor.flatten(), tensor.new_zeros(()))
    if way == 3:
        dtype = source.one_of(*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.float8_e5m2)
        return torch.zeros_like(tensor, dtype=dtype)
    if tensor.dtype == torch.bool:
        return ~tensor
    bits = torch.randint(256, (tensor.nbytes,), dtype=torch.uint8, device=tensor.device)
    return bits.view(tensor.dtype).view(tensor.shape)


def _spoilt(source, value):
    if isinstance(value, Tensor):
        return _spoilt_tensor(source, value)
    if isinstance(value, (list, tuple)) and value:
        return source.one_of([], [*value, *value], [*value[1:], _spoilt(source, value[0])])
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return source.one_of("", "none", "mean", "dark", "torchvision", "é" * 99)
    if isinstance(value, (int, float)):
        return source.choice(_INTEGERS if isinstance(value, int) else _FLOATS)
    return value


def repeat_and_spoil(source, operator, arguments, result):
    """The same call gives the same bits. With arguments changed, it returns or raises cleanly."""
    name = operator.__name__.split(".")[0]
    with torch.no_grad(), contextlib.suppress(ValueError):
        again = operator(*arguments)
        if name not in _UNORDERED:
            assert_same(again, result)

    spoilt = list(arguments)
    for index in source.sample(range(len(spoilt)), source.randint(1, min(2, len(spoilt)))):
        spoilt[index] = _spoilt(source, spoilt[index])
    if name == "heatmaps_to_keypoints" and spoilt[1].dtype in FLOATS:  # Time follows their area.
        spoilt[1] = spoilt[1].where((spoilt[1].abs() < 99) | (spoilt[1].abs() > 1e5), 0)
    message = "pyops: out of memory"
    _clear_latches(source)
    try:
        with torch.no_grad():
            operator(*spoilt)
    except (ValueError, torch.OutOfMemoryError) as error:
        message = str(error)
    assert message.split(": ")[0].isidentifier(), message
    _clear_latches(source)


def _clear_latches(source):
    for _ in range(2 * source.backend.latches):
        with contextlib.suppress(ValueError):
            pyops.check(source.backend.device)
