"""A dataset's objects as tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyops.io.dataset import Annotation


def corners(boxes: Sequence[Sequence[float]]) -> Tensor:
    """[N, 4] as (x1, y1, x2, y2), from COCO's boxes."""
    return torch.tensor([[x, y, x + w, y + h] for x, y, w, h in boxes]).float().view(-1, 4)


def boxes_of(annotations: Sequence[Annotation]) -> Tensor:
    return corners([annotation.bbox for annotation in annotations])
