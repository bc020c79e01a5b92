"""Cross-entropy under `torch.vmap`.

All samples go through the kernel as one batch without a reduction. Torch then reduces each sample's
pixels. Samples with class weights of their own take a kernel call each.
"""

import torch
from torch import Tensor

from pyops.ops._batching import Batch, CannotFold

_PER_IMAGE = "input", "target", "pixel_weight"


def forward(batch: Batch) -> tuple[Tensor, ...]:
    reduction = batch.arguments.reduction
    if reduction not in ("none", "sum", "mean", "mean_all"):
        raise CannotFold
    loss, statistics, totals, no_gradient = batch.call(**batch.fold(*_PER_IMAGE), reduction="none")
    loss = batch.unfold(loss)
    denominators = _denominators(batch)
    if reduction != "none":
        sums = loss.flatten(1).sum(1, dtype=torch.float64)
        loss = (sums * _reciprocal(denominators)).to(loss.dtype)
    statistics = batch.unfold(statistics.T).mT
    totals = torch.stack([denominators, totals[1].expand(batch.size)], dim=1)
    return loss, statistics, totals, batch.unfold(no_gradient)


def backward(batch: Batch) -> Tensor:
    grad, totals = batch.stack("grad"), batch.stack("totals")
    if batch.arguments.reduction != "none":
        pixels = batch.stack("target").shape
        scaled = (grad * _reciprocal(totals[:, 0])).to(grad.dtype)
        grad = scaled.view(batch.size, *[1] * (len(pixels) - 1)).expand(pixels)
    class_weight_sum = totals[0, 1]
    gradient = batch.call(
        **batch.fold(*_PER_IMAGE),
        grad=grad.flatten(0, 1),
        statistics=batch.stack("statistics").transpose(0, 1).flatten(1).contiguous(),
        totals=torch.stack([torch.ones_like(class_weight_sum), class_weight_sum]),
        reduction="none",
    )
    return batch.unfold(gradient)


def _denominators(batch: Batch) -> Tensor:
    """What the reduction divides each sample's sum by, in float64."""
    arguments, labels = batch.arguments, batch.stack("target").flatten(1)
    if arguments.reduction != "mean":
        divisor = labels.shape[1] if arguments.reduction == "mean_all" else 1
        return labels.new_full((batch.size,), divisor, dtype=torch.float64)
    labels = labels.long()
    shares = torch.ones_like(labels, dtype=torch.float64)
    if arguments.weight is not None:
        weight = arguments.weight.detach()
        shares = shares * weight[labels.clamp(0, weight.shape[0] - 1)]
    if arguments.pixel_weight is not None:
        shares = shares * batch.stack("pixel_weight").detach().flatten(1)
    return shares.where(labels != arguments.ignore_index, 0).sum(1)


def _reciprocal(denominators: Tensor) -> Tensor:
    """A mean over no pixels is 0."""
    return denominators.reciprocal().where(denominators != 0, 0)
