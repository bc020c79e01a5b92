"""Pasting a detector's masks into its image."""

from functools import partial

import torch
from torch import Tensor
from torchvision.models.detection.roi_heads import paste_masks_in_image

import pyops
from pyops import reference
from pyops.bench.case import FASTEST, Call, Case, Workload, compiled, small_case, within
from pyops.bench.cases import _inputs

# This is detectron2's method on a GPU: one `grid_sample` over every whole image.
_PLAIN = "plain torch"


def paste(
    device: torch.device,
    threshold: float | None,
    *,
    count: int = 100,
    size: tuple[int, int] = (800, 1333),
    every_peer: bool = False,
) -> Workload:
    masks = torch.rand(count, 1, 28, 28, device=device)
    boxes = _inputs.boxes(count, *size).to(device)

    def with_torchvision() -> Tensor:
        pasted = paste_masks_in_image(masks, boxes, size)[:, 0]
        return pasted if threshold is None else pasted > threshold

    arguments = masks[:, 0], boxes, size, threshold
    peers: dict[str, Call] = {"torchvision": with_torchvision}
    if every_peer:
        plain = partial(reference.paste_masks, convention="torchvision")
        peers[_PLAIN] = partial(plain, *arguments)
        peers["torch.compile"] = compiled(plain, *arguments)
    return Workload(
        partial(pyops.paste_masks, *arguments, convention="torchvision"),
        peers,
        masks.nbytes + count * size[0] * size[1] * (4 if threshold is None else 1),
        within(1e-4 if threshold is None else 1e-5),
    )


CASES = (
    Case(
        "paste_masks",
        "100 masks of 28x28 into 800x1333, thresholded",
        partial(paste, threshold=0.5, every_peer=True),
        cpu={"torchvision": 25, FASTEST: 2},
        cuda={"torchvision": 20, _PLAIN: 5, FASTEST: 2},
    ),
    Case(
        "paste_masks/probabilities", "the same with threshold=None", partial(paste, threshold=None)
    ),
    small_case(
        "paste_masks/one_mask",
        "into 64x64",
        partial(paste, threshold=0.5, count=1, size=(64, 64)),
        "torchvision",
    ),
)
