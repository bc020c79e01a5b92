"""Cutting, encoding, measuring and merging whole-image mask logits at the photo's size."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import OURS, Agreement, Case, Workload, within
from pyops.bench.cases import _inputs, rle
from pyops.bench.style import USUAL, Function, Style

Size = tuple[int, int]
_HD = (1080, 1920)


def object_logits(count: int, side: int) -> Tensor:
    """[count, side, side]: each mask is one object with a rough outline, on a wide background."""
    boxes = _inputs.boxes(count, side, side, side / 16, side * 0.6)[:, :, None, None]
    centre, radius = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    cells = torch.stack(torch.meshgrid(*[torch.arange(side)] * 2, indexing="xy"))
    distance = ((cells - centre) / radius).square().sum(1).sqrt()
    roughness = F.interpolate(torch.randn(1, count, 12, 12), side, mode="bicubic")[0]
    return (20 * (1 - distance)).clamp(-12, 10) + 2 * roughness + 0.3 * torch.randn_like(distance)


def _arguments(
    device: torch.device, style: Style, count: int, side: int, size: Size, letterbox: bool
) -> tuple[Tensor, dict[str, Any]]:
    """The masks, and the keywords that give the sizes. The padded input has four times the side."""
    masks = style.place(object_logits(count, side)[None], device)[0]
    if not letterbox:
        return masks, {"image_size": size}
    kept = [max(round(4 * side * own / max(size)), 1) for own in size]
    offset = [(4 * side - own) // 2 for own in kept]
    padding = {"padded_size": (4 * side, 4 * side), "input_size": kept, "input_offset": offset}
    return masks, {"image_size": size, **padding}


def _functions(style: Style, ours: Function, plain: Function, **options: Any) -> dict[str, Any]:
    peer = style.widened(partial(plain, **options), narrow_result=False)
    return {OURS: partial(ours, **options), **style.torch_peers(peer)}


def _same_within(pixels: int) -> Any:
    """For results that hold areas and boxes, which a pixel at the threshold changes a little."""

    def compare(ours: Any, theirs: Any) -> Agreement:
        worst = 0.0
        for mine, other in zip(ours, theirs, strict=True):
            if mine.numel() == pixels and not mine.is_floating_point():
                worst = max(worst, (mine != other).count_nonzero().item() / max(pixels, 1000))
            else:
                largest = max(other.max().item(), 1 if mine.is_floating_point() else 1000)
                worst = max(worst, (mine - other).abs().double().mean().item() / largest)
        return Agreement(worst <= 1e-3, f"differs by {worst:.1e}; 1e-03 is allowed")

    return compare


def cutting(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 100,
    side: int = 160,
    size: Size = (640, 640),
    letterbox: bool = False,
) -> Workload:
    masks, sizes = _arguments(device, style, count, side, size, letterbox)
    boxes = pyops.mask_statistics(masks, **sizes).boxes
    functions = _functions(style, pyops.resize_masks, reference.resize_masks, boxes=boxes, **sizes)
    return Workload.of(style.calls(functions, masks), count * math.prod(size), within(1e-5))


def encoding(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 48,
    side: int = 256,
    size: Size = _HD,
    letterbox: bool = False,
) -> Workload:
    masks, sizes = _arguments(device, style, count, side, size, letterbox)
    resize = style.widened(partial(reference.resize_masks, **sizes), narrow_result=False)
    functions: dict[str, Function] = {
        OURS: partial(pyops.resize_masks_rle, **sizes),
        **rle.with_each_library(lambda library, masks: rle.encode(library, resize(masks))),
    }
    return Workload.of(style.calls(functions, masks), None, rle.same_masks)


def measuring(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 48,
    side: int = 256,
    size: Size = _HD,
    letterbox: bool = False,
) -> Workload:
    masks, sizes = _arguments(device, style, count, side, size, letterbox)
    functions = _functions(style, pyops.mask_statistics, reference.mask_statistics, **sizes)
    return Workload.of(style.calls(functions, masks), None, _same_within(math.prod(size)))


def merging(
    device: torch.device,
    style: Style = USUAL,
    *,
    count: int = 30,
    side: int = 160,
    size: Size = _HD,
    letterbox: bool = False,
) -> Workload:
    masks, sizes = _arguments(device, style, count, side, size, letterbox)
    scores = _inputs.beside(0.5 + torch.rand(count) / 2, masks)
    functions = _functions(style, pyops.merge_masks, reference.merge_masks, scores=scores, **sizes)
    pixels = math.prod(size)
    return Workload.of(style.calls(functions, masks), 9 * pixels, _same_within(pixels))


CASES = (
    Case("resize_masks/boxes", "YOLO: 100 masks of 160x160 to 640x640, in their boxes", cutting),
    Case(
        "resize_masks/letterbox",
        "YOLO: 20 masks of 160x160 from a letterbox to 1080x1920, in their boxes",
        partial(cutting, count=20, size=_HD, letterbox=True),
        is_default=False,
    ),
    Case("resize_masks_rle", "48 masks of 256x256 to 1080x1920", encoding, is_default=False),
    Case(
        "mask_statistics",
        "48 masks of 256x256 at 480x640",
        partial(measuring, size=(480, 640)),
    ),
    Case("mask_statistics/1080p", "48 masks of 256x256 at 1080x1920", measuring, is_default=False),
    Case("merge_masks", "30 masks of 160x160 to 480x640", partial(merging, size=(480, 640))),
    Case("merge_masks/1080p", "30 masks of 160x160 to 1080x1920", merging, is_default=False),
)
