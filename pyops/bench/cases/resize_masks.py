"""Resizing SAM's mask logits to the photo, and thresholding them."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pyops
from pyops import reference
from pyops.bench.case import OURS, Case, Workload, within
from pyops.bench.style import USUAL, Function, Style

_PROCESSOR = "transformers"
_PHOTO = (3000, 4000)


def _processor(size: tuple[int, int], sizes: dict[str, Any]) -> Function:
    import transformers

    if sizes:
        pad_size = dict(zip(("height", "width"), sizes["padded_size"], strict=True))
        process = partial(
            transformers.SamImageProcessor().post_process_masks,
            reshaped_input_sizes=[sizes["input_size"]],
            pad_size=pad_size,
        )
    else:
        process = partial(transformers.Sam2ImageProcessor().post_process_masks)
    return lambda masks: process([masks], [size])[0]


def _logits(prompts: int, side: int) -> Tensor:
    """Three masks for each prompt: smooth regions with rough edges."""
    regions = F.interpolate(8 * torch.randn(prompts, 3, 6, 6) - 4, side, mode="bicubic")
    return regions.add_(torch.randn_like(regions), alpha=0.5)


def resize(
    device: torch.device,
    style: Style = USUAL,
    *,
    prompts: int = 16,
    side: int = 256,
    size: tuple[int, int] = (480, 640),
    padded: bool = True,
    processor_peer: bool = False,
) -> Workload:
    """With `padded`, the image's longer side fills an input of four times the masks' side."""
    masks = style.place(_logits(prompts, side), device)
    sizes: dict[str, Any] = {}
    if padded:
        kept = tuple(max(round(4 * side * own / max(size)), 1) for own in size)
        sizes = {"padded_size": (4 * side, 4 * side), "input_size": kept}

    def plain(masks: Tensor) -> Tensor:
        return reference.resize_masks(masks, size, **sizes)

    functions: dict[str, Function] = {
        OURS: partial(pyops.resize_masks, image_size=size, **sizes),
        **style.torch_peers(plain),
    }
    if processor_peer and find_spec("transformers"):
        functions[_PROCESSOR] = _processor(size, sizes)
    calls = style.calls(functions, masks)
    # The floor counts the images alone: a crop or a shrinking leaves some of the masks unread.
    return Workload.of(calls, 3 * prompts * size[0] * size[1], within(style.tolerance(1e-5)))


def _case(name: str, title: str, *, is_default: bool = False, **options: Any) -> Case:
    build = partial(resize, processor_peer=True, **options)
    return Case(f"resize_masks{name}", title, build, is_default=is_default)


CASES = (
    _case("", "SAM: 48 masks of 256x256 to 480x640", is_default=True),
    _case("/sam2", "SAM 2: 48 masks of 256x256 to 480x640", padded=False, is_default=True),
    _case(
        "/one_prompt",
        "SAM 2: 3 masks of 256x256 to 480x640",
        prompts=1,
        padded=False,
        is_default=True,
    ),
    _case("/photo", "SAM: 6 masks of 256x256 to 3000x4000", prompts=2, size=_PHOTO),
    _case(
        "/photo_sam2",
        "SAM 2: 6 masks of 256x256 to 3000x4000",
        prompts=2,
        size=_PHOTO,
        padded=False,
    ),
    _case("/down", "SAM: 48 masks of 256x256 to 120x160", size=(120, 160)),
    _case(
        "/down_sam2",
        "SAM 2: 48 masks of 256x256 to 120x160",
        size=(120, 160),
        padded=False,
        is_default=True,
    ),
    _case("/many", "SAM: 3,000 masks of 32x32 to 45x60", prompts=1000, side=32, size=(45, 60)),
    _case(
        "/many_sam2",
        "SAM 2: 3,000 masks of 32x32 to 45x60",
        prompts=1000,
        side=32,
        size=(45, 60),
        padded=False,
    ),
    *[
        _case(
            f"/{name}",
            f"SAM: 48 masks of 256x256 to 480x640, {name}",
            style=Style(getattr(torch, name)),
        )
        for name in ("float16", "bfloat16", "float64")
    ],
    Case(
        "resize_masks/small",
        "SAM 2: 3 masks of 16x16 to 32x32",
        partial(resize, prompts=1, side=16, size=(32, 32), padded=False),
        is_small=True,
    ),
)
