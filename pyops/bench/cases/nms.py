"""Non-maximum suppression of proposals."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor

import pyops
from pyops.bench.case import OURS, Call, Case, Workload, within
from pyops.bench.cases import _inputs, _runtimes
from pyops.bench.style import USUAL, Function, Style


def _with_runtimes(
    threshold: float,
    max_output: int | None,
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None = None,
) -> dict[str, Call]:
    """ONNX takes a row of scores for each class, and gives the kept boxes class by class."""
    rows = scores[None]
    if classes is not None:
        rows = scores.where(classes == classes.unique()[:, None], -1)
    negated_scores = -scores.numpy()

    def in_order(selected: Any) -> Any:
        kept = selected[:, 2]
        return kept if classes is None else kept[np.argsort(negated_scores[kept])][:max_output]

    limits = max_output or len(boxes), threshold, -0.5
    return _runtimes.peers(
        "NonMaxSuppression",
        boxes[None],
        rows[None],
        constants=tuple(torch.tensor([limit]) for limit in limits),
        finish=in_order,
    )


def suppression(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 5000,
    classes: int | None = None,
    threshold: float = 0.7,
    clustered: bool = False,
    max_output: int | None = None,
) -> Workload:
    # Scores are distinct, because torchvision orders ties freely. Coordinates are whole numbers,
    # because its batched_nms adds an offset for each class, which would round fractions.
    boxes = style.place(_inputs.boxes(count, 800, 1333, clustered=clustered).round(), device)
    arguments = [boxes, _inputs.beside(torch.randperm(count) / count, boxes)]
    if classes:
        arguments.append(torch.randint(classes, (count,)).to(device))
    ours: Function = pyops.batched_nms if classes else pyops.nms
    theirs = torchvision.ops.batched_nms if classes else torchvision.ops.nms
    functions = {
        OURS: lambda *inputs: ours(*inputs, threshold, max_output=max_output),
        "torchvision": style.widened(
            lambda *inputs: theirs(*inputs, threshold)[:max_output], narrow_result=False
        ),
    }
    if classes:  # Torchvision may loop over the classes in Python.
        functions["torchvision"] = style.uncompiled(functions["torchvision"])
    calls = style.calls(functions, *arguments)
    if _runtimes.can_run(device, style):
        calls |= _with_runtimes(threshold, max_output, *arguments)
    return Workload.of(calls, None, within(0))


CASES = (
    Case(
        "nms",
        "5,000 boxes, threshold 0.7",
        suppression,
    ),
    Case(
        "nms/batched",
        "5,000 boxes in 80 classes, threshold 0.7",
        partial(suppression, classes=80),
    ),
    Case(
        "nms/small",
        "10 boxes, threshold 0.7",
        partial(suppression, count=10),
        is_small=True,
    ),
)
