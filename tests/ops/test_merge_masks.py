"""merge_masks against the bids in float64."""

import math

import pytest
import torch

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import FLOATS, assert_same
from tests.ops.mask_oracles import assert_merged, blobs
from tests.ops.test_resize_masks import SIZES, keywords

ACTIVATIONS = ("sigmoid", "identity", "step")


@pytest.mark.tiny
@pytest.mark.parametrize(("index", "sizes"), list(enumerate(SIZES.values())), ids=SIZES)
def test_values(backend, index, sizes):
    masks = torch.randn(2, 3, *sizes[0]).to(FLOATS[index % len(FLOATS)])
    masks, scores = backend(masks, torch.rand(2, 3))
    options = {"threshold": 0.25, "activation": ACTIVATIONS[index % 3], **keywords(sizes)}
    merged = pyops.merge_masks(masks, scores, sizes[1], **options)
    assert assert_merged(merged, masks, scores, sizes[1], **options) > 0.95


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_masks_that_can_win_nothing_in_most_tiles(backend, activation):
    masks, scores = backend(blobs(7, 24, 90, cell=40).double(), torch.rand(7).double() - 0.2)
    with threads(3):
        merged = pyops.merge_masks(masks, scores, (70, 530), activation=activation)
    expected = reference.merge_masks(masks, scores, (70, 530), activation=activation)
    assert_same(tuple(merged), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("logit", [-3.0, 3.0])
def test_the_first_of_equals_wins(backend, activation, logit):
    masks, scores = backend(torch.full((3, 2, 2), logit), torch.ones(3))
    merged = pyops.merge_masks(masks, scores, (5, 7), activation=activation)
    assert merged.won_areas.tolist() == [35, 0, 0]


def test_the_first_of_equals_wins_though_a_later_mask_bids_first(backend):
    masks, scores = backend(torch.tensor([[[-2.0, -2]], [[-2, -1]]]), torch.ones(2))
    assert pyops.merge_masks(masks, scores, (1, 2)).indices.tolist() == [[0, 1]]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_values_that_are_not_finite_rank_as_in_torch(backend, value):
    masks, scores = torch.randn(3, 4, 5, 9), torch.rand(3, 4)
    masks[0, 2, 1], scores[1, 2], scores[2] = value, value, value
    merged = pyops.merge_masks(*backend(masks, scores), (5, 9))
    winners = (scores[..., None, None] * masks.sigmoid()).max(1).indices
    assert_same(merged.indices.cpu(), winners)
    assert_same(merged.inside.cpu(), masks.gather(1, winners[:, None])[:, 0] > 0)


def test_more_masks_than_are_bounded_at_once(backend):
    masks, scores = backend(4 * torch.randn(600, 2, 3) - 9, torch.rand(600))
    assert assert_merged(pyops.merge_masks(masks, scores, (9, 20)), masks, scores, (9, 20)) > 0.95


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("leading", "size"), [((0,), (5, 6)), ((2, 0), (5, 6)), ((0, 2), (5, 6)), ((2,), (0, 6))]
)
def test_empty(backend, leading, size):
    masks, scores = backend(torch.rand(*leading, 3, 3), torch.rand(leading))
    assert_merged(pyops.merge_masks(masks, scores, size), masks, scores, size)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [1.0] * 3}, "scores must be a tensor"),
        ({"scores": torch.ones(2)}, r"scores must have shape \[3\], one per mask, got \[2\]"),
        ({"scores": torch.ones(3).long()}, "scores must be float32, .* got int64"),
        ({"activation": "relu"}, "activation must be .*sigmoid.* got .relu."),
    ],
)
def test_wrong_arguments(change, message):
    arguments = {"masks": torch.ones(3, 4, 4), "scores": torch.ones(3), "image_size": 8, **change}
    with pytest.raises((ValueError, TypeError), match=f"^merge_masks: {message}"):
        pyops.merge_masks(**arguments)
