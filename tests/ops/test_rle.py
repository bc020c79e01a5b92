"""Run-length encoding and mask IoU against pycocotools."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops import reference
from pyops.bench.measure import with_peak_bytes
from tests.helpers import FLOATS, LAYOUTS, assert_same
from tests.ops.samples import random_boxes

layouts = st.sampled_from(list(LAYOUTS.values()))
conventions = st.sampled_from(["detectron2", "torchvision"])


def with_pycocotools(masks):
    encode = pytest.importorskip("pycocotools.mask").encode
    return encode(np.asfortranarray(masks.cpu().bool().byte().permute(1, 2, 0).numpy()))


def decoded(encoded):
    """[N, H, W] bool masks. It needs no peer, so it also runs where pycocotools is missing."""
    masks = []
    for mask in encoded:
        runs, number, shift = [], 0, 0
        for character in mask["counts"]:
            group = character - 48
            number, shift = number | (group & 31) << shift, shift + 5
            if group < 32:
                number -= 1 << shift if group & 16 else 0
                runs.append(number + runs[-2] if len(runs) > 2 else number)
                number = shift = 0
        assert min(runs[1:], default=1) > 0
        values = (torch.arange(len(runs)) % 2).bool().repeat_interleave(torch.tensor(runs))
        masks.append(values.view(mask["size"][::-1]).T)
    return torch.stack(masks)


def blobs(count, height, width):
    """Empty, full, noisy and smooth masks."""
    shares = torch.tensor([0, 1, 0.5, 0.02, 0.98])[torch.arange(count) % 5, None, None]
    masks = torch.rand(count, height, width) < shares
    masks[5:] &= pyops.paste_masks(
        torch.ones(count, 2, 2),
        random_boxes(count, height, width),
        (height, width),
        convention="detectron2",
    )[5:]
    return masks


@pytest.mark.tiny
def test_a_known_string(backend):
    """It holds where pycocotools is missing: runs of 1, 4, 2, 40 and 1."""
    mask = (
        torch.tensor([0, 1, 0, 1, 0])
        .repeat_interleave(torch.tensor([1, 4, 2, 40, 1]))
        .view(16, 3)
        .T
    )
    assert pyops.encode_rle(backend(mask[None].bool())) == [{"size": [3, 16], "counts": b"142T1O"}]


@given(st.integers(0, 9), st.integers(1, 40), st.integers(1, 600), st.booleans(), layouts)
def test_dense_masks(backend, count, height, width, as_bytes, layout):
    torch.manual_seed(count)
    masks = blobs(count, height, width)
    given = (
        masks * torch.randint(1, 256, masks.shape, dtype=torch.uint8)
        if as_bytes
        else masks[:, None]
    )
    assert pyops.encode_rle(layout(backend(given))) == with_pycocotools(masks)


@given(
    st.integers(0, 5),
    st.integers(1, 60),
    st.integers(1, 600),
    st.sampled_from([0.5, 0.1, 0, -1, 2]),
    conventions,
    st.sampled_from(FLOATS),
    layouts,
)
def test_pasting_equals_encoding_the_dense_paste(
    backend, count, height, width, threshold, convention, dtype, layout
):
    torch.manual_seed(count)
    masks, boxes = backend(torch.rand(count, 9, 7).to(dtype), random_boxes(count, height, width))
    boxes[3:4, 0], boxes[4:] = torch.nan, boxes[4:] + 1000
    arguments = layout(masks), boxes, (height, width), threshold
    dense = pyops.paste_masks(*arguments, convention=convention)
    assert pyops.paste_masks_rle(*arguments, convention=convention) == pyops.encode_rle(dense)


@pytest.mark.parametrize("height", [7, 8, 9, 30, 31, 32, 62, 495, 496, 1000])
@pytest.mark.parametrize("width", [31, 32, 65])
def test_edges_on_the_borders_of_tiles_and_bands(backend, height, width):
    masks = blobs(7, height, width)
    assert_same(decoded(pyops.encode_rle(backend(masks))), masks)


@pytest.mark.tiny
def test_more_strips_than_a_warp_has_lanes(backend):
    masks = blobs(7, 3, 2100)
    assert_same(decoded(pyops.encode_rle(backend(masks))), masks)


@pytest.mark.parametrize("threshold", [0.5, 0])
@pytest.mark.parametrize("convention", ["detectron2", "torchvision"])
def test_pasting_tall_boxes(backend, convention, threshold):
    """At a threshold of 0, detectron2's convention sets all that is outside the box too."""
    size = 700, 70
    masks, boxes = torch.randn(4, 28, 9), random_boxes(4, *size)
    boxes[0] = torch.tensor([-3, -9, 75, 720])
    arguments = *backend(masks, boxes), size, threshold
    dense = pyops.paste_masks(*arguments, convention=convention)
    assert_same(decoded(pyops.paste_masks_rle(*arguments, convention=convention)), dense.cpu())


