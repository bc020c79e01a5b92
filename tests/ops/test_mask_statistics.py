"""mask_statistics against the masks that resize_masks gives, and against float64."""

import math

import pytest
import torch

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import FLOATS, assert_same
from tests.ops.mask_oracles import assert_measured, blobs
from tests.ops.test_resize_masks import SIZES, keywords


@pytest.mark.tiny
@pytest.mark.parametrize(("index", "sizes"), list(enumerate(SIZES.values())), ids=SIZES)
def test_values(backend, index, sizes):
    masks = backend(torch.randn(1, 2, *sizes[0]).to(FLOATS[index % len(FLOATS)]))
    options = {"threshold": 0.25, "stability_offset": 0.5, **keywords(sizes)}
    assert_measured(pyops.mask_statistics(masks, sizes[1], **options), masks, sizes[1], **options)


def test_masks_that_leave_most_tiles_empty(backend):
    masks, size = backend(blobs(5, 48, 90).double()), (150, 530)
    masks[0], masks[1] = -2, -0.5  # Empty at every threshold, and at all but the lowest.
    with threads(3):
        found = pyops.mask_statistics(masks, size)
    torch.testing.assert_close(tuple(found), reference.mask_statistics(masks, size))
    assert [result[:2].count_nonzero() for result in found] == [0] * 4
    with threads(1):
        assert_same(pyops.mask_statistics(masks, size), found)


def test_one_value_that_is_not_finite_in_an_empty_mask(backend):
    masks = backend(torch.full((3, 8, 32), -5.0))
    masks[:, 3, 20] = torch.tensor([math.inf, math.nan, -math.inf])
    found = pyops.mask_statistics(masks, (16, 64))
    assert found.areas.tolist() == [16, 0, 0]
    assert found.boxes[0].tolist() == [39, 5, 42, 8]
    assert found.mean_scores.tolist() == found.stability.tolist() == [1, 0, 0]


@pytest.mark.tiny
@pytest.mark.parametrize(("leading", "size"), [((0,), (5, 6)), ((2, 0), (5, 6)), ((2,), (0, 6))])
def test_empty(backend, leading, size):
    found = pyops.mask_statistics(backend(torch.rand(*leading, 3, 3)), size)
    assert [result.shape for result in found] == [leading, (*leading, 4), leading, leading]
    assert not any(result.any() for result in found)


def test_many_masks(backend):
    """On CUDA, a block then takes several."""
    masks = backend(torch.randn(1_101, 2, 4) - 3)
    assert_measured(pyops.mask_statistics(masks, (2, 4)), masks, (2, 4))
    assert pyops.resize_masks_rle(masks, (2, 4)) == pyops.encode_rle(masks > 0)


@pytest.mark.parametrize("offset", [-1, math.nan, math.inf])
def test_wrong_stability_offset(offset):
    with pytest.raises(ValueError, match=r"^mask_statistics: stability_offset must be finite and"):
        pyops.mask_statistics(torch.ones(1, 4, 4), 8, stability_offset=offset)
