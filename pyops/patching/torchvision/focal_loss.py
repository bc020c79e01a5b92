"""The focal loss of torchvision's one-stage detectors."""

from typing import Any

from torch import Tensor

from pyops.ops.binary_cross_entropy import binary_cross_entropy
from pyops.patching.declaration import Swap
from pyops.patching.inputs import are_floating


def _sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Any:
    if not are_floating(inputs, targets) or inputs.shape != targets.shape:
        return NotImplemented
    # Both heads ask for the default alpha and gamma, and for the sum.
    if reduction != "sum" or not 0 <= alpha <= 1:
        return NotImplemented
    return binary_cross_entropy(inputs, targets, gamma=gamma, alpha=alpha, reduction="sum")


SWAPS = tuple(
    Swap(
        f"torchvision:{name}_focal_loss",
        "focal loss",
        f"torchvision.models.detection.{name}.{head}.compute_loss",
        replaces={"sigmoid_focal_loss": _sigmoid_focal_loss},
        bypasses=("torch.nn.functional.binary_cross_entropy_with_logits",),
    )
    for name, head in [("retinanet", "RetinaNetClassificationHead"), ("fcos", "FCOSHead")]
)
