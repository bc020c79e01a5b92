"""The box round each mask."""

import torch
from torch import Tensor

from pyops.ops._arguments import planes
from pyops.ops._batching import along_first_axis
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf


@fx_leaf
def masks_to_boxes(masks: Tensor) -> Tensor:
    """Finds the box round each mask. It replaces `torchvision.ops.masks_to_boxes`.

    Args:
        masks: `[N, H, W]` or `[N, 1, H, W]`, of any type. Any value but 0 is set.

    Returns:
        The first and last set column and row of each mask, as float32 (x1, y1, x2, y2), `[N, 4]`.
        An empty mask gives zeros.
    """
    return _masks_to_boxes(planes("masks_to_boxes", "masks", masks).detach())


_masks_to_boxes = Operator(
    "masks_to_boxes(Tensor masks) -> Tensor",
    lambda masks: masks.new_empty((masks.shape[0], 4), dtype=torch.float32),
    batching=along_first_axis("masks"),
)
