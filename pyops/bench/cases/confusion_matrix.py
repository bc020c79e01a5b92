"""The confusion matrix from labels and from logits, and the fused argmax."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix
from torchmetrics.functional.classification import multiclass_confusion_matrix

import pyops
from pyops import reference
from pyops.bench.case import OURS, Agreement, Case, Workload, within
from pyops.bench.cases import _inputs
from pyops.bench.style import LAYOUTS, USUAL, Function, Style

_TORCHMETRICS = "torchmetrics"


def _resize_tolerance(style: Style) -> float:
    """The fraction of pixels that may change class because a resized logit rounds differently."""
    return style.tolerance(1e-5)


def _same_counts(tolerance: float, ours: Tensor, theirs: Tensor) -> Agreement:
    differing = int((ours - theirs).abs().sum()) // 2
    return Agreement(
        differing <= tolerance * int(ours.sum()), f"{differing} pixels are counted elsewhere"
    )


def _labels_of(logits: Tensor) -> Tensor:
    """The same labels as `argmax(1)`, in a third of its time on a CPU."""
    return logits.max(dim=1).indices


def _with_bincount(
    prediction: Tensor, target: Tensor, classes: int, ignore_index: int | None
) -> Tensor:
    """Ignored pixels go to a spare bin, which is quicker than selecting the others."""
    pairs = torch.add(prediction.long(), target.long(), alpha=classes)
    if ignore_index is not None:
        pairs.masked_fill_(target == ignore_index, classes**2)
    counts = torch.bincount(pairs.flatten(), minlength=classes**2 + 1)
    return counts[: classes**2].view(classes, classes)


def _with_cupy(
    prediction: Tensor, target: Tensor, classes: int, ignore_index: int | None
) -> Tensor:
    import cupy

    predicted, truth = cupy.from_dlpack(prediction), cupy.from_dlpack(target)
    pairs = truth.astype("int64", copy=False) * classes + (
        predicted.argmax(1) if predicted.ndim > truth.ndim else predicted
    )
    pairs = pairs.ravel() if ignore_index is None else pairs[truth != ignore_index]
    return torch.from_dlpack(cupy.bincount(pairs, minlength=classes**2).reshape(classes, classes))


def _updating(metric: Any, state: str) -> Function:
    """A function that clears a metric's state, updates it with one batch, and returns the state."""

    def update(prediction: Tensor, target: Tensor) -> Tensor:
        getattr(metric, state).zero_()
        metric.update(prediction, target)
        return getattr(metric, state)

    return update


def counting(
    device: torch.device,
    style: Style = USUAL,
    *,
    stride: float | None,
    shape: _inputs.Shape = _inputs.STREET,
    ignores: bool = True,
    label_type: torch.dtype = torch.int64,
    maps: Sequence[Tensor] = (),
) -> Workload:
    """From logits at 1 / `stride` of the target's size, or from labels."""
    classes = shape[1]
    target = _inputs.labels(shape, 0.05 if ignores else 0, maps).to(device, label_type)
    ignore_index = _inputs.ignore_index(classes) if ignores else None
    if stride is None:
        prediction = _inputs.labels(shape, 0, maps).to(device, label_type)
        prediction = LAYOUTS[style.layout](prediction[:, None])[:, 0]
    else:
        prediction = style.place(_inputs.logits(shape, stride), device)
    options: dict[str, Any] = {"num_classes": classes, "ignore_index": ignore_index}

    def with_argmax(count: Function, prediction: Tensor, target: Tensor) -> Tensor:
        if stride is None:
            return count(prediction, target)
        logits = prediction if stride == 1 else reference.upsample(prediction, shape[2:])
        return count(_labels_of(logits), target)

    ours = _updating(pyops.metrics.MeanIoU(**options).to(device), "counts")
    # Torchmetrics is quickest without validation. Pyops still checks every label.
    peer_options = {**options, "validate_args": False}
    theirs = style.either(
        partial(multiclass_confusion_matrix, **peer_options),
        _updating(MulticlassConfusionMatrix(**peer_options).to(device), "confmat"),
    )
    plain = partial(_with_bincount, classes=classes, ignore_index=ignore_index)
    total = torch.zeros(classes, classes, dtype=torch.int64, device=device)

    def accumulate(prediction: Tensor, target: Tensor) -> Tensor:
        counts = plain(prediction, target)
        return total.zero_().add_(counts)

    functions: dict[str, Function] = {
        OURS: style.either(
            partial(pyops.confusion_matrix, **options),
            lambda *arguments: ours(*arguments)[:-1].view(classes, classes),
        ),
        _TORCHMETRICS: style.uncompiled(partial(with_argmax, theirs)),
        **style.torch_peers(partial(with_argmax, style.either(plain, accumulate))),
    }
    if device.type == "cuda" and stride in (None, 1) and style == USUAL and find_spec("cupy"):
        functions["CuPy"] = partial(_with_cupy, classes=classes, ignore_index=ignore_index)
    compare = partial(_same_counts, 0 if stride in (None, 1) else _resize_tolerance(style))
    calls = style.calls(functions, prediction, target)
    return Workload.of(calls, prediction.nbytes + target.nbytes, compare)


def argmax(
    device: torch.device,
    style: Style = USUAL,
    *,
    shape: _inputs.Shape = _inputs.STREET,
    stride: float = 4,
) -> Workload:
    logits, size = style.place(_inputs.logits(shape, stride), device), shape[2:]
    functions: dict[str, Function] = {
        OURS: partial(pyops.upsample_argmax, size=size),
        **style.torch_peers(lambda logits: _labels_of(reference.upsample(logits, size))),
    }
    bytes_moved = logits.nbytes + shape[0] * size[0] * size[1] * 8
    return Workload.of(
        style.calls(functions, logits), bytes_moved, within(_resize_tolerance(style))
    )


CASES = (
    Case(
        "confusion_matrix",
        "4x512x1024 int64 labels, 19 classes, 5% ignored",
        partial(counting, stride=None),
    ),
    Case(
        "confusion_matrix/logits",
        "4x19x512x1024 logits, 5% ignored",
        partial(counting, stride=1),
    ),
    Case(
        "confusion_matrix/no_ignore_index",
        "4x512x1024 int64 labels, 19 classes, no ignore_index",
        partial(counting, stride=None, ignores=False),
        is_default=False,
    ),
    Case(
        "confusion_matrix/low_resolution",
        "4x19x128x256 logits against 512x1024 labels, 5% ignored",
        partial(counting, stride=4),
        is_default=False,
    ),
    Case(
        "confusion_matrix/small",
        "1x16x16 labels, 3 classes",
        partial(counting, stride=None, shape=(1, 3, 16, 16)),
        is_small=True,
    ),
    Case("upsample_argmax", "4x19x128x256 to 512x1024", argmax),
)
