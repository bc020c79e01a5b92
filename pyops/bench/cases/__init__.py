"""The cases, one module for each family of ops."""

from collections.abc import Sequence
from pathlib import Path

from pyops.bench.case import Case
from pyops.bench.cases import (
    confusion_matrix,
    cross_entropy,
    deformable_attention,
    detection_transformers,
    detectors,
    detectron2,
    evaluation,
    heatmaps,
    losses,
    mask_logits,
    nms,
    paste_masks,
    photo_to_result,
    post_processing,
    resize_masks,
    rle,
    roi_align,
    roi_pool,
    rotated,
    segmenters,
    yolo,
)

_FAMILIES = (
    roi_align,
    roi_pool,
    deformable_attention,
    nms,
    rotated,
    paste_masks,
    resize_masks,
    mask_logits,
    rle,
    cross_entropy,
    losses,
    confusion_matrix,
    heatmaps,
)
OPS = [case for family in _FAMILIES for case in family.CASES]
_MODEL_FAMILIES = (
    detectron2,
    detection_transformers,
    photo_to_result,
    segmenters,
    yolo,
    post_processing,
)


def named(cases: Sequence[Case], parts: Sequence[str] | None) -> list[Case]:
    """The cases whose name contains any of `parts`, or all of them."""
    for part in parts or ():
        if not any(part in case.name for case in cases):
            names = dict.fromkeys(case.drawn.op if case.drawn else case.name for case in cases)
            raise ValueError(f"no case's name contains {part!r}. The cases are {', '.join(names)}")
    return [case for case in cases if not parts or any(part in case.name for part in parts)]


def select(
    parts: Sequence[str] | None = None, image: Path | None = None, weights: Path | None = None
) -> list[Case]:
    models = [case for family in _MODEL_FAMILIES for case in family.CASES]
    return named([*OPS, *evaluation.CASES, *detectors.cases(image, weights), *models], parts)
