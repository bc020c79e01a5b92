"""Pasting per-box masks into full-size images."""

from typing import Any, Literal

import torch
from torch import Tensor

from pyops.ops._arguments import Size, pair, planes
from pyops.ops._batching import along_first_axis
from pyops.ops._gradient import Gradient
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf

Convention = Literal["detectron2", "torchvision"]


@fx_leaf
def paste_masks(
    masks: Tensor,
    boxes: Tensor,
    image_size: Size,
    threshold: float | None = 0.5,
    *,
    convention: Convention,
) -> Tensor:
    """Resizes each mask to its box, places it in an image of its own, and thresholds it.

    This is the last step of Mask R-CNN. Nothing but the result is allocated at the image's size.

    Args:
        masks: Probabilities, `[N, h, w]` or `[N, 1, h, w]`.
        boxes: `[N, 4]` rows of (x1, y1, x2, y2), in the image's pixels.
        image_size: The image's (H, W).
        threshold: The probability at which a pixel is set. With None the probabilities are
            returned.
        convention: The library that trained the model: `"torchvision"`, or `"detectron2"`, which is
            also right for mmdetection.

    Returns:
        Bool masks, `[N, H, W]`. With `threshold=None` they are probabilities of `masks`' type, and
        are differentiable in `masks`.

    Raises:
        ValueError: If `threshold` is not finite.
    """
    masks = planes("paste_masks", "masks", masks)
    height, width = pair("paste_masks", "image_size", image_size)
    return _paste_masks(masks, boxes, height, width, threshold, convention)


def _fake(
    masks: Tensor, boxes: Tensor, height: int, width: int, threshold: float | None, convention: str
) -> Tensor:
    dtype = masks.dtype if threshold is None else torch.bool
    return masks.new_empty((masks.shape[0], height, width), dtype=dtype)


def _fake_backward(grad: Tensor, boxes: Tensor, height: int, width: int, convention: str) -> Tensor:
    return grad.new_empty((grad.shape[0], height, width))


def _save(output: Tensor, arguments: Any) -> dict[str, Any]:
    return {
        "boxes": arguments.boxes,
        "mask_height": arguments.masks.shape[1],
        "mask_width": arguments.masks.shape[2],
        "convention": arguments.convention,
    }


_backward = Operator(
    "paste_masks_backward(Tensor grad, Tensor boxes, SymInt mask_height, SymInt mask_width, "
    "str convention) -> Tensor",
    _fake_backward,
    batching=along_first_axis("grad", "boxes"),
)
_paste_masks = Operator(
    "paste_masks(Tensor masks, Tensor boxes, SymInt height, SymInt width, float? threshold, "
    "str convention) -> Tensor",
    _fake,
    batching=along_first_axis("masks", "boxes"),
    gradient=Gradient(of=("masks",), save=_save, backward=_backward),
)
