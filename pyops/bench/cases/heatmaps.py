"""Decoding the heatmaps of pose models and of CenterNet."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import roi_heads

import pyops
from pyops import reference
from pyops.bench.case import OURS, Agreement, Case, Workload, within
from pyops.bench.cases import _inputs
from pyops.bench.style import TRAINING, USUAL, Function, Style

_POSE = (256, 17, 64, 48)
_BARE_MAX, _VITPOSE = "bare torch.max", "transformers"


def _gaussians(shape: _inputs.Shape) -> Tensor:
    """Peaks of height 0.8 and sigma 2, away from the border, under noise of 0.02."""
    centres = 8 + torch.rand(*shape[:2], 2) * torch.tensor([shape[3] - 17, shape[2] - 17])
    peaks = pyops.render_heatmaps(centres, shape[2:], 2)[0]
    return torch.randn(shape).mul_(0.02).add_(peaks, alpha=0.8)


def _same_peaks(ours: tuple[Tensor, Tensor], theirs: Any) -> Agreement:
    if isinstance(theirs, Tensor):  # A bare maximum has no positions to compare.
        return within(0)(ours[1], theirs)
    return within(1e-4)(ours, theirs)


def decoding(
    device: torch.device,
    style: Style = USUAL,
    *,
    shape: _inputs.Shape = _POSE,
    refined: bool = True,
    bare_peer: bool = False,
) -> Workload:
    maps = style.place(_gaussians(shape), device)
    functions: dict[str, Function] = {
        OURS: partial(pyops.decode_heatmaps, refine="gaussian" if refined else "none"),
        **style.torch_peers(reference.decode_heatmaps if refined else reference.largest_pixels),
    }
    if bare_peer:
        functions[_BARE_MAX] = lambda maps: torch.max(maps.flatten(2), dim=2).values
    return Workload.of(style.calls(functions, maps), maps.nbytes, _same_peaks)


def udp_decoding(device: torch.device, shape: _inputs.Shape = _POSE) -> Workload:
    maps = _gaussians(shape).to(device)
    peers: dict[str, Function] = {}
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


def expectation(
    device: torch.device, style: Style = TRAINING, *, shape: _inputs.Shape = _POSE
) -> Workload:
    maps = style.place(_gaussians(shape).mul_(10), device)
    plain = style.widened(reference.soft_argmax, narrow_result=False)
    calls = style.calls({OURS: pyops.soft_argmax, **style.torch_peers(plain)}, maps)
    bytes_moved = maps.nbytes * (3 if maps.requires_grad else 1)
    return Workload.of(calls, bytes_moved, within(style.tolerance(1e-4)))


def _same_keypoints(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> Agreement:
    """Where two neighbouring pixels are equal to rounding, either may win."""
    moved = (ours[0] - theirs[0]).abs().amax(2)
    scores = within(1e-4)(ours[1], theirs[1])
    ok = scores.ok and bool(moved.max() < 1.01) and bool((moved > 0.01).float().mean() <= 0.02)
    return Agreement(ok, f"points move by up to {moved.max():.2f} px, and a score {scores.detail}")


def keypoints(
    device: torch.device,
    style: Style = USUAL,
    *,
    shape: _inputs.Shape = (20, 17, 56, 56),
    max_side: float = 600,
) -> Workload:
    maps = style.place(_gaussians(shape).mul_(10), device)
    rois = _inputs.beside(_inputs.boxes(shape[0], 800, 1333, max_side=max_side), maps)
    theirs = style.uncompiled(style.widened(roi_heads.heatmaps_to_keypoints, narrow_result=False))
    calls = style.calls({OURS: pyops.heatmaps_to_keypoints, "torchvision": theirs}, maps, rois)
    return Workload.of(calls, None, _same_keypoints)


def _same_ranking(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> Agreement:
    """Compares all scores, but positions and classes only where a score is not tied.

    Torch ranks ties in any order. The last peak may tie with one that was left out.
    """
    exceeds_next = torch.cat([ours[1][:, 1:], ours[1][:, -1:]], dim=1) < ours[1]
    is_untied = exceeds_next & torch.cat(
        [torch.ones_like(exceeds_next[:, :1]), exceeds_next[:, :-1]], dim=1
    )
    our_peaks, their_peaks = [
        (xy * is_untied[..., None], s, c * is_untied) for xy, s, c in (ours, theirs)
    ]
    return within(0)(our_peaks, their_peaks)


def peaks(
    device: torch.device,
    style: Style = USUAL,
    *,
    shape: _inputs.Shape = (4, 80, 128, 128),
    k: int = 100,
) -> Workload:
    maps = style.place(torch.randn(shape).sub_(6).sigmoid_(), device)
    functions = {OURS: pyops.heatmap_peaks, **style.torch_peers(reference.heatmap_peaks)}
    return Workload.of(style.calls(functions, maps, k), maps.nbytes, _same_ranking)


CASES = (
    Case(
        "decode_heatmaps",
        "256x17x64x48",
        partial(decoding, bare_peer=True),
    ),
    Case("decode_heatmaps/udp", "256x17x64x48, with ViTPose's blur", udp_decoding),
    Case(
        "decode_heatmaps/large",
        "1x17x256x256",
        partial(decoding, shape=(1, 17, 256, 256), bare_peer=True),
        is_default=False,
    ),
    Case(
        "decode_heatmaps/small",
        "1x17x64x48",
        partial(decoding, shape=(1, *_POSE[1:]), bare_peer=True),
        is_small=True,
    ),
    Case(
        "soft_argmax",
        "forward and backward: 256x17x64x48",
        expectation,
    ),
    Case(
        "heatmaps_to_keypoints",
        "20 people of 16 to 600 px, 17x56x56",
        keypoints,
    ),
    Case("heatmap_peaks", "the top 100 of 4x80x128x128", peaks),
)
