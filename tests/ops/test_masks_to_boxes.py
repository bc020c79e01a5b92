"""`masks_to_boxes` gives torchvision's boxes, for masks of any type and layout."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import FLOATS, INTEGERS, LAYOUTS, assert_same


@given(
    st.tuples(st.integers(1, 5), st.integers(1, 70), st.sampled_from([1, 3, 16, 28, 64, 65, 200])),
    st.sampled_from([0, 0.001, 0.02, 1]),
    st.sampled_from([torch.bool, torch.bool, *FLOATS, *INTEGERS]),
    st.sampled_from(list(LAYOUTS)),
)
def test_any_masks(backend, shape, density, dtype, layout):
    torch.manual_seed(sum(shape))
    masks = torch.rand(shape) < density
    masks[0, : shape[1] // 2] = False
    expected = reference.masks_to_boxes(masks)
    assert_same(pyops.masks_to_boxes(LAYOUTS[layout](backend(masks.to(dtype)))).cpu(), expected)
    used = masks.flatten(1).any(1)  # Older releases of torchvision refuse an empty mask.
    assert_same(torchvision.ops.masks_to_boxes(masks[used]), expected[used])
    assert not expected[~used].any()


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64], ids=str)
def test_each_single_pixel(backend, dtype):
    masks = torch.eye(3 * 67, dtype=dtype).view(-1, 3, 67)
    positions = [[x, y, x, y] for y in range(3) for x in range(67)]
    assert pyops.masks_to_boxes(backend(masks)).tolist() == positions


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_float_is_set_unless_it_is_zero(backend, dtype):
    limits = torch.finfo(dtype)
    masks = -torch.zeros(4, 2, 130, dtype=dtype)
    values = [torch.nan, -1, limits.smallest_normal * limits.eps]
    masks[:3, 1, 70] = torch.tensor(values, dtype=dtype)
    assert pyops.masks_to_boxes(backend(masks)).tolist() == [[70, 1, 70, 1]] * 3 + [[0] * 4]


def test_the_lowest_integer_is_set(backend):
    masks = torch.tensor([[[0, -(2**31)]]], dtype=torch.int32)
    assert pyops.masks_to_boxes(backend(masks)).tolist() == [[1, 0, 1, 0]]


def test_a_mask_of_several_tasks(backend):
    masks = torch.zeros(2, 1, 900, 1001, dtype=torch.bool)
    masks[1, 0, [5, 400, 600, 898], [500, 1000, 3, 500]] = True
    with threads(3):
        assert pyops.masks_to_boxes(backend(masks)).tolist() == [[0] * 4, [3, 5, 1000, 898]]


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_no_pixels(backend, shape):
    assert_same(pyops.masks_to_boxes(backend(torch.zeros(shape))).cpu(), torch.zeros(shape[0], 4))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (torch.zeros(4, 5), r"masks must have shape \[N, H, W\] or \[N, 1, H, W\], got \[4, 5\]"),
        (torch.zeros(1, 4, 5, dtype=torch.complex64), "masks must be of a floating or integer"),
        ([[[1]]], "masks must be a tensor"),
    ],
)
def test_wrong_arguments(masks, message):
    with pytest.raises((ValueError, TypeError), match=f"^masks_to_boxes: {message}"):
        pyops.masks_to_boxes(masks)
