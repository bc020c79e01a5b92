"""The IoU of rotated boxes is Shapely's, and their NMS follows from that IoU."""

import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops import reference
from pyops.bench.measure import threads, with_peak_bytes
from pyops.reference.rotated import suppress
from tests.helpers import FLOATS, assert_same
from tests.ops.rotated_boxes import random_rotated, shapely_iou

OVERLAPS = ("exact", "probiou")
overlaps = pytest.mark.parametrize("overlap", OVERLAPS)


def iou(backend, a, b, overlap="exact"):
    return pyops.box_iou_rotated(backend(a), backend(b), overlap=overlap).cpu()


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def _moved(boxes, along, across):
    """Each box moved along its own axes, by these multiples of its sides."""
    step = torch.complex(along * boxes[:, 2], across * boxes[:, 3]) * (1j * boxes[:, 4]).exp()
    return torch.cat([boxes[:, :2] + torch.view_as_real(step), boxes[:, 2:]], dim=1)


def _with_copies(boxes, *shifts):
    return torch.cat([boxes, *(_moved(boxes, *shift) for shift in shifts)])


def _turned(boxes, *angles):
    return torch.cat([boxes + boxes.new_tensor([0, 0, 0, 0, angle]) for angle in angles])


def _on_a_grid(boxes):
    eighths = torch.randint(-8, 9, (len(boxes), 1))
    return torch.cat([(boxes[:, :4] / 4).ceil(), eighths * math.pi / 4], dim=1)


#: Each makes, from random boxes, a set whose pairs are hard in one way.
HARD_SETS = {
    "random": lambda boxes: boxes,
    "identical": lambda boxes: _turned(boxes[:8], 0, 0, math.pi, -2 * math.pi, math.pi / 2),
    "nearly_parallel": lambda boxes: _turned(boxes[:8], 0, 1e-7, -1e-6, 1e-4, 1e-2),
    "touching": lambda boxes: _with_copies(boxes[:8], (1, 0), (0, 1), (1, 1), (0.5, -1), (0.5, 0)),
    "on_a_grid": _on_a_grid,
    "nested": lambda boxes: boxes * torch.tensor([0.01, 0.01, 1, 1, 1]),
    "thin": lambda boxes: _with_copies(
        torch.cat([boxes[:12, :2], torch.tensor([[100, 0.1]] * 12), boxes[:12, 4:]], dim=1),
        (0.3, 0),
        (0, 0.5),
    ),
    "tiny": lambda boxes: boxes * torch.tensor([1e-12] * 4 + [1]),
    "huge": lambda boxes: boxes * torch.tensor([1e12] * 4 + [1]),
    "tiny_in_huge": lambda boxes: torch.cat(
        [boxes[:20], boxes[20:] * torch.tensor([1, 1, 1e4, 1e4, 1])]
    ),
    "far_off": lambda boxes: boxes + torch.tensor([3e6, -1e6, 0, 0, 0]),
    "many_turns": lambda boxes: boxes * torch.tensor([1, 1, 1, 1, 1e6]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", HARD_SETS)
def test_exact_overlap_is_shapely_s(backend, name, dtype):
    boxes = HARD_SETS[name](random_rotated(40, 25).double()).to(dtype)
    expected = shapely_iou(boxes, boxes)
    assert expected.triu(1).max() > 0.2
    # An angle's rounding moves the end of a long box by a larger share of its thickness.
    tolerance = (2e-6 if dtype == torch.float32 else 1e-11) * (50 if name == "thin" else 1)
    actual = iou(backend, boxes, boxes)
    assert_close(actual, expected, tolerance)
    assert_same(actual.diagonal(), torch.ones(len(boxes), dtype=dtype))
    assert ((actual >= 0) & (actual <= 1)).all()


@pytest.mark.parametrize("name", HARD_SETS)
def test_probiou_is_the_definition_s(backend, name):
    boxes = HARD_SETS[name](random_rotated(40, 25))
    expected = reference.box_iou_rotated(boxes.double(), boxes, overlap="probiou")
    actual = iou(backend, boxes, boxes, "probiou")
    # The root in the Hellinger distance magnifies rounding near an IoU of 1. Its square does not.
    assert_close((1 - actual) ** 2, (1 - expected) ** 2, 1e-4 if name == "thin" else 3e-6)
    assert_same(actual.diagonal(), torch.ones(len(boxes)))


def test_probiou_of_two_squares(backend):
    """Unit variances and centres 2 apart have a Bhattacharyya distance of 1/2."""
    side = math.sqrt(12)
    a, b = torch.tensor([[0, 0, side, side, 0.3]]), torch.tensor([[0, 2, side, side, 1.0]])
    assert iou(backend, a, b, "probiou").item() == pytest.approx(1 - math.sqrt(1 - math.exp(-0.5)))


def test_the_reference_is_shapely_s():
    boxes = torch.cat([make(random_rotated(21).double())[:12] for make in HARD_SETS.values()])
    assert_close(reference.box_iou_rotated(boxes, boxes), shapely_iou(boxes, boxes), 1e-10)


def test_disjoint_boxes_give_exactly_zero(backend):
    a, b = random_rotated(60), random_rotated(70)
    grown = torch.tensor([1, 1, 1.001, 1.001, 1])
    assert not iou(backend, a, b)[shapely_iou(a * grown, b * grown) == 0].any()


def test_the_documented_mapping_from_torchvision(backend):
    if not hasattr(torch.ops.torchvision, "box_iou_rotated"):
        pytest.skip("this torchvision has no rotated IoU")
    theirs = random_rotated(50).double() * torch.tensor([1, 1, 1, 1, 30])
    ours = torch.cat([theirs[:, :4], -theirs[:, 4:].deg2rad()], dim=1)
    expected = torchvision.ops.box_iou(theirs[:20], theirs[20:], fmt="cxcywhr")
    assert_close(iou(backend, ours[:20], ours[20:]), expected, 1e-5)


@overlaps
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (2, 1100), (300, 17), (2100, 130)])
def test_any_shape(backend, overlap, shape):
    a, b = [random_rotated(count, 100).double() for count in shape]
    with threads(3):
        actual = iou(backend, a, b, overlap)
    assert actual.shape == shape
    rows, columns = [torch.arange(count)[torch.randperm(count)[:60]] for count in shape]
    expected = reference.box_iou_rotated(a[rows], b[columns], overlap=overlap)
    assert_close(actual[rows][:, columns], expected, 1e-9)


