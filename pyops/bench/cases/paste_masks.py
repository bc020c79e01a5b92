"""Pasting a detector's masks into its image."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection.roi_heads import expand_boxes, expand_masks, paste_masks_in_image

import pyops
from pyops import reference
from pyops.bench.case import OURS, Case, Workload, within
from pyops.bench.cases import _inputs
from pyops.bench.style import USUAL, Function, Style
from pyops.ops.paste_masks import Convention

Size = tuple[int, int]


def _blank(masks: Tensor, size: Size, threshold: float | None) -> Tensor:
    return masks.new_zeros(len(masks), *size, dtype=None if threshold is None else torch.bool)


def _resized_to_windows(
    masks: Tensor, boxes: Tensor, size: Size, threshold: float | None
) -> Tensor:
    """Torchvision's steps, without its full-size image of floats for each mask."""
    images = _blank(masks, size, threshold)
    padded, scale = expand_masks(masks, padding=1)
    for n, (x1, y1, x2, y2) in enumerate(expand_boxes(boxes, scale).long().tolist()):
        sides = max(y2 - y1 + 1, 1), max(x2 - x1 + 1, 1)
        resized = F.interpolate(padded[n, None], sides, mode="bilinear")[0, 0]
        top, bottom = max(y1, 0), min(y2 + 1, size[0])
        left, right = max(x1, 0), min(x2 + 1, size[1])
        window = resized[top - y1 : bottom - y1, left - x1 : right - x1]
        images[n, top:bottom, left:right] = window if threshold is None else window > threshold
    return images


def _sampled_in_windows(
    masks: Tensor, boxes: Tensor, size: Size, threshold: float | None
) -> Tensor:
    """Detectron2's method on a CPU: a `grid_sample` over the pixels round each box."""
    margin = (boxes[:, 2:] - boxes[:, :2]) / (2 * min(masks.shape[2:])) + 1
    corners = (boxes[:, :2] - margin).clamp(min=0).floor()
    ends = (boxes[:, 2:] + margin).ceil().minimum(boxes.new_tensor(size[::-1]))
    shifted = boxes - corners.repeat(1, 2)
    images = _blank(masks, size, threshold)
    for n, (x1, y1, x2, y2) in enumerate(torch.cat([corners, ends], dim=1).int().tolist()):
        images[n, y1:y2, x1:x2] = reference.paste_masks(
            masks[n], shifted[n, None], (y2 - y1, x2 - x1), threshold, convention="detectron2"
        )[0]
    return images


def windowed(style: Style, size: Size, threshold: float | None, convention: Convention) -> Function:
    """A loop that works only round each box, as a function of the masks and boxes."""
    method = _resized_to_windows if convention == "torchvision" else _sampled_in_windows
    function = partial(method, size=size, threshold=threshold)
    return style.uncompiled(style.widened(function, narrow_result=threshold is None))


def paste(
    device: torch.device,
    style: Style = USUAL,
    *,
    threshold: float | None = 0.5,
    count: int = 100,
    side: int = 28,
    size: Size = (800, 1333),
    convention: Convention = "torchvision",
    plain_peer: bool = True,
) -> Workload:
    masks = style.place(torch.rand(count, 1, side, side), device)
    boxes = _inputs.beside(_inputs.scaled_boxes(count, size), masks)

    def with_torchvision(masks: Tensor, boxes: Tensor) -> Tensor:
        pasted = paste_masks_in_image(masks, boxes, size)[:, 0]
        return pasted if threshold is None else pasted > threshold

    def plain(masks: Tensor, boxes: Tensor) -> Tensor:
        """Detectron2's method on a GPU: one `grid_sample` over every whole image."""
        return reference.paste_masks(masks[:, 0], boxes, size, threshold, convention=convention)

    options: dict[str, Any] = {"image_size": size, "threshold": threshold, "convention": convention}
    widened = partial(style.widened, narrow_result=threshold is None)
    functions: dict[str, Function] = {OURS: partial(pyops.paste_masks, **options)}
    if convention == "torchvision":
        functions["torchvision"] = style.uncompiled(widened(with_torchvision))
    functions["windowed torch"] = windowed(style, size, threshold, convention)
    if plain_peer:
        functions |= style.torch_peers(widened(plain))
    calls = style.calls(functions, masks, boxes)
    bytes_per_pixel = style.dtype.itemsize if threshold is None else 1
    return Workload.of(
        calls,
        masks.nbytes + count * size[0] * size[1] * bytes_per_pixel,
        within(style.tolerance(1e-4 * max(side / 28, 1)) if threshold is None else 1e-5),
    )


CASES = (
    Case(
        "paste_masks",
        "100 masks of 28x28 into 800x1333, thresholded",
        paste,
    ),
    Case(
        "paste_masks/probabilities",
        "100 masks of 28x28 into 800x1333, as probabilities",
        partial(paste, threshold=None),
        is_default=False,
    ),
    Case(
        "paste_masks/one_mask",
        "1 mask of 28x28 into 64x64, thresholded",
        partial(paste, count=1, size=(64, 64)),
        is_small=True,
    ),
)
