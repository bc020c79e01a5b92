"""The Dice, binary and focal losses with their gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

import pyops
from pyops import reference
from pyops.bench.case import OURS, Case, Workload, within
from pyops.bench.cases import _inputs
from pyops.bench.style import TRAINING, Function, Style

SMP, MONAI = "segmentation_models_pytorch", "monai"


def _logits_and_target(
    device: torch.device,
    style: Style,
    shape: Sequence[int],
    stride: float,
    label_type: torch.dtype,
    maps: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """The target is [N, 1, *spatial]: class indices, or for one channel a floating mask."""
    images, classes, *size = shape
    logits = 3 * torch.randn(images, classes, *[max(int(side / stride), 1) for side in size])
    if maps:
        target = _inputs.labels((images, max(classes, 2), size[0], size[1]), 0, maps)
    else:
        target = torch.randint(max(classes, 2), (images, *size))
    dtype = label_type if classes > 1 else torch.promote_types(style.dtype, torch.float32)
    return style.place(logits, device), target[:, None].to(device, dtype)


def _workload(
    style: Style,
    ours: Function,
    plain: Function,
    libraries: dict[str, Function],
    logits: Tensor,
    target: Tensor,
    tolerance: float = 1e-3,
) -> Workload:
    def resized(peer: Function) -> Function:
        def call(logits: Tensor, target: Tensor) -> Tensor:
            if logits.shape[2:] != target.shape[2:]:
                logits = reference.upsample(logits, target.shape[2:])
            return peer(logits, target if target.is_floating_point() else target.long())

        return style.widened(call, narrow_result=False)

    functions = {OURS: ours, **style.torch_peers(resized(plain))}
    functions |= {name: style.uncompiled(resized(peer)) for name, peer in libraries.items()}
    bytes_moved = logits.nbytes + target.nbytes
    if logits.requires_grad:  # Backward reads both again.
        bytes_moved += bytes_moved + logits.nbytes
    calls = style.calls(functions, logits, target)
    return Workload.of(calls, bytes_moved, within(5e-2 if style.is_16_bit else tolerance))


def _installed(library: str, name: str, **options: Any) -> dict[str, Function]:
    """The peer imports its library when it is first called, so a broken one fails only its row."""
    if not find_spec(library):
        return {}
    criterion = cache(lambda: getattr(import_module(f"{library}.losses"), name)(**options))
    return {library: lambda logits, target: criterion()(logits, target)}


def dice(
    device: torch.device,
    style: Style = TRAINING,
    *,
    shape: Sequence[int],
    stride: float = 1,
    with_cross_entropy: bool = False,
    library_peer: bool = False,
    label_type: torch.dtype = torch.int64,
    maps: Sequence[Tensor] = (),
) -> Workload:
    """Alone it has smp's conventions, and with cross-entropy MONAI's."""
    is_binary = shape[1] == 1
    options: dict[str, Any] = {"activation": "sigmoid" if is_binary else "softmax"}
    if with_cross_entropy:
        options |= {"per_image": True, "skip_absent": False, "smooth": 1e-5}

    def plain(logits: Tensor, target: Tensor) -> Tensor:
        loss = reference.dice_loss(logits, target, **options)
        if not with_cross_entropy:
            return loss
        if is_binary:
            return loss + F.binary_cross_entropy_with_logits(logits, target)
        return loss + F.cross_entropy(logits, target[:, 0])

    libraries = {}
    if library_peer and with_cross_entropy:
        activation = {"sigmoid": True} if is_binary else {"softmax": True, "to_onehot_y": True}
        libraries = _installed(MONAI, "DiceCELoss", **activation)
    elif library_peer:
        libraries = _installed(SMP, "DiceLoss", mode="binary" if is_binary else "multiclass")
    factor = 1.0 if with_cross_entropy else 0.0
    ours = style.either(
        partial(pyops.dice_loss, cross_entropy=factor, **options),
        pyops.nn.DiceLoss(cross_entropy=factor, **options),
    )
    tensors = _logits_and_target(device, style, shape, stride, label_type, maps)
    # Smp adds up millions of pixels by a float32 norm, which is off in the third digit.
    tolerance = 1e-2 if SMP in libraries else 1e-3
    return _workload(style, ours, plain, libraries, *tensors, tolerance=tolerance)


def binary(
    device: torch.device,
    style: Style = TRAINING,
    *,
    shape: Sequence[int],
    stride: float = 1,
    gamma: float = 2,
    library_peer: bool = False,
    label_type: torch.dtype = torch.int64,
    maps: Sequence[Tensor] = (),
) -> Workload:
    """A sigmoid for each class against the rest, as in smp's focal loss."""
    is_binary = shape[1] == 1
    classes = torch.arange(shape[1], device=device).view(-1, *[1] * len(shape[2:]))

    def plain(logits: Tensor, target: Tensor) -> Tensor:
        masks = target if is_binary else (target == classes).to(logits.dtype)
        if gamma == 0:
            return F.binary_cross_entropy_with_logits(logits, masks)
        return sigmoid_focal_loss(logits, masks, -1, gamma, "mean")

    def without_channel_axis(loss: Function) -> Function:
        return lambda logits, target: loss(logits, target[:, 0])

    mode = "binary" if is_binary else "multiclass"
    found = _installed(SMP, "FocalLoss", mode=mode, gamma=gamma) if library_peer else {}
    libraries = {name: without_channel_axis(loss) for name, loss in found.items()}
    ours = style.either(
        partial(pyops.binary_cross_entropy, gamma=gamma),
        pyops.nn.BinaryCrossEntropyLoss(gamma=gamma),
    )
    tensors = _logits_and_target(device, style, shape, stride, label_type, maps)
    return _workload(style, ours, plain, libraries, *tensors)