def test_the_result_is_float64_if_either_argument_is(backend):
    boxes = random_rotated(3)
    assert iou(backend, boxes.half(), boxes.bfloat16()).dtype == torch.float32
    assert iou(backend, boxes.half(), boxes.double()).dtype == torch.float64


@overlaps
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_box_affects_only_itself(backend, overlap, value):
    boxes = torch.tensor([[0, 0, 4, 2, 0.5]]).repeat(7, 1)
    boxes[:5].fill_diagonal_(value)
    expected = torch.full((7, 7), torch.nan)
    expected[5:, 5:] = 1
    assert_same(iou(backend, boxes, boxes, overlap), expected)
    scores = torch.tensor([9, 0, 8, 1, 7, 5, 4.0])
    for threshold in (-1, 0.5):
        kept = pyops.nms_rotated(*backend(boxes, scores), threshold, overlap=overlap)
        assert kept.tolist() == [0, 2, 4, 5, 3, 1]


def test_sides_that_are_zero_or_negative(backend):
    sides = torch.tensor([[4, 2], [0, 2], [0, 0], [-4, 2], [-4, -2.0]])
    boxes = torch.cat([torch.zeros(5, 2), sides, torch.ones(5, 1)], dim=1)
    for overlap, counted in ("exact", [1, 0, 0, 0, 0.0]), ("probiou", [1, 0, 0, 1, 1.0]):
        assert_same(iou(backend, boxes, boxes, overlap), torch.outer(*[torch.tensor(counted)] * 2))


def _kept(backend, boxes, scores, threshold, idxs=None, overlap="exact", greedy=True):
    """From the op's own IoUs, so that no rounding at the threshold needs an excuse."""
    overlapping = iou(backend, boxes, boxes, overlap).double() > threshold
    if idxs is not None:
        overlapping &= idxs[:, None] == idxs
    return suppress(overlapping, scores, greedy)


