"""The pixel loss with its gradient, from full-size logits and from smaller ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import OURS, Case, Workload, within
from pyops.bench.cases import _inputs
from pyops.bench.style import TRAINING, Function, Style


def _in_16_bits(logits: Tensor, target: Tensor, weight: Tensor | None, **options: Any) -> Tensor:
    """Torch's loss in 16 bits, reduced in float32. It is quicker than autocast, and less exact."""
    weight_16_bit = None if weight is None else weight.to(logits.dtype)
    losses = F.cross_entropy(
        logits, target, weight_16_bit, **{**options, "reduction": "none"}
    ).float()
    if options["reduction"] == "none":
        return losses
    counted = target != options["ignore_index"]
    return losses.sum() / (counted if weight is None else weight[target * counted] * counted).sum()


def loss(
    device: torch.device,
    style: Style = TRAINING,
    *,
    shape: _inputs.Shape,
    stride: float = 1,
    weighted: bool = False,
    smoothing: float = 0,
    reduction: str = "mean",
    label_type: torch.dtype = torch.int64,
    maps: Sequence[Tensor] = (),
) -> Workload:
    """From logits at 1 / `stride` of the target's size. 1 x 1 images become [N, C] rows."""
    logits = style.place(_inputs.logits(shape, stride), device)
    target = _inputs.labels(shape, maps=maps).to(device, label_type)
    if shape[2:] == (1, 1):
        logits, target = logits.flatten(1).detach(), target.flatten()
        logits.requires_grad_(style.passes != "forward")
    options: dict[str, Any] = {
        "weight": _inputs.beside(torch.rand(shape[1]) + 0.5, logits) if weighted else None,
        "ignore_index": _inputs.ignore_index(shape[1]),
        "reduction": reduction,
        "label_smoothing": smoothing,
    }

    def peer(function: Function) -> Function:
        if stride == 1:
            return lambda logits, target: function(logits, target.long())
        return lambda logits, target: function(reference.upsample(logits, shape[2:]), target.long())

    function = pyops.cross_entropy if stride == 1 else pyops.upsample_cross_entropy
    module = pyops.nn.CrossEntropyLoss if stride == 1 else pyops.nn.UpsampleCrossEntropyLoss
    theirs = style.either(partial(F.cross_entropy, **options), torch.nn.CrossEntropyLoss(**options))
    functions = {
        OURS: style.either(partial(function, **options), module(**options)),
        **style.torch_peers(style.widened(peer(theirs), narrow_result=False)),
    }
    # The 16-bit peer's backward pass is too inexact in float16, where the gradient underflows, and
    # through a resize, whose sums lose precision.
    if style.is_16_bit and (
        style.passes == "forward" or (style.dtype, stride) == (torch.bfloat16, 1)
    ):
        functions["16-bit torch"] = style.uncompiled(peer(partial(_in_16_bits, **options)))
    calls = style.calls(functions, logits, target)
    bytes_moved = logits.nbytes + target.nbytes
    if logits.requires_grad:
        # The CPU writes the gradient during forward. A GPU reads both inputs again in backward.
        bytes_moved += logits.nbytes + (bytes_moved if device.type == "cuda" else 0)
    return Workload.of(calls, bytes_moved, within(5e-2 if style.is_16_bit else 1e-3))


def _case(
    name: str, shape: _inputs.Shape, *, stride: int = 1, is_default: bool = True, **style: Any
) -> Case:
    """`style` has the fields that differ from TRAINING."""
    sizes = "x".join(map(str, shape[:2] if shape[2:] == (1, 1) else shape))
    source = "" if stride == 1 else f" from logits at 1/{stride} size"
    scaled = f", the loss scaled by {style['loss_scale']}" if "loss_scale" in style else ""
    layout = ", channels-last" if style.get("layout") == "channels_last" else ""
    dtype = f", {style['dtype']}".replace("torch.", "") if "dtype" in style else ""
    return Case(
        name,
        f"{sizes}{source}{layout}{dtype}{scaled}",
        partial(loss, style=replace(TRAINING, **style), shape=shape, stride=stride),
        is_small=shape == _TINY,
        is_default=is_default,
    )


_STREET, _SCENE, _TINY = _inputs.STREET, (2, 150, 512, 512), (1, 3, 16, 16)
_resized = partial(_case, stride=4, is_default=False)

CASES = (
    _case("cross_entropy", _STREET),
    _case("cross_entropy/scaled", _STREET, loss_scale=0.4, is_default=False),
    _case("cross_entropy/channels_last", _STREET, layout="channels_last", is_default=False),
    _case("cross_entropy/bfloat16", _STREET, dtype=torch.bfloat16, is_default=False),
    _case("cross_entropy/150_classes", _SCENE, is_default=False),
    _case("cross_entropy/150_channels_last", _SCENE, layout="channels_last"),
    _case("cross_entropy/2_classes", (8, 2, 512, 512)),
    _case("cross_entropy/rows", (256, 1000, 1, 1)),
    _case("cross_entropy/long_rows", (1024, 3136, 1, 1)),
    _case("cross_entropy/small", _TINY),
    _resized("upsample_cross_entropy", _STREET, is_default=True),
    _resized("upsample_cross_entropy/150_classes", _SCENE),
    _resized("upsample_cross_entropy/channels_last", _STREET, layout="channels_last"),
    _resized("upsample_cross_entropy/bfloat16", _STREET, dtype=torch.bfloat16),
    _resized("upsample_cross_entropy/small", _TINY),
)
