"""The cases, one module for each family of ops."""

from collections.abc import Sequence
from pathlib import Path

from pyops.bench.case import Case
from pyops.bench.cases import (
    confusion_matrix,
    cross_entropy,
    heatmaps,
    mask_rcnn,
    paste_masks,
    roi_align,
)

OPS = (
    *roi_align.CASES,
    *paste_masks.CASES,
    *cross_entropy.CASES,
    *confusion_matrix.CASES,
    *heatmaps.CASES,
)


def select(
    parts: Sequence[str] | None = None, image: Path | None = None, weights: Path | None = None
) -> list[Case]:
    """The cases whose name contains any of `parts`, or all of them."""
    cases = [*OPS, mask_rcnn.case(image, weights)]
    for part in parts or ():
        if not any(part in case.name for case in cases):
            names = ", ".join(case.name for case in cases)
            raise ValueError(f"no case's name contains {part!r}. The cases are {names}")
    return [case for case in cases if not parts or any(part in case.name for part in parts)]