def anchors(device: torch.device, style: Style = TRAINING, *, shape: Sequence[int]) -> Workload:
    """RetinaNet's loss. The peer in plain torch is torchvision's own."""
    logits = style.place(torch.randn(shape) - 4, device)
    target = (torch.rand(shape) < 1e-4).to(device, torch.float32)
    options: dict[str, Any] = {"gamma": 2, "alpha": 0.25, "reduction": "sum"}
    ours = partial(pyops.binary_cross_entropy, **options)
    return _workload(style, ours, partial(sigmoid_focal_loss, **options), {}, logits, target)


def softmax_focal(
    device: torch.device, style: Style = TRAINING, *, shape: Sequence[int], stride: float = 1
) -> Workload:
    def plain(logits: Tensor, target: Tensor) -> Tensor:
        losses = F.cross_entropy(logits, target[:, 0], reduction="none")
        return (losses * (1 - (-losses).exp()).square()).mean()

    tensors = _logits_and_target(device, style, shape, stride, torch.int64, ())
    return _workload(style, partial(pyops.upsample_cross_entropy, gamma=2), plain, {}, *tensors)


_SHAPES = {"": _inputs.STREET, "/binary": (8, 1, 1024, 1024), "/volume": (2, 14, 96, 96, 96)}
_TINY, _ANCHORS = (1, 3, 16, 16), (2, 120_000, 80)
_DEFAULT_CASES = "dice_loss", "focal_loss", "focal_loss/anchors"


def _case(
    name: str, what: str, build: Callable[..., Workload], shape: Sequence[int], stride: int = 1
) -> Case:
    source = "" if stride == 1 else f" from logits at 1/{stride} size"
    return Case(
        name,
        f"{what}: {'x'.join(map(str, shape))}{source}",
        partial(build, shape=shape) if stride == 1 else partial(build, shape=shape, stride=stride),
        is_small=shape == _TINY,
        is_default=name in _DEFAULT_CASES,
    )


def _family(name: str, what: str, build: Callable[..., Workload]) -> list[Case]:
    build = partial(build, library_peer=True)
    channels_last = partial(build, style=replace(TRAINING, layout="channels_last"))
    return [
        *[_case(name + suffix, what, build, shape) for suffix, shape in _SHAPES.items()],
        _case(f"{name}/channels_last", f"{what}, channels-last", channels_last, _inputs.STREET),
        _case(f"{name}/resized", what, build, _inputs.STREET, 4),
        _case(f"{name}/binary_resized", what, build, _SHAPES["/binary"], 4),
        _case(f"{name}/small", what, build, _TINY),
    ]


CASES = (
    *_family("dice_loss", "Dice loss", dice),
    *_family("dice_and_ce", "Dice with cross-entropy", partial(dice, with_cross_entropy=True)),
    *_family("focal_loss", "sigmoid focal loss", binary),
    _case("focal_loss/anchors", "sigmoid focal loss", anchors, _ANCHORS),
    _case("focal_loss/softmax", "softmax focal loss", softmax_focal, _inputs.STREET),
    _case("focal_loss/softmax_resized", "softmax focal loss", softmax_focal, _inputs.STREET, 4),
)
