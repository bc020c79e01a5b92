"""resize_masks and its RLE against torch's steps in float64."""

import math

import pytest
import torch

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import FLOATS, LAYOUTS, assert_same
from tests.ops.mask_oracles import assert_resized, blobs, cut_to_boxes
from tests.ops.samples import random_boxes

#: The masks' size, the image's, and the padded size, input size and offset if there are any.
SIZES = {
    "up": ((9, 14), (70, 150)),
    "down": ((40, 90), (17, 37)),
    "far_down": ((70, 300), (5, 19)),
    "same": ((6, 33), (6, 33)),
    "up_and_down": ((7, 130), (45, 21)),
    "one_cell": ((1, 1), (3, 20)),
    "one_pixel": ((5, 5), (1, 1)),
    "sam_up": ((16, 16), (75, 133), (64, 64), (36, 64)),
    "sam_between": ((16, 32), (37, 70), (64, 128), (64, 121)),
    "sam_down": ((32, 64), (11, 21), (128, 256), (101, 256)),
    "down_then_up": ((50, 140), (67, 41), (9, 11), (7, 10)),
    "a_little_down_then_up": ((20, 40), (50, 90), (14, 29), (14, 25)),
    "twice_down_only": ((12, 20), (30, 44), (9, 44), (7, 44)),
    "twice_across_only": ((12, 20), (30, 44), (30, 15), (30, 13)),
    "letterbox": ((16, 16), (45, 150), (64, 64), (37, 61), (13, 2)),
    "letterbox_of_the_masks": ((20, 24), (70, 131), (20, 24), (12, 23), (4, 1)),
    "letterbox_at_full_size": ((9, 14), (30, 41), (36, 56), (30, 41), (6, 15)),
}


def keywords(sizes):
    return dict(zip(("padded_size", "input_size", "input_offset"), sizes[2:], strict=False))


@pytest.mark.tiny
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_values(backend, sizes):
    for dtype, threshold in zip(FLOATS, (0, 0.3, -0.2, 0), strict=True):
        masks = torch.randn(1, 3, *sizes[0]).to(dtype)
        resized = pyops.resize_masks(backend(masks), sizes[1], threshold, **keywords(sizes))
        assert assert_resized(resized, masks, sizes[1], threshold, **keywords(sizes)) > 0.98


@pytest.mark.tiny
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 127, 128, 129, 130, 131, 132, 257])
def test_rows_that_start_and_end_at_any_byte(backend, width):
    masks = backend(torch.randn(2, 9, width))
    assert_same(pyops.resize_masks(masks, (9, width)), masks > 0)


@pytest.mark.parametrize("options", [{}, {"padded_size": (90, 20), "input_size": (81, 17)}])
@pytest.mark.parametrize("mask_height", [68, 69, 70, 71, 72, 76, 80])
def test_tiles_with_about_as_many_mask_rows_as_a_block_holds(backend, mask_height, options):
    masks = torch.randn(2, mask_height, 11)
    resized = pyops.resize_masks(backend(masks), (16, 37), **options)
    assert assert_resized(resized, masks, (16, 37), **options) > 0.98


@pytest.mark.parametrize("options", [{}, {"padded_size": (280, 20), "input_size": (250, 17)}])
@pytest.mark.parametrize("mask_height", [20, 70])
def test_a_mask_is_resized_alike_alone_and_among_many(backend, mask_height, options):
    """On CUDA, many masks have taller tiles."""
    masks = backend(torch.randn(520, mask_height, 3))
    resized = pyops.resize_masks(masks, (128, 8), **options)
    assert_same(resized[-2:], pyops.resize_masks(masks[-2:], (128, 8), **options))


@pytest.mark.tiny
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_boxes_and_rle(backend, sizes):
    size, options = sizes[1], keywords(sizes)
    masks, boxes = backend(torch.randn(2, 2, *sizes[0]), random_boxes(4, *size).view(2, 2, 4))
    whole = pyops.resize_masks(masks, size, **options)
    cut = pyops.resize_masks(masks, size, boxes=boxes, **options)
    assert_same(cut.cpu(), cut_to_boxes(whole, boxes))
    for images, given in (whole, None), (cut, boxes):
        encoded = pyops.resize_masks_rle(masks, size, boxes=given, **options)
        assert encoded == pyops.encode_rle(images.flatten(0, 1))


