"""From masks to COCO's run-length encoding, and the IoU of masks."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.roi_heads import paste_masks_in_image

import pyops
from pyops import reference
from pyops.bench.case import FASTEST, Agreement, Call, Case, Workload, within
from pyops.bench.cases import _inputs

_COCO = "pycocotools"
_SIZE = (800, 1333)


def _encode(masks: Tensor) -> list[Any]:
    from pycocotools.mask import encode

    # Torch transposes far faster than NumPy, and on the masks' device.
    columns = masks.transpose(1, 2).contiguous().view(torch.uint8).cpu()
    return encode(np.asfortranarray(columns.numpy().T))


def _same_masks(ours: list[Any], theirs: list[Any]) -> Agreement:
    equal = sum(a == b for a, b in zip(ours, theirs, strict=True))
    worst = float(pyops.mask_iou(ours, theirs).diagonal().min())
    return Agreement(
        worst > 0.9999, f"{equal} of {len(ours)} strings are equal; the least IoU is {worst:.5f}"
    )


def _masks(count: int, size: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Smooth blobs, as a mask head gives, and their boxes."""
    masks = reference.upsample(4 * torch.randn(count, 1, 5, 5) + 1, (28, 28)).sigmoid()
    return masks.to(device), _inputs.boxes(count, *size).to(device)


def _dense(count: int, size: tuple[int, int], device: torch.device) -> Tensor:
    return pyops.paste_masks(*_masks(count, size, device), size, convention="torchvision")


def _if_installed(peer: Call) -> dict[str, Call]:
    return {_COCO: peer} if find_spec("pycocotools") else {}


def pasting(device: torch.device, count: int = 100, size: tuple[int, int] = _SIZE) -> Workload:
    arguments = *_masks(count, size, device), size
    peers = _if_installed(lambda: _encode(paste_masks_in_image(*arguments)[:, 0] > 0.5))
    return Workload(
        partial(pyops.paste_masks_rle, *arguments, convention="torchvision"),
        peers,
        None,
        _same_masks,
    )


def encoding(device: torch.device, count: int = 100, size: tuple[int, int] = _SIZE) -> Workload:
    masks = _dense(count, size, device)
    return Workload(
        partial(pyops.encode_rle, masks),
        _if_installed(partial(_encode, masks)),
        masks.nbytes,
        _same_masks,
    )


def overlaps(device: torch.device, count: int = 100, size: tuple[int, int] = _SIZE) -> Workload:
    a, b = _dense(count, size, device), _dense(count // 4, size, device)

    def with_pycocotools() -> Any:
        from pycocotools.mask import iou

        return iou(_encode(a), _encode(b), [0] * len(b))

    peers: dict[str, Call] = {
        "plain torch": partial(reference.mask_iou, a, b),
        **_if_installed(with_pycocotools),
    }
    return Workload(partial(pyops.mask_iou, a, b), peers, a.nbytes + b.nbytes, within(1e-6))


CASES = (
    Case(
        "paste_masks_rle",
        "100 masks at 800x1333; the peer is given torchvision's paste",
        pasting,
        cpu={_COCO: 100},
        cuda={_COCO: 50},
    ),
    Case("encode_rle", "100 masks of 800x1333", encoding, cpu={FASTEST: 2}, cuda={FASTEST: 2}),
    Case(
        "mask_iou",
        "100 against 25 dense masks of 800x1333",
        overlaps,
        cpu={FASTEST: 2},
        cuda={FASTEST: 2},
    ),
)
