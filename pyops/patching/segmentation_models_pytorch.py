"""The Dice, Jaccard, Tversky and focal losses of segmentation_models_pytorch.

The kernel makes each class's sums, and the library's conventions are applied to those.
"""

from functools import partial
from typing import Any

from torch import Tensor

from pyops.ops._class_sums import Sums, class_sums
from pyops.patching.checks import is_stock
from pyops.patching.declaration import Function, Swap
from pyops.patching.inputs import are_logits_and_labels

_LOSSES = "segmentation_models_pytorch.losses"


def _flattened(mode: str, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor] | None:
    """[N, C, pixels] logits and their target, or None if the two do not match."""
    if not are_logits_and_labels(logits, target) or logits.shape[:1] != target.shape[:1]:
        return None
    images, classes = len(logits), 1 if mode == "binary" else logits.shape[1]
    target_channels = 1 if mode == "multiclass" else classes
    if target.numel() * classes != logits.numel() * target_channels:
        return None
    if mode == "multiclass" and classes == 1:
        return None
    return logits.reshape(images, classes, -1), target.reshape(images, target_channels, -1)


def _class_losses(loss: Any, logits: Tensor, target: Tensor, alpha: float, beta: float) -> Any:
    """For each chosen class, the loss of its Tversky index. It is 0 if the class is absent."""
    tensors = _flattened(loss.mode, logits, target)
    if tensors is None:
        return None
    by_image = class_sums(
        *tensors,
        "softmax" if loss.mode == "multiclass" else "sigmoid",
        ignore_index=loss.ignore_index,
        overlap="minimum",
        with_loss=False,
    )
    hits, predicted, actual, *_ = Sums(*by_image.sum(0).unbind(1))
    errors = alpha * (predicted - hits) + beta * (actual - hits)
    scores = (hits + loss.smooth) / (hits + errors + loss.smooth).clamp_min(loss.eps)
    losses = (-scores.clamp_min(loss.eps).log() if loss.log_loss else 1 - scores) * (actual > 0)
    return losses if loss.classes is None else losses[loss.classes]


def _weighted_mean(losses: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return losses.mean()
    weights = weights.to(losses.device)
    return (losses * weights).sum() / weights.sum()


def _dice(forward: Function, self: Any, y_pred: Tensor, y_true: Tensor) -> Any:
    losses = _class_losses(self, y_pred, y_true, 0.5, 0.5)
    return NotImplemented if losses is None else self.aggregate_loss(losses)


def _tversky(forward: Function, self: Any, y_pred: Tensor, y_true: Tensor) -> Any:
    losses = _class_losses(self, y_pred, y_true, self.alpha, self.beta)
    return NotImplemented if losses is None else self.aggregate_loss(losses)


def _jaccard(forward: Function, self: Any, y_pred: Tensor, y_true: Tensor) -> Any:
    losses = _class_losses(self, y_pred, y_true, 1, 1)
    if losses is None:
        return NotImplemented
    weights = self.class_weights
    if weights is not None and self.classes is not None:
        weights = weights[self.classes]
    return _weighted_mean(losses, weights)


def _focal(forward: Function, self: Any, y_pred: Tensor, y_true: Tensor) -> Any:
    """A sigmoid for each class, in the multiclass mode too."""
    tensors = _flattened(self.mode, y_pred, y_true)
    if tensors is None:
        return NotImplemented
    options = self.focal_loss_fn.keywords
    by_image = class_sums(
        *tensors,
        "sigmoid",
        ignore_index=self.ignore_index,
        gamma=options["gamma"],
        alpha=options["alpha"],
        focal_from_loss=True,
    )
    sums = Sums(*by_image.sum(0).unbind(1))
    losses = sums.loss / sums.weight.clamp_min(1) if options["reduction"] == "mean" else sums.loss
    return _weighted_mean(losses, self.class_weights)


def _obstacle(loss: Any) -> str | None:
    if not hasattr(loss, "class_weights"):
        return "it is of a release before 0.6"
    return None if loss.from_logits else "from_logits=False, and the kernel takes logits"


def _focal_obstacle(loss: Any) -> str | None:
    function = loss.focal_loss_fn
    if not isinstance(function, partial) or not is_stock(function.func, "focal_loss_with_logits"):
        return "the program has replaced its focal_loss_fn"
    options = function.keywords
    alpha, gamma = options["alpha"], options["gamma"]
    is_covered = {
        "normalized": not options["normalized"],
        "reduced_threshold": options["reduced_threshold"] is None,
        "reduction": options["reduction"] in ("mean", "sum"),
        "alpha": alpha is None or (isinstance(alpha, int | float) and 0 <= alpha <= 1),
        "gamma": isinstance(gamma, int | float) and gamma >= 0,
    }
    for name, covered in is_covered.items():
        if not covered:
            return f"no kernel covers {name}={options[name]!r}"
    return _obstacle(loss)


_TVERSKY_SCORE = f"{_LOSSES}._functional.soft_tversky_score"

SWAPS = (
    Swap(
        "segmentation_models_pytorch:dice",
        "Dice loss",
        f"{_LOSSES}.dice.DiceLoss.forward",
        run=_dice,
        bypasses=("self.compute_score", f"{_LOSSES}.dice.soft_dice_score", _TVERSKY_SCORE),
        obstacle=_obstacle,
    ),
    Swap(
        "segmentation_models_pytorch:dice",  # With the same key, it takes its base class's place.
        "Tversky loss",
        f"{_LOSSES}.tversky.TverskyLoss.forward",
        run=_tversky,
        bypasses=("self.compute_score", f"{_LOSSES}.tversky.soft_tversky_score"),
        obstacle=_obstacle,
    ),
    Swap(
        "segmentation_models_pytorch:jaccard",
        "Jaccard loss",
        f"{_LOSSES}.jaccard.JaccardLoss.forward",
        run=_jaccard,
        bypasses=("soft_jaccard_score", _TVERSKY_SCORE),
        obstacle=_obstacle,
    ),
    Swap(
        "segmentation_models_pytorch:focal",
        "focal loss",
        f"{_LOSSES}.focal.FocalLoss.forward",
        run=_focal,
        bypasses=(
            f"{_LOSSES}._functional.focal_loss_with_logits",
            "torch.nn.functional.binary_cross_entropy_with_logits",
        ),
        obstacle=_focal_obstacle,
    ),
)
