"""The confusion matrix from labels and from logits, and the fused argmax."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import FASTEST, FLOOR, Agreement, Case, Workload, small_case, within
from pyops.bench.cases import _inputs

_METRICS = "torchmetrics"
# A resized logit that rounds the other way moves a pixel between two bins.
_MOVED_SHARE = 1e-5


def _same_counts(ours: Tensor, theirs: Tensor) -> Agreement:
    moved = int((ours - theirs).abs().sum()) // 2
    return Agreement(
        moved <= _MOVED_SHARE * int(ours.sum()), f"{moved} pixels are counted elsewhere"
    )


def _with_cupy(
    prediction: Tensor, target: Tensor, classes: int, ignore_index: int | None
) -> Tensor:
    import cupy

    predicted, truth = cupy.from_dlpack(prediction), cupy.from_dlpack(target)
    pairs = truth * classes + (predicted.argmax(1) if predicted.ndim > truth.ndim else predicted)
    pairs = pairs.ravel() if ignore_index is None else pairs[truth != ignore_index]
    return torch.from_dlpack(cupy.bincount(pairs, minlength=classes**2).reshape(classes, classes))


def counting(
    device: torch.device,
    stride: int | None,
    shape: tuple[int, int, int, int] = _inputs.STREET,
    ignores: bool = True,
) -> Workload:
    """From logits at 1 / `stride` of the target's size, or from labels."""
    target = _inputs.labels(shape, 0.05 * ignores).to(device)
    ignore_index = _inputs.IGNORED if ignores else None
    if stride is None:
        prediction = _inputs.labels(shape, ignored=0).to(device)
    else:
        prediction = _inputs.logits(shape, stride).to(device)
    options = {"num_classes": shape[1], "ignore_index": ignore_index}

    def with_argmax(count: Callable[..., Tensor]) -> Tensor:
        if stride is None:
            return count(prediction, target, **options)
        logits = prediction if stride == 1 else reference.upsample(prediction, shape[2:])
        return count(logits.argmax(dim=1), target, **options)

    peers = {}
    if find_spec("torchmetrics"):
        from torchmetrics.functional.classification import multiclass_confusion_matrix

        # Its quickest setting. Pyops checks every label all the same.
        peers[_METRICS] = partial(
            with_argmax, partial(multiclass_confusion_matrix, validate_args=False)
        )
    peers["plain torch"] = partial(with_argmax, reference.confusion_matrix)
    if device.type == "cuda" and stride in (None, 1) and find_spec("cupy"):
        peers["CuPy"] = partial(_with_cupy, prediction, target, shape[1], ignore_index)
    ours = partial(pyops.confusion_matrix, prediction, target, shape[1], ignore_index=ignore_index)
    return Workload(ours, peers, prediction.nbytes + target.nbytes, _same_counts)


def argmax(device: torch.device, shape: tuple[int, int, int, int] = _inputs.STREET) -> Workload:
    logits, size = _inputs.logits(shape, 4).to(device), shape[2:]
    return Workload(
        partial(pyops.upsample_argmax, logits, size),
        {"plain torch": lambda: reference.upsample(logits, size).argmax(dim=1)},
        logits.nbytes + shape[0] * size[0] * size[1] * 8,
        within(_MOVED_SHARE),
    )


CASES = (
    Case(
        "confusion_matrix",
        "4x512x1024 int64 labels, 19 classes, 5% ignored",
        partial(counting, stride=None),
        cpu={_METRICS: 10},
        cuda={_METRICS: 5},
    ),
    Case(
        "confusion_matrix/logits",
        "the same from logits; peers take the argmax first",
        partial(counting, stride=1),
        cpu={_METRICS: 25},
        cuda={FLOOR: 0.8},
    ),
    Case(
        "confusion_matrix/no_ignore_index",
        "from labels, where the peers have no pixels to mask out",
        partial(counting, stride=None, ignores=False),
        cpu={_METRICS: 10, FASTEST: 2},
        cuda={_METRICS: 5},
        is_default=False,
    ),
    Case(
        "confusion_matrix/low_resolution",
        "the same from logits at 1/4 size",
        partial(counting, stride=4),
        cpu={_METRICS: 25},
        cuda={_METRICS: 10},
        is_default=False,
    ),
    small_case(
        "confusion_matrix/small",
        "1x16x16 labels, 3 classes",
        partial(counting, stride=None, shape=(1, 3, 16, 16)),
        FASTEST,
    ),
    Case(
        "upsample_argmax", "4x19x128x256 to 512x1024", argmax, cpu={FASTEST: 2}, cuda={FASTEST: 2}
    ),
)
