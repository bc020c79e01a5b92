"""What the swaps of torchvision's and detectron2's poolers share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyops.ops.roi_align import multiscale_roi_align
from pyops.patching.inputs import are_floating

_MAX_LEVELS, _MAX_SAMPLING_RATIO = 16, 1024


def can_pool(maps: Sequence[Any], boxes: Any, scales: Any, sampling_ratio: int = 0) -> bool:
    """Whether the pooling ops take these maps, and boxes as [K, 5] or a list of [L, 4]."""
    is_list = isinstance(boxes, list | tuple)
    tables, columns = (boxes, 4) if is_list else ([boxes], 5)
    return (
        0 < len(maps) == len(scales) <= _MAX_LEVELS
        and sampling_ratio <= _MAX_SAMPLING_RATIO
        and all(scale > 0 for scale in scales)
        and are_floating(*maps, *tables)
        and all(table.dim() == 2 and table.shape[1] == columns for table in tables)
    )


def pool_or_zeros(maps: Sequence[Tensor], *arguments: Any, levels: Tensor) -> Tensor:
    """`multiscale_roi_align`, with the libraries' zeros for a box whose level has no map."""
    nearest = levels.clamp(0, len(maps) - 1).long()
    pooled = multiscale_roi_align(maps, *arguments, levels=nearest)
    return torch.where((levels == nearest)[:, None, None, None], pooled, 0)
