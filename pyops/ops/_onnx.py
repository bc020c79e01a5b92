"""RoIAlign and NMS as ONNX's standard nodes (opset 16 and later), for both of torch's exporters."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyops.ops._arguments import sum_dtype


def is_exporting() -> bool:
    tracing = torch.jit.is_tracing() or torch.compiler.is_exporting()
    return tracing and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


class _TracedNode(torch.autograd.Function):
    """The exporter that traces runs `forward` for a value, and writes what `symbolic` returns."""

    @staticmethod
    def forward(ctx: Any, name: str, attributes: Any, run: Any, *inputs: Tensor) -> Tensor:
        return run(*inputs)

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: Any, run: Any, *inputs: Any) -> Any:
        suffixes = {int: "i", float: "f", str: "s"}
        return graph.op(
            name, *inputs, **{f"{k}_{suffixes[type(v)]}": v for k, v in attributes.items()}
        )


def _node(name: str, inputs: Sequence[Tensor], attributes: dict[str, Any], run: Any) -> Tensor:
    """`run(*inputs)` computes the node's result, or while exporting without data its shape."""
    if torch.jit.is_tracing():
        return _TracedNode.apply(name, attributes, run, *inputs)
    like = run(*inputs)
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=like.dtype, shape=like.shape)


def roi_align(
    input: Tensor, boxes: Tensor, bins: tuple[int, int], scale: float, ratio: int, aligned: bool
) -> Tensor:
    def run(input: Tensor, corners: Tensor, images: Tensor) -> Tensor:
        rows = torch.cat([images[:, None].to(corners.dtype), corners], dim=1)
        return torch.ops.pyops.roi_align(input, rows, *bins, scale, ratio, aligned, False)

    attributes = {
        "coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel",
        "output_height": int(bins[0]),
        "output_width": int(bins[1]),
        "sampling_ratio": max(ratio, 0),
        "spatial_scale": float(scale),
    }
    # The node wants boxes of the features' type, and 16 bits are too few for them.
    wide = input.to(sum_dtype(input))
    pooled = _node(
        "RoiAlign", (wide, boxes[:, 1:].to(wide.dtype), boxes[:, 0].long()), attributes, run
    )
    return pooled.to(input.dtype) if input.is_floating_point() else pooled


def levels(
    boxes: Tensor, scales: Sequence[float], canonical_scale: float, canonical_level: float
) -> Tensor:
    """The kernels' choice of level for each box."""
    side = ((boxes[:, 3] - boxes[:, 1]) * (boxes[:, 4] - boxes[:, 2])).sqrt()
    octave = (canonical_level + torch.log2(side / canonical_scale) + 1e-6).floor()
    chosen, passed = torch.zeros_like(octave, dtype=torch.int64), round(-math.log2(scales[0]))
    for level, scale in enumerate(scales):
        if (own := round(-math.log2(scale))) > passed:
            chosen, passed = chosen.masked_fill(octave > passed, level), own
    return chosen


def multiscale_roi_align(
    features: Sequence[Tensor],
    boxes: Tensor,
    levels: Tensor,
    bins: tuple[int, int],
    scales: Sequence[float],
    *options: Any,
) -> Tensor:
    rows = [(levels == level).nonzero()[:, 0] for level in range(len(features))]
    pooled = [
        roi_align(level, boxes[own], bins, scale, *options)
        for level, own, scale in zip(features, rows, scales, strict=True)
    ]
    return torch.cat(pooled)[torch.cat(rows).argsort()]


def nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, threshold: float, max_output: int | None
) -> Tensor:
    def run(boxes: Tensor, table: Tensor, *limits: Tensor) -> Tensor:
        if not torch.jit.is_tracing():
            # [unknown, 3], from an op that the exporter knows and drops. The table's size would
            # overflow as a bound, if the number of boxes is unknown too.
            return boxes[..., :1].nonzero()
        if table.numel() == 0:  # No boxes, and so no classes to choose from.
            return table.new_empty((0, 3), dtype=torch.int64)
        best, classes = table[0].max(0)
        kept = torch.ops.pyops.nms(boxes[0], best, classes, threshold, None)
        return torch.stack([kept * 0, classes[kept], kept], dim=1)

    # The node takes a row of scores for each class, and passes over those below its threshold.
    scores = scores.float()
    table = (
        scores[None] if idxs is None else scores.where(idxs == idxs.unique()[:, None], -torch.inf)
    )
    limits = [torch.tensor([value]) for value in (sys.maxsize, float(threshold), torch.finfo().min)]
    chosen = _node("NonMaxSuppression", (boxes.float()[None], table[None], *limits), {}, run)[:, 2]
    # They come class by class. Through a mask, nothing depends on the node's stand-in for a size.
    kept = (
        torch.zeros_like(scores, dtype=torch.int64).scatter(0, chosen, chosen + 1).nonzero()[:, 0]
    )
    kept = kept[scores[kept].argsort(descending=True)]
    return kept if max_output is None else kept[:max_output]
