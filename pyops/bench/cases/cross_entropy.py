"""The pixel loss with its gradient, from full-size logits and from smaller ones."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import (
    FASTEST,
    FLOOR,
    Case,
    Workload,
    compiled,
    forward_and_backward,
    small_case,
    within,
)
from pyops.bench.cases import _inputs

_EAGER, _COMPILED = "plain torch", "torch.compile"


def _with_torch(logits: Tensor, target: Tensor) -> Tensor:
    if logits.shape[2:] != target.shape[1:]:
        logits = reference.upsample(logits, target.shape[1:])
    # As under autocast. Torch's 16-bit sums over this many pixels are far out.
    return F.cross_entropy(logits.float(), target, ignore_index=_inputs.IGNORED)


def loss(
    device: torch.device,
    shape: tuple[int, int, int, int],
    stride: int,
    *,
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
    every_peer: bool = True,
) -> Workload:
    logits = _inputs.logits(shape, stride).to(device, dtype, memory_format=memory_format)
    logits.requires_grad_()
    target = _inputs.labels(shape).to(device)
    ours = partial(pyops.upsample_cross_entropy, logits, target, ignore_index=_inputs.IGNORED)
    peers = {_EAGER: partial(_with_torch, logits, target)}
    if every_peer:
        peers[_COMPILED] = compiled(_with_torch, logits, target)
    return Workload(
        forward_and_backward(ours, [logits]),
        {name: forward_and_backward(call, [logits]) for name, call in peers.items()},
        3 * logits.nbytes + 2 * target.nbytes,  # Each pass reads them both.
        within(1e-3 if dtype == torch.float32 else 5e-2),
    )


def _cases(stride: int, ratio: float, cuda: dict[str, float]) -> list[Case]:
    name = "cross_entropy" if stride == 1 else "upsample_cross_entropy"
    source = "" if stride == 1 else f" from logits at 1/{stride} size"
    street, scene = partial(loss, shape=_inputs.STREET), partial(loss, shape=(2, 150, 512, 512))
    variants = {
        "": ("4x19x512x1024", street, ratio),
        "/150_classes": ("2x150x512x512", scene, ratio),
        "/channels_last": (
            "4x19x512x1024",
            partial(street, memory_format=torch.channels_last),
            ratio / 2,
        ),
        "/bfloat16": ("4x19x512x1024", partial(street, dtype=torch.bfloat16), ratio / 2),
    }
    full = [
        Case(
            name + suffix,
            f"loss and gradient, {size}{source}",
            partial(build, stride=stride),
            cpu={FASTEST: wanted},
            cuda={peer: value * wanted / ratio for peer, value in cuda.items()},
            is_default=not suffix,
        )
        for suffix, (size, build, wanted) in variants.items()
    ]
    small = small_case(
        f"{name}/small",
        f"loss and gradient, 1x3x16x16{source}",
        partial(loss, shape=(1, 3, 16, 16), stride=stride, every_peer=False),
        _EAGER,
        backward=True,
    )
    return [*full, small]


CASES = (*_cases(1, 5, {_EAGER: 2, FLOOR: 0.8}), *_cases(4, 12, {_EAGER: 10, _COMPILED: 3}))
