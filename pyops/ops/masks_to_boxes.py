"""The box round each mask."""

import torch
from torch import Tensor

from pyops.ops._arguments import planes
from pyops.ops._batching import along_first_axis
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf


@fx_leaf
def masks_to_boxes(masks: Tensor) -> Tensor:
    """The first and last column and row that each mask has a pixel in, as torchvision gives them.

    Args:
        masks: [N, H, W] or [N, 1, H, W], of any type. A pixel is set if it is not zero.

    Returns:
        [N, 4] float32 rows of (x1, y1, x2, y2), with zeros for an empty mask.
    """
    return _masks_to_boxes(planes("masks_to_boxes", "masks", masks).detach())


_masks_to_boxes = Operator(
    "masks_to_boxes(Tensor masks) -> Tensor",
    lambda masks: masks.new_empty((masks.shape[0], 4), dtype=torch.float32),
    batching=along_first_axis("masks"),
)
