"""Dense masks from RLE, and their boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def decode_rle(rles: Sequence[dict[str, Any]]) -> Tensor:
    """[`pyops.decode_rle`][] in Python, for at least one mask, with counts as bytes."""
    return torch.stack([_decode(rle["counts"], *rle["size"]) for rle in rles])


def _decode(counts: bytes, height: int, width: int) -> Tensor:
    runs: list[int] = []
    value = shift = 0
    for byte in counts:
        value, shift = value | ((byte - 48) & 31) << shift, shift + 5
        if not (byte - 48) & 32:
            value -= ((byte - 48) & 16) << (shift - 4)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    pixels = (torch.arange(len(runs)) % 2 == 1).repeat_interleave(torch.tensor(runs))
    return pixels.view(width, height).T


def masks_to_boxes(masks: Tensor) -> Tensor:
    """[`pyops.masks_to_boxes`][] in plain torch, for `[N, H, W]` masks."""

    def ends(is_used: Tensor) -> tuple[Tensor, Tensor]:
        length = is_used.shape[1]
        positions = torch.arange(length, device=masks.device)
        return positions.where(is_used, length).amin(1), positions.where(is_used, 0).amax(1)

    rows, columns = masks.any(2).bool(), masks.any(1).bool()
    (left, right), (top, bottom) = ends(columns), ends(rows)
    return torch.stack([left, top, right, bottom], 1).float() * rows.any(1, keepdim=True)
