"""The two operators behind `dice_loss` and `binary_cross_entropy`.

`class_sums` sweeps over the logits, and gives differentiable sums for each class of each image.
`loss_from_sums` makes a loss of them. A swap can put its library's formula in place of that.
"""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from pyops.ops._arguments import empty, has_channels_last, sum_dtype
from pyops.ops._batching import Batch, along_first_axis
from pyops.ops._gradient import Gradient
from pyops.ops._operator import Operator

Activation = Literal["softmax", "sigmoid"]
Overlap = Literal["none", "product", "minimum", "squared"]


class Sums(NamedTuple):
    """The last axis of `class_sums`, for probabilities p and targets t."""

    #: Of p * t, or with the overlap "minimum" of min(p, t).
    intersection: Tensor
    #: Of p and of t, or with the overlap "squared" of their squares.
    predicted: Tensor
    target: Tensor
    #: Of the cross-entropy. Under a softmax, a pixel's loss goes to the class of its label.
    loss: Tensor
    #: Of the weights of the pixels that are in `loss`.
    weight: Tensor


def class_sums(
    input: Tensor,
    target: Tensor,
    activation: Activation,
    *,
    pos_weight: Tensor | None = None,
    pixel_weight: Tensor | None = None,
    ignore_index: int | None = None,
    align_corners: bool = False,
    overlap: Overlap = "none",
    with_loss: bool = True,
    gamma: float = 0.0,
    alpha: float | None = None,
    focal_from_loss: bool = False,
    summed: bool = True,
) -> Tensor:
    """The [N, C, 5] `Sums`. Unless `summed`, the binary cross-entropy of each logit instead.

    With `focal_from_loss`, the focal factor takes a soft target's probability to be exp(-loss).
    """
    tensors = input, target, pos_weight, pixel_weight
    reading = activation, ignore_index, bool(align_corners)
    return _class_sums(
        *tensors, *reading, overlap, with_loss, gamma, alpha, focal_from_loss, summed
    )


def loss_from_sums(
    sums: Tensor,
    weight: Tensor | None = None,
    *,
    with_dice: bool = False,
    alpha: float = 0.5,
    beta: float = 0.5,
    smooth: float = 0.0,
    per_image: bool = False,
    skip_absent: bool = True,
    include_background: bool = True,
    cross_entropy: float = 1.0,
    mean: bool = True,
) -> Tensor:
    """The Dice loss if it is wanted, plus `cross_entropy` times the mean or sum of that loss."""
    dice = with_dice, alpha, beta, smooth, per_image, skip_absent, include_background
    return _loss_from_sums(sums, weight, *dice, cross_entropy, mean)[0]


def _fake_sums(input: Tensor, target: Tensor, *options: Any) -> Tensor:
    *_, summed = options
    if summed:
        return input.new_empty((*input.shape[:2], len(Sums._fields)), dtype=sum_dtype(input))
    spatial = target.shape[2:] if target.dim() == input.dim() else target.shape[1:]
    return input.new_empty((*input.shape[:2], *spatial), dtype=sum_dtype(input))


def _fake_backward(grad: Tensor, channels_last: bool, input: Tensor, *_: Any) -> Tensor:
    return empty(input, input.shape, channels_last)


def _save_arguments(output: Tensor, arguments: Any) -> dict[str, Any]:
    return {"channels_last": has_channels_last(arguments.input), **arguments._asdict()}


_ARGUMENTS = (
    "Tensor input, Tensor target, Tensor? pos_weight, Tensor? pixel_weight, str activation, "
    "int? ignore_index, bool align_corners, str overlap, bool with_loss, float gamma, "
    "float? alpha, bool focal_from_loss, bool summed"
)
_PER_IMAGE = "input", "target", "pixel_weight"
_backward = Operator(
    f"class_sums_backward(Tensor grad, bool channels_last, {_ARGUMENTS}) -> Tensor",
    _fake_backward,
    batching=along_first_axis("grad", *_PER_IMAGE),
)
_class_sums = Operator(
    f"class_sums({_ARGUMENTS}) -> Tensor",
    _fake_sums,
    batching=along_first_axis(*_PER_IMAGE),
    gradient=Gradient(
        of=("input",),
        save=_save_arguments,
        backward=_backward,
        refused=("target", "pos_weight", "pixel_weight"),
    ),
)


def _fake_loss(sums: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return sums.new_empty(sums.shape[:-3]), sums.new_empty(sums.shape)


def _loss_of_each_sample(batch: Batch) -> Any:
    return batch.call(sums=batch.stack("sums"))


def _scale_derivative(grad: Tensor, derivative: Tensor) -> Tensor:
    return derivative * (grad[..., None, None, None] if grad.dim() else grad)


_loss_from_sums = Operator(
    "loss_from_sums(Tensor sums, Tensor? weight, bool with_dice, float alpha, float beta, "
    "float smooth, bool per_image, bool skip_absent, bool include_background, "
    "float cross_entropy, bool mean) -> (Tensor, Tensor)",
    _fake_loss,
    batching=_loss_of_each_sample,
    gradient=Gradient(
        of=("sums",),
        save=lambda output, arguments: {"derivative": output[1]},
        backward=_scale_derivative,
        refused=("weight",),
    ),
)
