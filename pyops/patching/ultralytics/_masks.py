"""YOLO's masks: sums of prototypes, resized only inside their boxes and never stored as floats."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import ops as library

from pyops.ops.resize_masks import resize_masks
from pyops.patching.declaration import Place
from pyops.patching.inputs import are_floating
from pyops.patching.libraries import release

BYPASSES = (
    "ultralytics.utils.ops.process_mask",
    "ultralytics.utils.ops.process_mask_native",
    "ultralytics.utils.ops.crop_mask",
    "ultralytics.utils.ops.scale_masks",
    "torch.nn.functional.interpolate",
)

# The network's input has this many pixels for each cell of a prototype.
_STRIDE = 4


def _logits(prototypes: Tensor, coefficients: Tensor) -> Tensor:
    return (coefficients @ prototypes.flatten(1).float()).unflatten(1, prototypes.shape[1:])


def _letterbox(cells: Sequence[int], photo: Sequence[int]) -> dict[str, Any]:
    """Where the photo lies in the network's input, as keywords of `resize_masks`.

    Ultralytics cuts it out at the lowest resolution at which its edges fall between cells.
    """
    padded = [_STRIDE * side for side in cells]
    scale = min(padded[0] / photo[0], padded[1] / photo[1])
    size = [max(round(side * scale), 1) for side in photo]
    offset = [(whole - part) // 2 for whole, part in zip(padded, size, strict=True)]
    step = math.gcd(_STRIDE, *size, *offset)
    in_pixels = {"padded_size": padded, "input_size": size, "input_offset": offset}
    return {name: [side // step for side in pair] for name, pair in in_pixels.items()}


def process_mask(
    protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Any, upsample: bool = False
) -> Any:
    """Masks at the size of the network's input, `shape`, or else at the prototypes' size."""
    if not are_floating(protos, masks_in, bboxes) or len(masks_in) == 0:
        return NotImplemented
    size = tuple(shape if upsample else protos.shape[1:])
    if not upsample:
        bboxes = bboxes * bboxes.new_tensor([size[1] / shape[1], size[0] / shape[0]] * 2)
    return resize_masks(_logits(protos, masks_in), size, boxes=bboxes).view(torch.uint8)


def process_mask_native(protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Any) -> Any:
    """Masks at the size of the photo, `shape`."""
    if not are_floating(protos, masks_in, bboxes) or len(masks_in) == 0:
        return NotImplemented
    letterbox = _letterbox(protos.shape[1:], shape)
    masks = resize_masks(_logits(protos, masks_in), tuple(shape), boxes=bboxes, **letterbox)
    return masks.view(torch.uint8)


@functools.cache
def _gives_the_library_s_masks(stock: Any, stock_native: Any) -> bool:
    """Releases have moved the crop and changed its rounding, and kept the functions' parameters."""
    prototypes = torch.arange(96, dtype=torch.float32, device="cpu").square().sin().view(2, 6, 8)
    coefficients = prototypes.new_tensor([[1, 0.3], [-0.4, 1]])
    boxes = prototypes.new_tensor([[2.5, 3.2, 27.7, 20], [-1, -1, 99, 99]])
    calls: list[tuple[Any, ...]] = [
        (process_mask, stock, (24, 32), False),
        (process_mask, stock, (24, 32), True),
        # These letterboxes are cut at one, two and four times the prototypes' size.
        *[(process_mask_native, stock_native, (height, 64)) for height in (32, 40, 43)],
    ]
    for ours, theirs, *options in calls:
        actual, expected = [
            run(prototypes, coefficients, boxes, *options) for run in (ours, theirs)
        ]
        if actual.dtype != expected.dtype or not actual.equal(expected):
            return False
    return True


def unknown_release(place: Place) -> str | None:
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):
        if _gives_the_library_s_masks(library.process_mask, library.process_mask_native):
            return None
    return f"pyops does not recognise {release('ultralytics')}: it makes masks in another way"
