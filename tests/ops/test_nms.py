"""NMS gives the very indices of torchvision's, run on each class alone."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops.bench.measure import threads, with_peak_bytes
from tests.helpers import FLOATS, INTEGERS, assert_same
from tests.ops.oracles import kept_boxes
from tests.ops.samples import random_boxes


@given(
    st.integers(0, 700),
    st.sampled_from([1, 3, 100]),
    st.sampled_from([-1, 0, 0.25, 1 / 3, 0.5, 0.7, 1]),
    st.booleans(),
    st.sampled_from(FLOATS),
    st.none() | st.integers(0, 600),
)
def test_any_boxes(backend, count, classes, threshold, on_a_grid, dtype, most):
    torch.manual_seed(count)
    boxes, scores, idxs = (
        random_boxes(count, 20, 20),
        torch.rand(count),
        torch.randint(classes, (count,)),
    )
    if on_a_grid:  # Ties in score, IoUs exactly at the threshold, and empty and inverted boxes.
        boxes, scores = (boxes + torch.randn(count, 4) / 2).round(), (scores * 9).round()
    boxes, scores = boxes.to(dtype), scores.to(dtype)
    if classes == 1:
        kept = pyops.nms(*backend(boxes, scores), threshold, max_output=most)
    else:
        kept = pyops.batched_nms(*backend(boxes, scores, idxs), threshold, max_output=most)
    assert_same(kept.cpu(), kept_boxes(boxes, scores, idxs, threshold)[:most])


@pytest.mark.parametrize(("classes", "most"), [(1, None), (3, None), (1, 30)])
def test_more_boxes_than_one_round_takes(backend, classes, most):
    boxes, scores, idxs = (
        random_boxes(9000, 900, 900),
        torch.rand(9000),
        torch.randint(classes, (9000,)),
    )
    with threads(3):
        kept = pyops.batched_nms(*backend(boxes, scores, idxs), 0.5, max_output=most)
    assert_same(kept.cpu(), kept_boxes(boxes, scores, idxs, 0.5)[:most])


@pytest.mark.tiny
def test_a_chain_in_which_each_box_overlaps_only_the_next(backend):
    left = torch.arange(600.0)[:, None]
    boxes = left * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 2, 1])
    assert pyops.nms(*backend(boxes, -left[:, 0]), 0.3).tolist() == list(range(0, 600, 2))


@pytest.mark.backends("cpu", "cuda")
def test_100_000_boxes_need_little_memory(backend):
    boxes, scores = backend(random_boxes(100_000, 800, 800), torch.rand(100_000))
    kept, peak = with_peak_bytes(lambda: pyops.nms(boxes, scores, 0.3), boxes.device)
    assert peak < 20e6
    assert_same(kept.cpu(), torchvision.ops.nms(boxes.cpu(), scores.cpu(), 0.3))


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.float32, torch.bool], ids=str)
def test_classes_are_compared_and_never_shifted(backend, dtype):
    boxes, scores = backend(torch.tensor([[-100, -100, 10, 10.0]] * 3), torch.tensor([3, 2, 1.0]))
    assert pyops.batched_nms(
        boxes, scores, backend(torch.tensor([0, 1, 0])).to(dtype), 0.5
    ).tolist() == [0, 1]


def test_huge_classes_and_16_bit_boxes(backend):
    boxes = backend(
        torch.tensor([[0, 0, 1000, 1000], [1, 1, 1000, 1000], [0, 0, 1000, 1000]]).half()
    )
    idxs = backend(torch.tensor([2**62, 2**62, 2**62 + 1]))
    assert pyops.batched_nms(boxes, backend(torch.ones(3).half()), idxs, 0.5).tolist() == [0, 2]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("threshold", [-1, 0.5])
def test_a_non_finite_box_neither_suppresses_nor_is_suppressed(backend, value, threshold):
    boxes = torch.tensor([[0, 0, 4, 4.0]]).repeat(6, 1)
    boxes[:4].fill_diagonal_(value)
    scores = torch.tensor([9, 0, 8, 1, 5, 4.0])
    assert pyops.nms(*backend(boxes, scores), threshold).tolist() == [0, 2, 4, 3, 1]


def test_a_nan_score_ranks_first_as_in_torchvision(backend):
    boxes, scores = random_boxes(30, 9, 9), torch.rand(30)
    scores[[7, 20]] = torch.nan
    assert_same(
        pyops.nms(*backend(boxes, scores), 0.2).cpu(), torchvision.ops.nms(boxes, scores, 0.2)
    )


@pytest.mark.parametrize("count", [20, 300, 4100])  # On CUDA, torch sorts each in another way.
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_all_nans_rank_first_and_tie_as_do_both_zeros(backend, dtype, count):
    limits = torch.finfo(dtype)
    tiniest = limits.smallest_normal * limits.eps
    values = [torch.nan, torch.inf, limits.max, 1, tiniest, 0]
    values = torch.tensor(values + [-value for value in values], dtype=dtype)
    bits = values.view(getattr(torch, f"int{limits.bits}"))
    bits[len(values) // 2] = -1  # A NaN with its sign set, as casts to bfloat16 make.
    scores = values[torch.randperm(count) % len(values)]
    keys = [(value == value, -value if value == value else 0) for value in scores.tolist()]
    kept = pyops.nms(*backend(torch.zeros(count, 4), scores), 0.5, max_output=300)
    assert kept.tolist() == sorted(range(count), key=keys.__getitem__)[:300]


def test_an_iou_is_compared_with_the_threshold_itself(backend):
    """In float32 this IoU is just above 0.6. Torchvision's CUDA op rounds 0.6 up to it."""
    boxes, scores = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 6.0]]), torch.tensor([2, 1.0])
    assert pyops.nms(*backend(boxes, scores), 0.6).tolist() == [0]
    assert torchvision.ops.nms(boxes, scores, 0.6).tolist() == [0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.zeros(3, 5)}, r"boxes must have shape \[K, 4\], got \[3, 5\]"),
        ({"boxes": torch.zeros(3, 4).long()}, "boxes must be float32, .* got int64"),
        ({"scores": torch.zeros(2)}, r"scores must have shape \[3\], one for each box, got \[2\]"),
        ({"scores": [1, 2, 3]}, "scores must be a tensor"),
        ({"idxs": torch.zeros(3, 1)}, r"idxs must have shape \[K\], got \[3, 1\]"),
        ({"iou_threshold": torch.nan}, "iou_threshold must be a number, got nan"),
        ({"max_output": -1}, "max_output must be None or at least 0, got -1"),
    ],
)
def test_wrong_arguments(change, message):
    right = {"boxes": torch.zeros(3, 4), "scores": torch.zeros(3), "idxs": torch.zeros(3)}
    with pytest.raises((ValueError, TypeError), match=f"^batched_nms: {message}"):
        pyops.batched_nms(**{**right, "iou_threshold": 0.5, **change})
