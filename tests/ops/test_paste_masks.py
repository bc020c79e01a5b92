"""Mask paste, against torchvision and the float64 reference."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection.roi_heads import paste_masks_in_image

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import FLOATS, assert_matches, assert_same, with_gradient
from tests.ops.samples import random_boxes

CONVENTIONS = ["detectron2", "torchvision"]
both_conventions = pytest.mark.parametrize("convention", CONVENTIONS)


def check(backend, masks, boxes, size, convention, threshold=0.5):
    def paste(masks, threshold=None):
        return pyops.paste_masks(masks, backend(boxes), size, threshold, convention=convention)

    actual = with_gradient(paste, backend(masks))
    expected = with_gradient(
        lambda x: reference.paste_masks(x, boxes, size, None, convention=convention), masks.double()
    )
    assert_matches(actual[0], expected[0])
    assert_matches(actual[1], expected[1])
    clear = (expected[0] - threshold).abs() > 1e-5
    assert_same(paste(backend(masks), threshold).cpu() & clear, (expected[0] > threshold) & clear)
    return actual


@pytest.mark.parametrize("size", [(60, 83), (200, 150)])
@pytest.mark.parametrize("mask_shape", [(28, 28), (7, 12)])
def test_against_torchvision(backend, size, mask_shape):
    masks, boxes = torch.rand(9, 1, *mask_shape), random_boxes(9, *size)
    pasted = pyops.paste_masks(*backend(masks, boxes), size, None, convention="torchvision")
    assert_matches(pasted, paste_masks_in_image(masks, boxes, size)[:, 0])


@pytest.mark.tiny
@both_conventions
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_types(backend, dtype, convention):
    boxes = random_boxes(4, 37, 53).to(torch.promote_types(dtype, torch.float32))
    pasted, _ = check(backend, torch.rand(4, 9, 9).to(dtype), boxes, (37, 53), convention)
    assert pasted.dtype == dtype


@given(st.data())
def test_any_shape(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    count, size = draw(st.integers(1, 4)), (draw(st.integers(1, 50)), draw(st.integers(1, 70)))
    masks = torch.rand(count, draw(st.integers(1, 14)), draw(st.integers(1, 14))).double()
    boxes = random_boxes(count, *size).double()
    boxes += torch.randn(count, 4) * draw(st.sampled_from([0, 2, 60]))
    threshold = draw(st.sampled_from([0.5, 0.05, 0.9, -1.0, 2.0]))
    check(backend, masks, boxes, size, draw(st.sampled_from(CONVENTIONS)), threshold)


@both_conventions
@pytest.mark.parametrize("size", [(3, 4096), (3, 4097), (2, 9001), (4200, 3), (130, 67)], ids=str)
def test_images_that_several_blocks_share(backend, size, convention):
    """One box covers the image, so it crosses every border between blocks."""
    boxes = random_boxes(3, *size).double()
    boxes[0] = torch.tensor([-1.3, -0.6, size[1] + 0.7, size[0] + 1.2])
    check(backend, torch.rand(3, 40, 6).double(), boxes, size, convention)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_box_sides_at_every_place_in_a_vector(backend, dtype):
    """A box as large as its mask copies it."""
    masks = (torch.randint(1, 9, (18, 5, 33)) / 8).to(dtype)
    boxes = torch.tensor([[x, 1.0, x + 33, 6] for x in range(18)])
    expected = torch.zeros(18, 7, 50, dtype=dtype)
    for x, mask in enumerate(masks):
        expected[x, 1:6, x : x + 33] = mask
    for threshold, wanted in (None, expected), (0.5, expected >= 0.5):
        pasted = pyops.paste_masks(
            *backend(masks, boxes), (7, 50), threshold, convention="detectron2"
        )
        assert_same(pasted.cpu(), wanted)


@pytest.mark.backends("cpu", "cuda", "cpu_sanitized")
@both_conventions
def test_a_detectors_size_at_any_thread_count(backend, convention):
    masks, boxes = torch.rand(3, 28, 28).double(), random_boxes(3, 800, 1333).double()
    with threads(1):
        expected = check(backend, masks, boxes, (800, 1333), convention)
    with threads(7):
        assert_same(check(backend, masks, boxes, (800, 1333), convention), expected)


@pytest.mark.parametrize(("convention", "is_set"), [("detectron2", True), ("torchvision", False)])
def test_a_probability_equal_to_the_threshold(backend, convention, is_set):
    masks, boxes = backend(torch.full((1, 4, 4), 0.5), torch.tensor([[0, 0, 16, 16.0]]))
    assert pyops.paste_masks(masks, boxes, 16, convention=convention)[0, 8, 8].item() is is_set


def test_cropping_and_pasting_gives_the_shape_back(backend):
    y, x = torch.meshgrid(torch.arange(90), torch.arange(120), indexing="ij")
    disc, box = backend(
        (x - 60) ** 2 + (y - 40) ** 2 < 900, torch.tensor([[28.3, 8.6, 92.1, 72.4]])
    )
    cropped = pyops.roi_align(disc[None, None], [box], 28, aligned=True)
    pasted = pyops.paste_masks(cropped, box, disc.shape, convention="detectron2")[0]
    assert (pasted & disc).sum() / (pasted | disc).sum() > 0.985


@pytest.mark.tiny
@both_conventions
def test_boxes_that_give_an_empty_mask(backend, convention):
    boxes = torch.tensor(
        [
            [40, 40, 60, 60],
            [-30, 4, -9, 9],
            [20, 20, 5, 5],
            [math.nan, 0, 9, 9],
            [0, 0, 9, math.inf],
            [-math.inf, 0, math.inf, 9],
            [2e38, 2e38, 3e38, 3e38],
            [4, 4, 20, 20],
        ]
    )
    masks, boxes = backend(torch.ones(8, 5, 5), boxes)
    pasted = pyops.paste_masks(masks, boxes, 32, convention=convention)
    assert pasted.flatten(1).any(1).tolist() == [False] * 7 + [True]
    soft, gradient = with_gradient(
        lambda x: pyops.paste_masks(x, boxes, 32, None, convention=convention), masks
    )
    assert not soft[:7].any()
    assert not gradient[:7].any()


@both_conventions
def test_a_huge_box_shows_the_middle_of_its_mask(backend, convention):
    masks = torch.zeros(1, 5, 5)
    masks[0, 2, 2] = 1
    masks, boxes = backend(masks, torch.tensor([[-1e12, -1e12, 1e12, 1e12]]))
    assert pyops.paste_masks(masks, boxes, 20, 0.99, convention=convention).all()


@pytest.mark.tiny
@pytest.mark.parametrize(("count", "size"), [(0, (5, 6)), (2, (0, 6)), (2, (5, 0))])
def test_empty(backend, count, size):
    masks, boxes = backend(torch.rand(count, 3, 3), random_boxes(count, 5, 6))
    pasted, gradient = with_gradient(
        lambda x: pyops.paste_masks(x, boxes, size, None, convention="detectron2"), masks
    )
    assert pasted.shape == (count, *size)
    assert_same(gradient, torch.zeros_like(masks))


@pytest.mark.backends("cpu", "cuda")
def test_more_masks_than_a_grid_has_rows(backend):
    count, size = 70_000, (4, 5)
    masks, boxes = backend(torch.rand(count, 4, 4), random_boxes(count, *size))
    pasted = pyops.paste_masks(masks, boxes, size, convention="detectron2")
    assert_same(
        pasted[-9:], pyops.paste_masks(masks[-9:], boxes[-9:], size, convention="detectron2")
    )


MASKS, BOXES = torch.ones(3, 4, 4), torch.zeros(3, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": torch.ones(3, 2, 4, 4)}, r"masks must have shape .* got \[3, 2, 4, 4\]"),
        ({"masks": MASKS.bool()}, "masks must be float32, .* got bool"),
        ({"masks": MASKS[:, :0]}, "masks must have a height and width from 1 to"),
        ({"boxes": BOXES[:2]}, r"boxes must have shape \[3, 4\], one per mask, got \[2, 4\]"),
        ({"image_size": (-1, 4)}, "image_size must have a height and width from 0 to"),
        ({"image_size": 100_000}, "image_size must have at most 1073741824 pixels"),
        ({"threshold": math.nan}, "threshold must be finite, got nan"),
        ({"convention": "mmdet"}, "convention must be 'detectron2' or 'torchvision', got 'mmdet'"),
    ],
)
def test_wrong_arguments(change, message):
    right = {"masks": MASKS, "boxes": BOXES, "image_size": 8, "convention": "detectron2"}
    with pytest.raises((ValueError, TypeError), match=f"^paste_masks: {message}"):
        pyops.paste_masks(**{**right, **change})


def test_a_nan_reaches_only_what_it_has_weight_on(backend):
    upstream = torch.ones(1, 3, 3)
    upstream[0, 1, 1] = torch.nan
    masks, boxes = backend(upstream, torch.tensor([[0.0, 0, 3, 3]]))
    pasted, gradient = with_gradient(
        lambda x: pyops.paste_masks(x, boxes, 3, None, convention="detectron2"), masks, upstream
    )
    assert_same((pasted.cpu(), gradient.cpu()), (upstream, upstream))