def test_the_edges_of_boxes(backend):
    """A box that is empty, inside out, off the image or not finite gives an empty mask."""
    areas = {
        (1, 2, 4, 6): 3 * 4,
        (0.5, 1.5, 4.1, 6.1): 4 * 5,
        (-1e30, -5, 1e30, 1): 144,
        (3, 3, 3, 9): 0,
        (9, 9, 2, 2): 0,
        (200, 0, 300, 9): 0,
        (0, 0, math.inf, 9): 0,
        (math.nan, 0, 9, 9): 0,
    }
    masks, boxes = backend(torch.ones(len(areas), 2, 2), torch.tensor(list(areas)))
    cut = pyops.resize_masks(masks, (10, 144), boxes=boxes)
    assert cut.sum((1, 2)).tolist() == list(areas.values())
    assert pyops.resize_masks_rle(masks, (10, 144), boxes=boxes) == pyops.encode_rle(cut)


def test_rle_of_masks_that_leave_most_tiles_empty(backend):
    masks, size = backend(blobs(4, 48, 90)), (150, 530)
    masks[0], masks[1, 20, 40] = -1, math.nan
    encoded = pyops.resize_masks_rle(masks, size, 0.5)
    assert encoded == pyops.encode_rle(pyops.resize_masks(masks, size, 0.5))


def test_uncompressed_rle(backend):
    masks = backend(torch.tensor([[[1.0, 1, -1], [-1, 1, 1]], [[-1, -1, -1], [-1, -1, -1]]]))
    expected = [{"size": [2, 3], "counts": [0, 1, 1, 2, 1, 1]}, {"size": [2, 3], "counts": [6]}]
    assert pyops.resize_masks_rle(masks, (2, 3), compressed=False) == expected
    assert pyops.encode_rle(masks > 0, compressed=False) == expected


def test_a_call_without_the_later_arguments():
    """Exported programs hold such calls."""
    masks = torch.randn(1, 2, 4, 4)
    assert_same(torch.ops.pyops.resize_masks(masks, 4, 4, 0.0, 4, 4, 4, 4), masks > 0)


def test_two_resizes_are_not_one(backend):
    masks = backend(torch.randn(1, 16, 16))
    twice = pyops.resize_masks(masks, 50, padded_size=24, input_size=24)
    assert (twice != pyops.resize_masks(masks, 50)).float().mean() > 0.02


def test_a_logit_at_the_threshold_is_not_set(backend):
    masks = backend(torch.tensor([[[0.25, 0.5, 0.75]]]))
    assert pyops.resize_masks(masks, (1, 3), 0.5).tolist() == [[[False, False, True]]]
    assert not pyops.resize_masks(masks * 0, 40, padded_size=12, input_size=7).any()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    "sizes",
    [
        ((8, 32), (8, 32)),
        ((8, 32), (32, 64)),
        ((16, 64), (4, 32)),
        ((8, 32), (24, 32), (16, 32), (12, 32)),
        ((16, 64), (16, 32), (4, 16), (4, 16)),
    ],
)
def test_a_value_that_is_not_finite_reaches_only_what_it_has_weight_on(backend, sizes, value):
    """At these scales every weight is exact, so those that are zero are so in both."""
    size, options = sizes[1], keywords(sizes)
    masks = torch.randn(2, *sizes[0], dtype=torch.float64).round() + 1 / 3
    broken = torch.rand(masks.shape) < 0.02
    broken[0, 0, 0] = broken[1, -1, -1] = True
    reached = reference.resize_masks(broken.double(), size, **options)
    expected = reference.resize_masks(masks, size, 0.01, **options).masked_fill(reached, value > 0)
    assert 0 < reached.sum() < reached.numel() / 2
    for dtype in torch.float32, torch.float64:
        given = backend(masks.masked_fill(broken, value).to(dtype))
        assert_same(pyops.resize_masks(given, size, 0.01, **options).cpu(), expected)


@pytest.mark.parametrize("leading", [(6,), (1, 6), (2, 1, 3), (1, 3, 1, 2)])
def test_leading_dimensions(backend, leading):
    masks = backend(torch.randn(2, 3, 5, 6))
    given = LAYOUTS["reversed"](masks.view(*leading, 5, 6)).requires_grad_()
    resized = pyops.resize_masks(given, (9, 11))
    assert_same(resized, pyops.resize_masks(masks, (9, 11)).view(*leading, 9, 11))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "reversed"])
