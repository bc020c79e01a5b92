"""The decoding of heatmaps in ViTPose's image processor."""

from typing import Any

import numpy as np
import torch

from pyops.ops.heatmaps import decode_heatmaps
from pyops.ops.keypoints import keypoints_to_image
from pyops.patching.declaration import Function, Swap
from pyops.patching.inputs import are_floating
from pyops.patching.transformers.processors import BACKENDS

_LARGEST_BLUR = 31
# The processor gives a box's size in units of this many pixels.
_SCALE_UNIT = 200


def _keypoints(
    decode: Function, self: Any, heatmaps: Any, center: Any, scale: Any, kernel: int = 11
) -> Any:
    maps = torch.from_numpy(np.ascontiguousarray(heatmaps))
    if not (1 <= kernel <= _LARGEST_BLUR and are_floating(maps)):
        return NotImplemented
    xy, scores = decode_heatmaps(maps, refine="vitpose", blur_kernel=(kernel - 1) // 2 * 2 + 1)
    middle, half = torch.tensor(center), torch.tensor(scale) * (_SCALE_UNIT / 2)
    boxes = torch.cat([middle - half, middle + half], dim=1)
    points = keypoints_to_image(xy, boxes, maps.shape[2:], convention="udp")
    return points.float().numpy(), scores[..., None].to(maps.dtype).numpy()


SWAPS = tuple(
    Swap(
        f"transformers:vitpose_keypoints{file}",
        "heatmap decoding",
        f"transformers.models.vitpose.image_processing{file}_vitpose.VitPoseImageProcessor{kind}"
        ".keypoints_from_heatmaps",
        run=_keypoints,
        bypasses=(
            "get_keypoint_predictions",
            "post_dark_unbiased_data_processing",
            "transform_preds",
        ),
    )
    for file, kind in BACKENDS
)
