"""Memory follows the tensors that an op must return, and not the boxes or the work."""

import pytest
import torch

import pyops
from pyops.bench.measure import threads, with_peak_bytes
from tests.helpers import with_gradient
from tests.ops.samples import SAMPLES, random_boxes

pytestmark = pytest.mark.backends("cpu", "cuda")
MIB = 2**20
# Ops on pairs, and labels that are a vector.
_UNBATCHED = ("mask_iou", "box_iou_rotated", "nms", "nms_rotated", "cross_entropy_table")


def peak(backend, call):
    return with_peak_bytes(call, torch.device(backend.device))[1]


def test_pasting_holds_its_output_only(backend):
    corners = torch.rand(20, 2) * 900
    masks, boxes = backend(torch.rand(20, 28, 28), torch.cat([corners, corners + 50], dim=1))
    used = peak(backend, lambda: pyops.paste_masks(masks, boxes, 1000, convention="torchvision"))
    assert used < 20 * 1000**2 + MIB


def test_resizing_masks_holds_no_resized_logits(backend):
    masks, sizes = backend(torch.randn(1, 3, 256, 256)), {"padded_size": 1024, "input_size": 900}
    with threads(2):
        assert peak(backend, lambda: pyops.resize_masks(masks, 1000, **sizes)) < 3 * 1000**2 + MIB
        assert peak(backend, lambda: pyops.mask_statistics(masks, 1000, **sizes)) < MIB
        scores = masks[..., 0, 0]
        used = peak(backend, lambda: pyops.merge_masks(masks, scores, 1000, **sizes))
        assert used < 9 * 1000**2 + MIB


def test_nothing_is_kept_for_a_backward_pass_that_cannot_come(backend):
    maps, boxes = backend(torch.randn(1, 64, 600, 600), random_boxes(100, 9, 9, 1))
    target = backend(torch.zeros(1, 600, 600, dtype=torch.int64))
    assert peak(backend, lambda: pyops.cross_entropy(maps, target)) < MIB
    assert peak(backend, lambda: pyops.roi_pool(maps, boxes, 16)) < 100 * 64 * 256 * 4 + MIB


def test_keypoints_hold_no_resized_map(backend):
    maps, rois = backend(torch.randn(1, 17, 56, 56), torch.tensor([[0, 0, 1000, 1000.0]]))
    assert peak(backend, lambda: pyops.heatmaps_to_keypoints(maps, rois)) < MIB


@pytest.mark.parametrize("pool", [pyops.roi_align, pyops.roi_pool])
def test_deterministic_mode_needs_no_more_memory(backend, pool):
    input, boxes = backend(torch.randn(1, 256, 100, 100), random_boxes(512, 100, 100, 1))
    upstream = backend(torch.randn(512, 256, 7, 7))
    torch.use_deterministic_algorithms(True)
    try:
        used = peak(backend, lambda: with_gradient(lambda x: pool(x, boxes, 7), input, upstream))
    finally:
        torch.use_deterministic_algorithms(False)
    assert used < 2 * (input.nbytes + upstream.nbytes) + 8 * MIB


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in _UNBATCHED])
def test_eight_times_the_batch_takes_no_more_than_eight_times_the_memory(backend, name):
    sample = SAMPLES[name]

    def used(copies):
        tensors = [t if t.dim() == 1 else torch.cat([t] * copies) for t in sample.tensors(backend)]
        return peak(backend, lambda: sample.function(*tensors))

    assert used(400) <= 8 * used(50) + MIB