@given(
    st.integers(0, 600),
    st.sampled_from([None, 3]),
    st.sampled_from([-1, 0, 0.01, 0.25, 0.5, 0.7, 1]),
    st.sampled_from(OVERLAPS),
    st.booleans(),
    st.sampled_from(FLOATS),
    st.none() | st.integers(0, 300),
)
def test_nms_of_any_boxes(backend, count, classes, threshold, overlap, greedy, dtype, max_output):
    torch.manual_seed(count)
    boxes, scores = random_rotated(count, 60).to(dtype), (torch.rand(count) * 99).round().to(dtype)
    idxs = torch.randint(classes, (count,)) if classes else None
    kept = pyops.nms_rotated(
        *backend(boxes, scores),
        threshold,
        idxs=backend(idxs) if classes else None,
        overlap=overlap,
        greedy=greedy,
        max_output=max_output,
    )
    expected = _kept(backend, boxes, scores, threshold, idxs, overlap, greedy)
    assert_same(kept.cpu(), expected[:max_output])


@overlaps
@pytest.mark.parametrize("greedy", [True, False])
def test_nms_is_the_reference_s(backend, overlap, greedy):
    boxes, scores = random_rotated(80, 20).double(), torch.rand(80)
    options = {"overlap": overlap, "greedy": greedy}
    kept = pyops.nms_rotated(*backend(boxes, scores), 0.3, **options)
    assert_same(kept.cpu(), reference.nms_rotated(boxes, scores, 0.3, **options))


@pytest.mark.tiny
@pytest.mark.parametrize(("greedy", "expected"), [(True, [0, 2, 4]), (False, [0])])
def test_a_suppressed_box_suppresses_only_if_not_greedy(backend, greedy, expected):
    boxes = torch.tensor([[x, 0, 2.0, 1, 0] for x in range(5)])
    assert pyops.nms_rotated(*backend(boxes, -boxes[:, 0]), 0.3, greedy=greedy).tolist() == expected


@pytest.mark.parametrize("greedy", [True, False])
def test_more_boxes_than_one_round_takes(backend, greedy):
    """Groups that lie far apart can be checked one at a time."""
    groups, size = 30, 300
    boxes, scores = random_rotated(groups * size).view(groups, size, 5), torch.rand(groups, size)
    boxes[..., 0] += 100 * torch.arange(groups)[:, None]
    with threads(3):
        kept = pyops.nms_rotated(
            *backend(boxes.flatten(0, 1), scores.flatten()), 0.3, greedy=greedy
        )
    kept = kept.cpu()
    assert (scores.flatten()[kept].diff() <= 0).all()
    for group in range(0, groups, 3):
        expected = _kept(backend, boxes[group], scores[group], 0.3, greedy=greedy)
        assert_same(kept[kept // size == group] % size, expected)


@pytest.mark.backends("cpu", "cuda")
def test_30_000_boxes_need_little_memory(backend):
    boxes, scores = backend(random_rotated(30_000, 100), torch.rand(30_000))
    options = {"overlap": "probiou", "greedy": False}
    kept, peak = with_peak_bytes(
        lambda: pyops.nms_rotated(boxes, scores, 0.3, **options), boxes.device
    )
    assert kept[0] == scores.argmax()
    assert peak < 10e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(3, 4)}, r"a must have shape \[K, 5\], got \[3, 4\]"),
        ({"b": torch.zeros(3, 5).long()}, "b must be float32, .* got int64"),
        ({"b": [[0] * 5]}, "b must be a tensor"),
        ({"overlap": "giou"}, "overlap must be 'exact' or 'probiou', got 'giou'"),
    ],
)
def test_wrong_arguments_of_the_iou(change, message):
    with pytest.raises((ValueError, TypeError), match=f"^box_iou_rotated: {message}"):
        pyops.box_iou_rotated(**{"a": torch.zeros(3, 5), "b": torch.zeros(2, 5), **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.zeros(3, 4)}, r"boxes must have shape \[K, 5\], got \[3, 4\]"),
        ({"scores": torch.zeros(2)}, r"scores must have shape \[3\], one for each box, got \[2\]"),
        ({"idxs": [0, 1, 2]}, "idxs must be a tensor"),
        ({"overlap": "giou"}, "overlap must be 'exact' or 'probiou', got 'giou'"),
    ],
)
def test_wrong_arguments_of_nms(change, message):
    right = {"boxes": torch.zeros(3, 5), "scores": torch.zeros(3), "iou_threshold": 0.5}
    with pytest.raises((ValueError, TypeError), match=f"^nms_rotated: {message}"):
        pyops.nms_rotated(**{**right, **change})