@pytest.mark.parametrize("size", [(301, 403), (71, 403)])
def test_threads_that_share_an_image(backend, size, layout):
    masks, options = (
        backend(torch.randn(1, 3, 150, 170)),
        {"padded_size": (600, 600), "input_size": (450, 600)},
    )
    with threads(7):
        resized = pyops.resize_masks(LAYOUTS[layout](masks), size, **options)
    with threads(1):
        assert_same(resized, pyops.resize_masks(masks, size, **options))


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("leading", "size"), [((0,), (5, 6)), ((2, 0), (5, 6)), ((0, 2, 3), (5, 6)), ((2,), (0, 6))]
)
def test_empty(backend, leading, size):
    masks = backend(torch.rand(*leading, 3, 3))
    resized = pyops.resize_masks(masks, size)
    assert (resized.shape, resized.dtype) == ((*leading, *size), torch.bool)
    assert pyops.resize_masks_rle(masks, size) == pyops.encode_rle(resized.flatten(0, -3))


def test_more_masks_than_a_grid_has_rows(backend):
    masks = backend(torch.randn(66_000, 2, 4))
    assert_same(pyops.resize_masks(masks, (2, 4)), masks > 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": [[0.0]]}, "masks must be a tensor, got"),
        ({"masks": torch.ones(4, 4)}, r"masks must have shape .* got \[4, 4\]"),
        ({"masks": torch.ones(1, 4, 4).bool()}, "masks must be float32, .* got bool"),
        ({"masks": torch.ones(1, 0, 4)}, "masks must have a height and width from 1 to"),
        ({"masks": torch.ones(1).expand(2**16, 2**15, 1, 1)}, "there must be at most 1073741824"),
        ({"image_size": (1, 2, 3)}, r"image_size must be an integer or \(height, width\)"),
        ({"image_size": (-1, 4)}, "image_size must have a height and width from 0 to"),
        ({"image_size": 100_000}, "image_size must have at most 1073741824 pixels"),
        ({"threshold": math.nan}, "threshold must be finite, got nan"),
        ({"padded_size": 8}, "padded_size and input_size must be given together, got 8 and None"),
        ({"input_size": 8}, "padded_size and input_size must be given together, got None and 8"),
        ({"padded_size": 0, "input_size": 0}, "padded_size must have a height and width from 1"),
        ({"padded_size": 8, "input_size": (0, 8)}, "input_size must have a height and width from"),
        ({"padded_size": 8, "input_size": (8, 9)}, "input_size must fit in .* 8 x 8, got 8 x 9"),
        ({"input_offset": 1}, "input_offset needs padded_size and input_size, got 1"),
        (
            {"padded_size": 8, "input_size": (6, 5), "input_offset": (2, 4)},
            r"input_offset must be from \(0, 0\) to \(2, 3\), .* got \(2, 4\)",
        ),
        ({"padded_size": 8, "input_size": 4, "input_offset": -1}, "input_offset must be from"),
    ],
)
def test_wrong_arguments(change, message):
    arguments = {"masks": torch.ones(3, 4, 4), "image_size": 8, **change}
    scores = torch.ones(()).expand(torch.as_tensor(arguments["masks"]).shape[:-2])
    for op, others in {
        "resize_masks": {},
        "resize_masks_rle": {},
        "mask_statistics": {},
        "merge_masks": {"scores": scores},
    }.items():
        with pytest.raises((ValueError, TypeError), match=f"^{op}: {message}"):
            getattr(pyops, op)(**arguments, **others)


@pytest.mark.parametrize("op", ["resize_masks", "resize_masks_rle"])
@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0, 0, 1, 1]] * 3, "boxes must be a tensor"),
        (torch.ones(2, 4), r"boxes must have shape \[3, 4\], one per mask, got \[2, 4\]"),
        (torch.ones(3, 4).long(), "boxes must be float32, .* got int64"),
    ],
)
def test_wrong_boxes(op, boxes, message):
    with pytest.raises((ValueError, TypeError), match=f"^{op}: {message}"):
        getattr(pyops, op)(torch.ones(3, 4, 4), 8, boxes=boxes)
