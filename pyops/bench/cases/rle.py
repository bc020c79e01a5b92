"""Between masks and COCO's run-length encoding, and the IoU and boxes of masks."""

import math
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import COMPILED, OURS, Agreement, Case, Workload, within
from pyops.bench.cases import _inputs, paste_masks
from pyops.bench.style import LAYOUTS, USUAL, Function, Style
from pyops.ops.paste_masks import Convention

#: The installed libraries that have pycocotools' `mask` module.
LIBRARIES = [name for name in ("pycocotools", "hotcoco") if find_spec(name)]
_SIZE = (800, 1333)


def _mask_module(library: str) -> Any:
    return import_module(f"{library}.mask")


def encode(library: str, masks: Tensor) -> list[Any]:
    # Torch transposes far faster than NumPy, and on the masks' device.
    columns = masks.transpose(1, 2).contiguous().view(torch.uint8).cpu()
    return _mask_module(library).encode(np.asfortranarray(columns.numpy().T))


def same_masks(ours: list[Any], theirs: list[Any]) -> Agreement:
    """A probability that rounds to the other side of the threshold changes a pixel."""
    decode = _mask_module(LIBRARIES[0]).decode
    pairs = zip(ours, theirs, strict=True)
    changed = sum(int((decode(a) != decode(b)).sum()) for a, b in pairs if a != b)
    pixels = len(ours) * math.prod(ours[0]["size"])
    return Agreement(changed <= 1e-5 * pixels, f"{changed} of {pixels} pixels differ")


def smooth_masks(count: int, side: int, blobs: int) -> Tensor:
    """Smooth, as a mask head gives them, with about `blobs` hills and hollows along a side."""
    return reference.upsample(4 * torch.randn(count, 1, blobs, blobs) + 1, (side, side)).sigmoid()


def _dense(
    device: torch.device, style: Style, count: int, size: tuple[int, int], blobs: int
) -> Tensor:
    masks, boxes = smooth_masks(count, 28, blobs), _inputs.scaled_boxes(count, size)
    dense = pyops.paste_masks(masks, boxes, size, convention="torchvision").to(device)
    return LAYOUTS[style.layout](dense[None])[0]


def with_each_library(peer: Function) -> dict[str, Function]:
    """`peer` takes the library's name first."""
    return {library: partial(peer, library) for library in LIBRARIES}


def pasting(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 100,
    side: int = 28,
    size: tuple[int, int] = _SIZE,
    blobs: int = 5,
    convention: Convention = "torchvision",
) -> Workload:
    masks = style.place(smooth_masks(count, side, blobs), device)
    boxes = _inputs.beside(_inputs.scaled_boxes(count, size), masks)
    paste = paste_masks.windowed(style, size, 0.5, convention)
    functions: dict[str, Function] = {
        OURS: partial(pyops.paste_masks_rle, image_size=size, convention=convention),
        **with_each_library(lambda library, *given: encode(library, paste(*given))),
    }
    return Workload.of(style.calls(functions, masks, boxes), None, same_masks)


def encoding(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 100,
    size: tuple[int, int] = _SIZE,
    blobs: int = 5,
) -> Workload:
    masks = _dense(device, style, count, size, blobs)
    calls = style.calls({OURS: pyops.encode_rle, **with_each_library(encode)}, masks)
    return Workload.of(calls, masks.nbytes, same_masks)


def decoding(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 100,
    size: tuple[int, int] = _SIZE,
    blobs: int = 5,
) -> Workload:
    """The peers' masks stay column by column, which spares them a transposition."""
    rles = pyops.encode_rle(_dense(device, style, count, size, blobs))

    def with_library(library: str, rles: list[Any]) -> Tensor:
        masks = torch.from_numpy(_mask_module(library).decode(rles))
        return masks.permute(2, 0, 1).view(torch.bool).to(device)

    functions: dict[str, Function] = {
        OURS: partial(pyops.decode_rle, device=device),
        **with_each_library(with_library),
    }
    return Workload.of(style.calls(functions, rles), count * math.prod(size), within(0))


def bounding(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 100,
    size: tuple[int, int] = _SIZE,
    blobs: int = 5,
) -> Workload:
    """`style.dtype` is the masks' type."""
    masks = _dense(device, USUAL, count, size, blobs).to(style.dtype)
    masks = LAYOUTS[style.layout](masks[None])[0]
    functions: dict[str, Function] = {
        OURS: pyops.masks_to_boxes,
        "torchvision": style.uncompiled(torchvision.ops.masks_to_boxes),
        COMPILED: reference.masks_to_boxes,
    }
    return Workload.of(style.calls(functions, masks), masks.nbytes, within(0))


def overlaps(
    device: torch.device,
    style: Style = USUAL,
    *,
    counts: tuple[int, int] = (100, 25),
    size: tuple[int, int] = _SIZE,
    blobs: int = 5,
    encoded: bool = False,
) -> Workload:
    a, b = [_dense(device, style, count, size, blobs) for count in counts]

    def with_library(library: str, a: Any, b: Any) -> Any:
        if not encoded:
            a, b = encode(library, a), encode(library, b)
        return _mask_module(library).iou(a, b, [0] * len(b))

    functions: dict[str, Function] = {
        OURS: pyops.mask_iou,
        **with_each_library(style.uncompiled(with_library)),
    }
    if encoded:
        calls = style.calls(functions, pyops.encode_rle(a), pyops.encode_rle(b))
        return Workload.of(calls, None, within(1e-6))
    calls = style.calls(functions | style.torch_peers(reference.mask_iou), a, b)
    return Workload.of(calls, a.nbytes + b.nbytes, within(1e-6))


CASES = (
    Case(
        "paste_masks_rle",
        "100 masks of 28x28 into 800x1333",
        pasting,
    ),
    Case("encode_rle", "100 masks of 800x1333", encoding),
    Case(
        "encode_rle/fortran",
        "100 masks of 800x1333, stored column by column as the peers want them",
        partial(encoding, style=Style(layout="transposed")),
    ),
    Case(
        "encode_rle/large",
        "3 masks of 3000x4000",
        partial(encoding, count=3, size=(3000, 4000)),
        is_default=False,
    ),
    Case("decode_rle", "100 masks of 800x1333", decoding),
    Case("masks_to_boxes", "100 masks of 800x1333", partial(bounding, style=Style(torch.bool))),
    Case(
        "mask_iou",
        "100 against 25 dense masks of 800x1333",
        overlaps,
    ),
)
