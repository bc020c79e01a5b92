"""From heatmaps to coordinates: (x, y) in heatmap pixels, with pixel centres at integers.

Results are float32, or float64 for float64 maps.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from pyops.ops._arguments import constant, empty, has_channels_last, sum_dtype, tensor
from pyops.ops._batching import along_first_axis
from pyops.ops._gradient import Gradient
from pyops.ops._operator import Operator
from pyops.ops._tracing import fx_leaf

Refine = Literal["none", "gaussian", "quarter", "dark", "udp", "vitpose"]


@fx_leaf
def decode_heatmaps(
    heatmaps: Tensor,
    *,
    refine: Refine = "gaussian",
    blur_kernel: int = 11,
    blur_sigma: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Finds the keypoint in each heatmap: its largest pixel, refined to a fraction of a pixel.

    Of equal pixels the first is taken.

    Args:
        heatmaps: One map for each keypoint, `[N, K, H, W]`.
        refine: How the position is refined. `"gaussian"` fits a quadratic to the log of the blurred
            map, and `"none"` keeps the pixel. `"quarter"`, `"dark"` and `"udp"` are mmpose's
            methods, and `"vitpose"` is transformers' form of `"udp"`.
        blur_kernel: The size of the Gaussian blur. It must be odd.
        blur_sigma: The blur's sigma. The default is OpenCV's for `blur_kernel`, which is 2 for 11.
            For `"vitpose"` the default is 0.8.

    Returns:
        Two tensors, with no gradient. They are float32, or float64 for float64 maps.

        - Positions, `[N, K, 2]`, as (x, y) in heatmap pixels.
        - Scores, `[N, K]`: each map's largest value.

    Raises:
        ValueError: If `blur_kernel` is even, or `blur_sigma` is not positive.
    """
    maps = constant("decode_heatmaps", "heatmaps", heatmaps)
    return _decode(maps, refine, blur_kernel, blur_sigma)


@fx_leaf
def soft_argmax(heatmaps: Tensor, temperature: float = 1.0) -> Tensor:
    """Computes each map's mean position under `softmax(heatmaps / temperature)`.

    Args:
        heatmaps: Logits, `[N, K, H, W]`.
        temperature: A number from 1e-30 to 1e30. Lower values move the result towards the largest
            pixel.

    Returns:
        Positions, `[N, K, 2]`, as (x, y) in heatmap pixels. They are float32, or float64 for
        float64 maps, and are differentiable in `heatmaps`.

    Raises:
        TypeError: If `temperature` is a tensor. To learn a temperature, divide the heatmaps by it.
    """
    if isinstance(temperature, Tensor):  # It would be read as a number, and never be learned.
        raise TypeError(
            "soft_argmax: temperature must be a number, got a tensor. Divide the heatmaps by it"
        )
    return _soft_argmax(tensor("soft_argmax", "heatmaps", heatmaps), temperature)[0]


@fx_leaf
def heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """Decodes Keypoint R-CNN's heatmaps, as torchvision's function of this name does.

    Each keypoint is the peak of its map, resized bicubically to the box. The resized maps are never
    stored.

    Args:
        maps: One map for each keypoint of each box, `[N, K, h, w]`.
        rois: The boxes, `[N, 4]` rows of (x1, y1, x2, y2).

    Returns:
        Two tensors, with no gradient. They are float32, or float64 for float64 maps.

        - Keypoints, `[N, K, 3]`, as (x, y, 1) in the image.
        - Scores, `[N, K]`: the resized maps' values at the keypoints.

    Raises:
        ValueError: If a side of a box is over 16,384. On CUDA a later call raises this.
    """
    op = "heatmaps_to_keypoints"
    return _keypoints(constant(op, "maps", maps), constant(op, "rois", rois))


@fx_leaf
def heatmap_peaks(heatmaps: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Finds the `k` highest peaks in each image's heatmaps, as CenterNet does.

    A peak is a pixel that none of its eight neighbours in the same map exceeds.

    Args:
        heatmaps: One map for each class, `[N, K, H, W]`.
        k: The number of peaks for each image, over all its maps.

    Returns:
        Three tensors, with no gradient, ordered from the highest peak down. The first two are
        float32, or float64 for float64 maps.

        - Positions, `[N, k, 2]`, as (x, y). Past an image's last peak they are (-1, -1).
        - Scores, `[N, k]`. Past the last peak they are 0.
        - The index of each peak's map, int64 `[N, k]`. Past the last peak it is -1.
    """
    return _peaks(constant("heatmap_peaks", "heatmaps", heatmaps), k)


def _results(maps: Tensor, rows: int, *tails: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(maps.new_empty((maps.shape[0], rows, *t), dtype=sum_dtype(maps)) for t in tails)


def _fake_peaks(maps: Tensor, k: int) -> tuple[Tensor, ...]:
    return *_results(maps, k, (2,), ()), maps.new_empty((maps.shape[0], k), dtype=torch.int64)


def _save(output: tuple[Tensor, Tensor], arguments: Any) -> dict[str, Any]:
    return {
        "moments": output[1],
        "channels_last": has_channels_last(arguments.heatmaps),
        "heatmaps": arguments.heatmaps,
        "temperature": arguments.temperature,
    }


_decode = Operator(
    "decode_heatmaps(Tensor heatmaps, str refine, int blur_kernel, float? blur_sigma) "
    "-> (Tensor, Tensor)",
    lambda maps, *options: _results(maps, maps.shape[1], (2,), ()),
    batching=along_first_axis("heatmaps"),
)
_backward = Operator(
    "soft_argmax_backward(Tensor grad, Tensor moments, bool channels_last, Tensor heatmaps, "
    "float temperature) -> Tensor",
    lambda grad, moments, channels_last, maps, temperature: empty(maps, maps.shape, channels_last),
    batching=along_first_axis("grad", "heatmaps", saved=("moments",)),
)
_soft_argmax = Operator(
    "soft_argmax(Tensor heatmaps, float temperature) -> (Tensor, Tensor)",
    lambda maps, temperature: _results(maps, maps.shape[1], (2,), (4,)),
    batching=along_first_axis("heatmaps"),
    gradient=Gradient(of=("heatmaps",), save=_save, backward=_backward),
)
_keypoints = Operator(
    "heatmaps_to_keypoints(Tensor maps, Tensor rois) -> (Tensor, Tensor)",
    lambda maps, rois: _results(maps, maps.shape[1], (3,), ()),
    batching=along_first_axis("maps", "rois"),
)
_peaks = Operator(
    "heatmap_peaks(Tensor heatmaps, SymInt k) -> (Tensor, Tensor, Tensor)",
    _fake_peaks,
    batching=along_first_axis("heatmaps"),
)
