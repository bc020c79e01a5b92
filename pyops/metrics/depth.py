"""The usual errors of depth maps."""

from typing import Any, Literal

import torch
from torch import Tensor

from pyops.metrics._base import BaseMetric
from pyops.ops._arguments import describe

Alignment = Literal["none", "scale", "scale_shift"]
_NAMES = ("abs_rel", "rmse", "delta1", "delta2", "delta3")


def is_measured(depth: Tensor) -> Tensor:
    """Sensors leave 0, or a value that is not finite, where they saw nothing."""
    return (depth > 0) & depth.isfinite()


def _median(values: Tensor) -> Tensor:
    """The mean of the two middle values. `Tensor.median` gives only the lower one."""
    lower, upper = values.median(), -(-values).median()
    return (lower + upper) / 2


def _aligned(predicted: Tensor, target: Tensor, alignment: Alignment) -> Tensor:
    if alignment == "scale":
        predicted = predicted * _median(target) / _median(predicted)
    elif alignment == "scale_shift":
        centred = predicted - predicted.mean()
        slope = (centred * target).sum() / centred.square().sum().clamp(min=1e-300)
        predicted = slope * centred + target.mean()
    return predicted.clamp(min=1e-3 * target.min())  # A ratio needs a depth above 0.


class DepthErrors(BaseMetric):
    """The usual errors of predicted depth maps: AbsRel, RMSE and the three deltas.

    Each error is computed for each image over its measured pixels, whose true depth is finite and
    above 0. It is then averaged over the images that have such pixels.

    Args:
        alignment: What is fitted to each prediction before it is scored. `"none"` fits nothing.
            `"scale"` multiplies it by the ratio of the medians. `"scale_shift"` fits a scale and a
            shift by least squares, in depth.
        **kwargs: The options of `torchmetrics.Metric`.

    Raises:
        ValueError: If `alignment` is none of these.
    """

    #: Each error, summed over the images.
    sums: Tensor
    images: Tensor

    def __init__(self, alignment: Alignment, **kwargs: Any) -> None:
        super().__init__(alignment, **kwargs)
        if alignment not in ("none", "scale", "scale_shift"):
            raise ValueError(
                "DepthErrors: alignment must be 'none', 'scale' or 'scale_shift', "
                f"got {describe(alignment)}"
            )
        self.alignment = alignment
        self.add_state("sums", torch.zeros(len(_NAMES), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("images", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Adds a batch of depth maps.

        Args:
            preds: Predicted depths, `[N, H, W]`.
            target: True depths, `[N, H, W]`.

        Raises:
            ValueError: If the two are not `[N, H, W]` tensors of one shape.
        """
        if preds.dim() != 3 or preds.shape != target.shape:
            raise ValueError(
                "DepthErrors: preds and target must both have shape [N, H, W], "
                f"got {describe(preds)} and {describe(target)}"
            )
        for predicted, true in zip(preds.double(), target.double(), strict=True):
            measured = is_measured(true)
            if not measured.any():
                continue
            true = true[measured]
            predicted = _aligned(predicted[measured], true, self.alignment)
            errors, ratios = predicted - true, torch.maximum(predicted / true, true / predicted)
            abs_rel, rmse = (errors.abs() / true).mean(), errors.square().mean().sqrt()
            deltas = [(ratios < 1.25**power).double().mean() for power in (1, 2, 3)]
            self.sums = self.sums + torch.stack([abs_rel, rmse, *deltas])
            self.images = self.images + 1

    def compute(self) -> dict[str, Tensor]:
        """Averages the errors over all the images so far.

        Returns:
            A dict of scalars, which are NaN if no image had a measured pixel.

            - `"abs_rel"`: the mean of `abs(predicted - true) / true`.
            - `"rmse"`: the root of the mean squared error.
            - `"delta1"`, `"delta2"`, `"delta3"`: the share of pixels within a factor of 1.25,
              1.25^2 and 1.25^3 of the true depth.
        """
        return dict(zip(_NAMES, self.sums / self.images, strict=True))
