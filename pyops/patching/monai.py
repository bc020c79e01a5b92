"""MONAI's Dice loss, alone and with cross-entropy.

The kernel makes each class's sums, and the library's conventions are applied to those.
"""

from typing import Any

from torch import Tensor, nn

from pyops.ops._class_sums import Overlap, Sums, class_sums
from pyops.patching.declaration import Function, Swap, full_name
from pyops.patching.inputs import are_logits_and_labels, is_observed

_DICE = "monai.losses.dice.DiceLoss"


def _fits(dice: Any, input: Tensor, target: Tensor) -> bool:
    """Whether the library would take these without a warning or an error."""
    if not are_logits_and_labels(input, target) or input.dim() < 3:
        return False
    classes = input.shape[1]
    if classes == 1 and (dice.softmax or dice.to_onehot_y or not dice.include_background):
        return False
    scored = classes if dice.include_background else classes - 1
    weights = dice.class_weight
    if weights is not None and (weights.shape not in ((), (scored,)) or weights.min() < 0):
        return False
    return target.shape == (len(input), 1 if dice.to_onehot_y else classes, *input.shape[2:])


def _plain(tensor: Tensor) -> Tensor:
    """A MetaTensor would try to carry its images' metadata through every later op."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def _sums(dice: Any, input: Tensor, target: Tensor, **options: Any) -> Tensor:
    overlap: Overlap = "minimum" if getattr(dice, "soft_label", False) else "product"
    return class_sums(
        _plain(input),
        _plain(target),
        "softmax" if dice.softmax else "sigmoid",
        overlap="squared" if dice.squared_pred else overlap,
        **options,
    )


def _dice_of(dice: Any, by_image: Tensor, spatial_dims: int) -> Tensor:
    scored = by_image if dice.include_background else by_image[:, 1:]
    hits, predicted, actual, *_ = Sums(*(scored.sum(0) if dice.batch else scored).unbind(-1))
    total = 2 * (predicted + actual - hits) if dice.jaccard else predicted + actual
    losses = 1 - (2 * hits + dice.smooth_nr) / (total + dice.smooth_dr)
    if dice.class_weight is not None and losses.shape[-1] > 1:
        losses = losses * dice.class_weight.to(losses)
    if dice.reduction == "none":
        return losses.view(*losses.shape, *[1] * spatial_dims)
    return losses.mean() if dice.reduction == "mean" else losses.sum()


def _dice(forward: Function, self: Any, input: Tensor, target: Tensor) -> Any:
    if not _fits(self, input, target):
        return NotImplemented
    return _dice_of(self, _sums(self, input, target, with_loss=False), input.dim() - 2)


def _dice_and_cross_entropy(forward: Function, self: Any, input: Tensor, target: Tensor) -> Any:
    # With several sigmoids the library's cross-entropy still takes a softmax. Its own method then
    # runs, and calls the swapped Dice loss.
    if not _fits(self.dice, input, target) or (self.dice.sigmoid and input.shape[1] > 1):
        return NotImplemented
    added = self.cross_entropy if self.dice.softmax else self.binary_cross_entropy
    weight = added.weight
    pos_weight = None if self.dice.softmax else added.pos_weight
    if any(given is not None and given.shape != input.shape[1:2] for given in (weight, pos_weight)):
        return NotImplemented
    sums = _sums(self.dice, input, target, pos_weight=pos_weight)
    by_class = sums.sum(0) if weight is None else sums.sum(0) * weight.to(sums)[:, None]
    totals = Sums(*by_class.sum(0))
    cross_entropy = totals.loss / totals.weight if added.reduction == "mean" else totals.loss
    dice = _dice_of(self.dice, sums, input.dim() - 2)
    return self.lambda_dice * dice + self.lambda_ce * cross_entropy


def _dice_obstacle(dice: Any) -> str | None:
    if not (dice.sigmoid or dice.softmax) or dice.other_act is not None:
        return "it has neither sigmoid=True nor softmax=True, and the kernel takes logits"
    if dice.softmax and not dice.to_onehot_y:
        return "to_onehot_y=False, and with a softmax the kernel takes class indices"
    if getattr(dice, "ignore_index", None) is not None:
        return f"no kernel covers ignore_index={dice.ignore_index}"
    if dice.reduction not in ("none", "mean", "sum"):
        return f"no kernel covers reduction={dice.reduction!r}"
    return None


def _combined_obstacle(loss: Any) -> str | None:
    softmax, binary = loss.cross_entropy, loss.binary_cross_entropy
    is_stock = type(softmax) is nn.CrossEntropyLoss and type(binary) is nn.BCEWithLogitsLoss
    if not is_stock or full_name(type(loss.dice)) != _DICE:
        return "the program has replaced one of its losses"
    if any(is_observed(part) for part in (loss.dice, softmax, binary)):
        return "one of its losses has a hook"
    if softmax.label_smoothing:
        return f"no kernel covers label_smoothing={softmax.label_smoothing}"
    if softmax.ignore_index >= 0 or binary.weight is not None:
        return "the program has changed the options of its cross-entropy"
    if not {softmax.reduction, binary.reduction} <= {"mean", "sum"}:
        return "its cross-entropy is not reduced"
    return _dice_obstacle(loss.dice)


_BENEATH_DICE = tuple(
    f"monai.losses.dice.{name}"
    for name in ("one_hot", "compute_tp_fp_fn", "create_ignore_mask", "mask_loss_inputs")
)

SWAPS = (
    Swap(
        "monai:dice",
        "Dice loss",
        f"{_DICE}.forward",
        run=_dice,
        bypasses=_BENEATH_DICE,
        obstacle=_dice_obstacle,
    ),
    Swap(
        "monai:dice_ce",
        "Dice loss and cross-entropy",
        "monai.losses.dice.DiceCELoss.forward",
        run=_dice_and_cross_entropy,
        bypasses=(
            "self.ce",
            "self.bce",
            f"{_DICE}.forward",
            *_BENEATH_DICE,
            "torch.nn.functional.cross_entropy",
            "torch.nn.functional.binary_cross_entropy_with_logits",
        ),
        obstacle=_combined_obstacle,
    ),
)
