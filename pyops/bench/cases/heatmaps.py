"""Decoding the heatmaps of pose models and of CenterNet."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import roi_heads

import pyops
from pyops import reference
from pyops.bench.case import (
    FASTEST,
    Agreement,
    Call,
    Case,
    Workload,
    forward_and_backward,
    small_case,
    within,
)
from pyops.bench.cases import _inputs

_POSE = (256, 17, 64, 48)
_BARE, _PLAIN, _VITPOSE = "bare torch.max", "plain torch", "transformers"


def _gaussians(shape: tuple[int, int, int, int], device: torch.device) -> Tensor:
    """Peaks of height 0.8 and sigma 2, away from the border, under noise of 0.02."""
    centres = 8 + torch.rand(*shape[:2], 2) * torch.tensor([shape[3] - 17, shape[2] - 17])
    return (0.8 * pyops.render_heatmaps(centres, shape[2:], 2)[0] + 0.02 * torch.randn(shape)).to(
        device
    )


def _same_peaks(ours: tuple[Tensor, Tensor], theirs: Any) -> Agreement:
    if isinstance(theirs, Tensor):  # A bare maximum has no positions to compare.
        return within(0)(ours[1], theirs)
    return within(1e-4)(ours, theirs)


def decoding(device: torch.device, shape: tuple[int, int, int, int] = _POSE) -> Workload:
    maps = _gaussians(shape, device)
    peers: dict[str, Call] = {
        _PLAIN: partial(reference.decode_heatmaps, maps),
        _BARE: lambda: torch.max(maps.flatten(2), dim=2).values,
    }
    return Workload(partial(pyops.decode_heatmaps, maps), peers, maps.nbytes, _same_peaks)


def udp_decoding(device: torch.device, shape: tuple[int, int, int, int] = _POSE) -> Workload:
    maps = _gaussians(shape, device)
    peers: dict[str, Call] = {}
    if find_spec("transformers") and find_spec("scipy"):
        from transformers.models.vitpose import image_processing_vitpose as vitpose

        def with_transformers() -> tuple[Any, Any]:
            array = maps.cpu().numpy()
            xy, scores = vitpose.get_keypoint_predictions(array)
            return vitpose.post_dark_unbiased_data_processing(xy, array, kernel=11), scores[..., 0]

        peers[_VITPOSE] = with_transformers
    return Workload(
        partial(pyops.decode_heatmaps, maps, refine="udp", blur_sigma=0.8), peers, maps.nbytes
    )


def expectation(device: torch.device, shape: tuple[int, int, int, int] = _POSE) -> Workload:
    maps = (10 * _gaussians(shape, device)).requires_grad_()
    upstream = torch.randn(*shape[:2], 2, device=device)
    ours, plain = [
        forward_and_backward(partial(function, maps), [maps], upstream)
        for function in (pyops.soft_argmax, reference.soft_argmax)
    ]
    return Workload(ours, {_PLAIN: plain}, 3 * maps.nbytes)


def _same_keypoints(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> Agreement:
    """Where two neighbouring pixels are equal to rounding, either may win."""
    moved = (ours[0] - theirs[0]).abs().amax(2)
    scores = within(1e-4)(ours[1], theirs[1])
    ok = scores.ok and bool(moved.max() < 1.01) and bool((moved > 0.01).float().mean() <= 0.02)
    return Agreement(ok, f"points move by up to {moved.max():.2f} px, and a score {scores.detail}")


def keypoints(device: torch.device, people: int = 20, most: float = 600) -> Workload:
    maps = 10 * _gaussians((people, 17, 56, 56), device)
    rois = _inputs.boxes(people, 800, 1333, most=most).to(device)
    peers = {"torchvision": partial(roi_heads.heatmaps_to_keypoints, maps, rois)}
    return Workload(partial(pyops.heatmaps_to_keypoints, maps, rois), peers, None, _same_keypoints)


def peaks(device: torch.device, shape: tuple[int, int, int, int] = (4, 80, 128, 128)) -> Workload:
    maps = (torch.randn(shape, device=device) - 6).sigmoid()
    peers = {_PLAIN: partial(reference.heatmap_peaks, maps, 100)}
    return Workload(partial(pyops.heatmap_peaks, maps, 100), peers, maps.nbytes)


CASES = (
    Case("decode_heatmaps", "256x17x64x48", decoding, cpu={_BARE: 3, _PLAIN: 2}, cuda={_PLAIN: 3}),
    Case("decode_heatmaps/udp", "the same with ViTPose's blur", udp_decoding, cpu={_VITPOSE: 50}),
    small_case(
        "decode_heatmaps/small",
        "1x17x64x48",
        partial(decoding, shape=(1, *_POSE[1:])),
        FASTEST,
    ),
    Case(
        "soft_argmax",
        "256x17x64x48, forward and backward",
        expectation,
        cpu={FASTEST: 2},
        cuda={FASTEST: 2},
    ),
    Case(
        "heatmaps_to_keypoints",
        "20 people of 16 to 600 px, 17x56x56",
        keypoints,
        cpu={"torchvision": 10},
        cuda={"torchvision": 20},
    ),
    Case(
        "heatmap_peaks", "the top 100 of 4x80x128x128", peaks, cpu={FASTEST: 2}, cuda={FASTEST: 2}
    ),
)
