"""The last resize of semantic segmenters, fused with their loss or their argmax."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss import loss_utils

from pyops.ops.confusion_matrix import upsample_argmax
from pyops.ops.cross_entropy import upsample_cross_entropy
from pyops.patching.checks import names_read
from pyops.patching.declaration import Function, Swap, full_name
from pyops.patching.inputs import are_floating, kernels_take
from pyops.patching.rebind import Overlay
from pyops.patching.transformers.processors import integers

_INTERPOLATE = "nn.functional.interpolate"
_CROSS_ENTROPY = "torch.nn.functional.cross_entropy"


@dataclass
class _Resized:
    """Logits whose bilinear resize is put off, so that the loss can do it without storing them."""

    logits: Tensor
    size: Any
    align_corners: bool = False

    def compute(self) -> Tensor:
        return F.interpolate(
            self.logits, self.size, mode="bilinear", align_corners=self.align_corners
        )


def _computed(value: Any) -> Any:
    return value.compute() if isinstance(value, _Resized) else value


def _resize_later(input: Tensor, size: Any = None, *args: Any, **kwargs: Any) -> Any:
    if args or set(kwargs) != {"mode", "align_corners"} or kwargs["mode"] != "bilinear":
        return NotImplemented
    return _Resized(input, size, bool(kwargs["align_corners"]))


def _can_fuse(resized: Any, labels: Tensor) -> bool:
    """Floating labels are probabilities, and torch has its own errors for the other forms."""
    return (
        isinstance(resized, _Resized)
        and kernels_take(resized.logits, labels)
        and are_floating(resized.logits)
        and resized.logits.shape[1] > 1
        and not labels.is_floating_point()
        and tuple(labels.shape[1:]) == tuple(resized.size)
    )


def _cross_entropy(resized: Any, labels: Tensor, ignore_index: int) -> Tensor:
    if not _can_fuse(resized, labels):
        return F.cross_entropy(_computed(resized), labels, ignore_index=ignore_index)
    return upsample_cross_entropy(
        resized.logits, labels, align_corners=resized.align_corners, ignore_index=ignore_index
    )


def _criterion(*args: Any, **kwargs: Any) -> Function:
    """In place of `CrossEntropyLoss(...)`."""
    if not args and list(kwargs) == ["ignore_index"]:
        return lambda resized, labels: _cross_entropy(resized, labels, kwargs["ignore_index"])
    stock = torch.nn.CrossEntropyLoss(*args, **kwargs)
    return lambda resized, labels: stock(_computed(resized), labels)


def _with_own_loss(method: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    output = method(self, *args, **kwargs)
    # UperNet also returns its resized logits.
    if isinstance(output, tuple):
        return tuple(_computed(item) for item in output)
    if isinstance(getattr(output, "logits", None), _Resized):
        output.logits = output.logits.compute()
    return output


def _shared_loss(
    logits: Any,
    labels: Tensor,
    ignore_index: int = 255,
    auxiliary_logits: Tensor | None = None,
    auxiliary_loss_weight: float = 0.4,
    **others: Any,
) -> Tensor:
    """In place of the library's `ForSemanticSegmentationLoss`, which resizes the logits itself."""
    size = labels.shape[-2:]
    is_resized = isinstance(logits, _Resized) and tuple(logits.size) == tuple(size)
    resized = logits if is_resized else _Resized(_computed(logits), size)
    if others or not _can_fuse(resized, labels) or labels.device != resized.logits.device:
        return loss_utils.ForSemanticSegmentationLoss(
            _computed(logits),
            labels,
            ignore_index=ignore_index,
            auxiliary_logits=auxiliary_logits,
            auxiliary_loss_weight=auxiliary_loss_weight,
            **others,
        )
    loss = _cross_entropy(resized, labels, ignore_index)
    if auxiliary_logits is None:
        return loss
    auxiliary_loss = _cross_entropy(_Resized(auxiliary_logits, size), labels, ignore_index)
    return loss + auxiliary_loss_weight * auxiliary_loss


def _with_shared_loss(method: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    return method(Overlay(self, loss_function=_shared_loss), *args, **kwargs)


def _one_class(model: Any) -> str | None:
    return "one class has a sigmoid loss" if model.config.num_labels < 2 else None


def _other_loss(model: Any) -> str | None:
    if model.loss_function is not loss_utils.ForSemanticSegmentationLoss:
        return "it has a loss_function of its own"
    return _one_class(model)


def _loss_swap(owner: type) -> Swap | None:
    """For any `...ForSemanticSegmentation`. Each has one of three ways to spell the same loss."""
    if not owner.__name__.endswith("ForSemanticSegmentation") or "forward" not in vars(owner):
        return None
    name = "compute_loss" if "compute_loss" in vars(owner) else "forward"
    key = "segformer_loss" if owner.__name__.startswith("Segformer") else "segmentation_loss"
    common = f"transformers:{key}", "fused resize and loss", f"{full_name(owner)}.{name}"
    names = names_read(getattr(owner, name))
    if "loss_function" not in names:
        return Swap(
            *common,
            run=_with_own_loss,
            replaces={_INTERPOLATE: _resize_later, "CrossEntropyLoss": _criterion},
            bypasses=("torch.nn.CrossEntropyLoss.forward", _CROSS_ENTROPY),
            obstacle=_one_class,
        )
    return Swap(
        *common,
        run=_with_shared_loss,
        replaces={_INTERPOLATE: _resize_later} if "interpolate" in names else {},
        bypasses=(
            "transformers.loss.loss_utils.ForSemanticSegmentationLoss",
            "transformers.loss.loss_utils.fixed_cross_entropy",
            f"torch.{_INTERPOLATE}",
            _CROSS_ENTROPY,
        ),
        obstacle=_other_loss,
    )


def _labels(
    post_process: Function,
    self: Any,
    outputs: Any,
    target_sizes: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    logits = outputs.logits
    # The further arguments ask for the resized scores themselves.
    if any([*args, *kwargs.values()]) or not (are_floating(logits) and kernels_take(logits)):
        return NotImplemented
    sizes = [logits.shape[2:]] * len(logits) if target_sizes is None else target_sizes
    if len(sizes) != len(logits) or logits.shape[1] < 2:
        return NotImplemented
    return [
        upsample_argmax(image[None], integers(size))[0]
        for image, size in zip(logits, sizes, strict=True)
    ]


# The models whose processors resize the logits and take their argmax, and do nothing else.
_PLAIN_PROCESSORS = "segformer", "beit", "dpt", "mobilevit", "mobilenet_v2", "sapiens2"


def _labels_swap(owner: type) -> Swap | None:
    method = "post_process_semantic_segmentation"
    if method not in vars(owner):
        return None
    model = owner.__module__.split(".")[-2]
    if model not in _PLAIN_PROCESSORS:
        return None
    suffix = "_pil" if owner.__name__.endswith("Pil") else ""
    return Swap(
        f"transformers:{model}_labels{suffix}",
        "fused resize and argmax",
        f"{full_name(owner)}.{method}",
        run=_labels,
        bypasses=(f"torch.{_INTERPOLATE}",),
    )


SWAPS = (_loss_swap, _labels_swap)
