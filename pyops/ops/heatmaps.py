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
    """Finds each map's first largest pixel, and refines its position.

    Args:
        heatmaps: [N, K, H, W].
        refine: "gaussian" blurs round the peak and fits a quadratic to the log values. It is exact
            for a sampled Gaussian, and finite and within a pixel of the peak for any map. "none"
            gives the pixel. "quarter", "dark" and "udp" are mmpose's, and "vitpose" is
            transformers' form of "udp"; these four give (-1, -1) for a score that is not positive.
        blur_kernel: the blur's odd size, up to 31.
        blur_sigma: by default OpenCV's for that size (2 for 11), or 0.8 for "vitpose".

    Returns:
        Positions, [N, K, 2], and the largest values, [N, K]. Neither has a gradient.
    """
    maps = constant("decode_heatmaps", "heatmaps", heatmaps)
    return _decode(maps, refine, blur_kernel, blur_sigma)


@fx_leaf
def soft_argmax(heatmaps: Tensor, temperature: float = 1.0) -> Tensor:
    """Each map's mean position under `softmax(heatmaps / temperature)`. It is differentiable.

    Args:
        heatmaps: logits, [N, K, H, W].

    Returns:
        [N, K, 2].
    """
    if isinstance(temperature, Tensor):  # It would be read as a number, and never be learned.
        raise TypeError(
            "soft_argmax: temperature must be a number, got a tensor. Divide the heatmaps by it"
        )
    return _soft_argmax(tensor("soft_argmax", "heatmaps", heatmaps), temperature)[0]


@fx_leaf
def heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """Keypoint R-CNN's decoding: the peak of each map when it is resized bicubically to its box.

    Args:
        maps: [N, K, h, w].
        rois: [N, 4] rows of (x1, y1, x2, y2), with sides of at most 16,384.

    Returns:
        (x, y, 1) in the image, [N, K, 3], and the resized maps' values there, [N, K]. A box that
        is not finite gets (NaN, NaN, 0) and NaN. Neither has a gradient.
    """
    op = "heatmaps_to_keypoints"
    return _keypoints(constant(op, "maps", maps), constant(op, "rois", rois))


@fx_leaf
def heatmap_peaks(heatmaps: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """CenterNet's decoding: each image's `k` highest pixels that no neighbour in their map exceeds.

    Args:
        heatmaps: [N, K, H, W].
        k: at most 1024.

    Returns:
        Positions, [N, k, 2], scores, [N, k], and int64 map indices, [N, k], highest first. Past an
        image's last peak they are (-1, -1), 0 and -1. None has a gradient.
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