@pytest.mark.parametrize(
    ("width", "runs"), [(8192, 1), (8193, 1), (3000, 3), (3000, 4), (5, 4)], ids=str
)
def test_more_edges_than_are_first_fetched_or_have_room(backend, width, runs):
    masks = torch.zeros(1, 9, width, dtype=torch.bool)
    masks[:, 1 : 2 * runs : 2] = True
    assert_same(decoded(pyops.encode_rle(backend(masks))), masks)


@pytest.mark.backends("cpu", "cuda")
def test_more_masks_than_a_grid_has_rows(backend):
    count, size = 66_000, (4, 5)
    masks, boxes = backend(torch.rand(count, 4, 4), random_boxes(count, *size))
    dense = pyops.paste_masks(masks, boxes, size, convention="detectron2")
    encoded = pyops.paste_masks_rle(masks, boxes, size, convention="detectron2")
    assert encoded == pyops.encode_rle(dense)
    assert_same(decoded(encoded[-500:]), dense[-500:].cpu())


@pytest.mark.tiny
def test_runs_of_millions_and_no_dense_mask(backend):
    masks, boxes = backend(
        torch.rand(2, 1, 28, 28), torch.tensor([[2900, 2950, 3000, 3000], [5, 5, 60, 70.0]])
    )

    def paste(function):
        return function(masks, boxes, (3000, 3000), convention="torchvision")

    encoded, peak = with_peak_bytes(lambda: paste(pyops.paste_masks_rle), masks.device)
    assert peak < 1e6
    assert encoded == with_pycocotools(paste(pyops.paste_masks))


@pytest.mark.parametrize("size", [(0, 4), (4, 0)])
def test_masks_without_pixels(backend, size):
    masks = backend(torch.zeros(1, *size, dtype=torch.bool))
    assert pyops.encode_rle(masks) == [{"size": list(size), "counts": b"0"}]
    assert pyops.mask_iou(masks, masks).tolist() == [[0]]


@pytest.mark.tiny
@given(st.integers(0, 9), st.integers(0, 9), st.integers(1, 40), st.integers(1, 300), layouts)
def test_iou_of_dense_and_encoded_masks(backend, rows, columns, height, width, layout):
    torch.manual_seed(rows)
    a, b = blobs(rows, height, width), blobs(columns, height, width).byte() * 255
    expected = reference.mask_iou(a, b)
    assert_same(pyops.mask_iou(layout(backend(a)), backend(b[:, None])).cpu(), expected)
    assert_same(pyops.mask_iou(pyops.encode_rle(a), backend(b)), expected)


def test_iou_is_pycocotools_for_every_form_of_counts():
    masks = blobs(10, 30, 20)
    encoded = with_pycocotools(masks)
    expected = torch.from_numpy(
        pytest.importorskip("pycocotools.mask").iou(encoded, encoded, [0] * 10)
    ).float()
    as_text = [{**mask, "counts": mask["counts"].decode()} for mask in encoded]
    assert_same(pyops.mask_iou(encoded, as_text), expected)
    assert_same(pyops.mask_iou([{"size": [30, 20], "counts": [0, 600]}], encoded), expected[1:2])


@given(
    st.binary(max_size=30)
    | st.text("0123456789PQRST`oO", max_size=30)
    | st.lists(st.integers(-(2**61), 2**61), max_size=4)
)
def test_broken_counts_are_refused(counts):
    with pytest.raises(ValueError, match=r"counts of b\[0\] must be runs of 99991 pixels"):
        pyops.mask_iou([], [{"size": [1, 99991], "counts": counts}])


MASKS, BOXES = torch.zeros(1, 4, 4, dtype=torch.bool), torch.zeros(1, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: pyops.encode_rle(MASKS.float()),
            "encode_rle: masks must be bool or uint8, got float32",
        ),
        (lambda: pyops.encode_rle(MASKS[0]), r"encode_rle: masks must have shape \[N, H, W\]"),
        (
            lambda: pyops.paste_masks_rle(MASKS.float(), BOXES, 4, None, convention="torchvision"),
            "threshold must be a number",
        ),
        (
            lambda: pyops.paste_masks_rle(MASKS.float(), BOXES, -4, convention="torchvision"),
            "image_size must have a height",
        ),
        (
            lambda: pyops.paste_masks_rle(MASKS.float(), BOXES, 2**15, convention="torchvision"),
            "image_size must have at most",
        ),
        (lambda: pyops.mask_iou(MASKS, MASKS[:, :2]), "a and b must have one height and width"),
        (
            lambda: pyops.mask_iou(MASKS, [{"size": [2, 8], "counts": [16]}]),
            "must have one height and width",
        ),
        (lambda: pyops.mask_iou(MASKS, [[[0, 0, 1, 1, 2, 0]]]), r"b\[0\] must be an RLE dict"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
