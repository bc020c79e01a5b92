"""Soft-argmax, Keypoint R-CNN's decoding and CenterNet's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection import roi_heads

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import FLOATS, LAYOUTS, assert_matches, assert_same, with_gradient
from tests.ops.oracles import assert_peaks
from tests.ops.samples import random_boxes

layouts, sides = st.sampled_from(list(LAYOUTS.values())), st.integers(1, 40)


@given(
    st.integers(0, 2),
    st.integers(0, 18),
    sides,
    sides,
    st.sampled_from([0.1, 1, 7]),
    st.sampled_from(FLOATS),
    layouts,
)
def test_soft_argmax(backend, images, count, height, width, temperature, dtype, layout):
    torch.manual_seed(0)
    maps = torch.randn(images, count, height, width).to(dtype)
    actual = with_gradient(lambda x: pyops.soft_argmax(x, temperature), layout(backend(maps)))
    expected = with_gradient(lambda x: reference.soft_argmax(x, temperature), maps.double())
    assert_matches(actual[0], expected[0])
    assert_matches(actual[1], expected[1], 5)


def test_soft_argmax_of_huge_masked_and_nan_logits(backend):
    maps = torch.randn(1, 4, 12, 20)
    maps[0, 0] += 1e4
    maps[0, 1, :9], maps[0, 2], maps[0, 3, 5, 5] = -torch.inf, -torch.inf, torch.nan
    actual = with_gradient(pyops.soft_argmax, backend(maps))
    expected = with_gradient(reference.soft_argmax, maps.double())
    assert_matches(actual[0], expected[0])
    assert_matches(actual[1], expected[1])


@given(st.integers(2, 20), st.integers(2, 20), st.integers(2, 120), layouts)
def test_keypoints_are_torchvisions(backend, height, width, image, layout):
    torch.manual_seed(0)
    maps, rois = torch.randn(2, 3, height, width).double(), random_boxes(2, image, image)
    actual = pyops.heatmaps_to_keypoints(layout(backend(maps)), backend(rois))
    torch.testing.assert_close(
        [t.cpu().float() for t in actual], list(roi_heads.heatmaps_to_keypoints(maps, rois))
    )


@pytest.mark.tiny
def test_keypoints_at_full_size_in_float32(backend):
    maps = torch.randn(3, 2, 56, 56)
    rois = torch.tensor([[10.5, 20.25, 130, 300], [5, 5, 25.5, 12], [9, 9, 3, 3]])
    actual = pyops.heatmaps_to_keypoints(*backend(maps, rois))
    torch.testing.assert_close(
        [t.cpu() for t in actual],
        list(roi_heads.heatmaps_to_keypoints(maps, rois)),
        rtol=1e-4,
        atol=1e-4,
    )


def test_a_flat_map_gives_its_boxs_first_pixel(backend):
    maps, rois = backend(torch.full((1, 1, 7, 7), -0.3), torch.tensor([[10, 20, 70, 320.0]]))
    points, scores = pyops.heatmaps_to_keypoints(maps, rois)
    assert points.tolist() == [[[10.5, 20.5, 1]]]
    assert_same(scores, maps[:, :, 0, 0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_box_affects_only_itself(backend, value):
    maps, rois = backend(torch.randn(5, 2, 6, 6), random_boxes(5, 30, 30))
    rois[:4].fill_diagonal_(value)
    points, scores = pyops.heatmaps_to_keypoints(maps, rois)
    assert_same(points[:4], points.new_tensor([torch.nan, torch.nan, 0]).expand(4, 2, 3))
    assert scores[:4].isnan().all()
    assert_same((points[4:], scores[4:]), pyops.heatmaps_to_keypoints(maps[4:], rois[4:]))


@pytest.mark.parametrize("box", [[0, 0, 16385, 1], [0, 0, 1, 1e30], [-3e38, 0, 3e38, 1]])
def test_a_box_that_is_too_large(backend, box):
    maps, rois = backend(torch.randn(2, 1, 4, 4), torch.tensor([[0, 0, 16384, 1.0], box]))
    with backend.raises_wrong_value(r"^heatmaps_to_keypoints: each side of rois row 1 .* 16384\]"):
        assert pyops.heatmaps_to_keypoints(maps, rois)[1].isnan().tolist() == [[False], [True]]


def test_no_people(backend):
    points, scores = pyops.heatmaps_to_keypoints(
        *backend(torch.zeros(0, 17, 56, 56), torch.zeros(0, 4))
    )
    assert (points.shape, scores.shape) == ((0, 17, 3), (0, 17))


@given(
    st.integers(0, 2),
    st.integers(0, 5),
    sides,
    sides,
    st.integers(0, 50),
    st.booleans(),
    st.sampled_from(FLOATS),
    layouts,
)
def test_peaks(backend, images, count, height, width, k, ties, dtype, layout):
    torch.manual_seed(0)
    maps = torch.randn(images, count, height, width).to(dtype)
    maps = maps.round() if ties else maps
    for value in (torch.nan, torch.inf, -torch.inf):
        maps[torch.rand(maps.shape) < 0.005] = value
    assert_peaks(pyops.heatmap_peaks(layout(backend(maps)), k), maps, k)


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("kind", "k"), [("noise", 100), ("noise", 1024), ("flat", 9), ("rising", 30)]
)
def test_peaks_of_many_segments(backend, kind, k):
    maps = torch.zeros(1, 5, 64, 64) if kind == "flat" else torch.rand(1, 5, 64, 64)
    if kind == "rising":  # Every new peak beats all before it.
        maps[0, :, ::2, ::2] = 2 + torch.arange(5 * 32 * 32).view(5, 32, 32)
    with threads(3):
        assert_peaks(pyops.heatmap_peaks(backend(maps), k), maps, k)


@pytest.mark.parametrize("k", [1, 2, 33, 128, 129, 512, 513, 1024])
@pytest.mark.parametrize("kind", ["noise", "plateaus", "one_corner"])
def test_peaks_at_the_sizes_of_the_sorting_networks(backend, kind, k):
    maps = torch.rand(1, 9, 83, 101)
    if kind == "plateaus":
        maps = (maps[..., :1] * 3).floor().expand_as(maps).contiguous()
    if kind == "one_corner":  # The best peaks are all neighbours.
        maps[0, -1, -50:, -70:] += 1
    layout = LAYOUTS["channels_last" if k % 2 else "contiguous"]
    assert_peaks(pyops.heatmap_peaks(layout(backend(maps)), k), maps, k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_peaks_keep_the_sign_of_a_zero(backend, dtype):
    maps = torch.zeros(1, 1, 9, 40, dtype=dtype).copysign(torch.randn(9, 40))
    scores = pyops.heatmap_peaks(backend(maps), 360)[1]
    assert_same(scores.cpu().signbit(), maps.flatten(1).signbit())


@pytest.mark.backends("cpu", "cuda")
def test_peaks_of_more_images_than_a_grid_has_rows(backend):
    maps = torch.rand(2**16 + 1, 1, 1, 2)
    assert_same(pyops.heatmap_peaks(backend(maps), 1)[1].cpu(), maps.amax((2, 3)))


MAPS = torch.zeros(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (pyops.soft_argmax, 0, "temperature must be from 1e-30 to 1e30, got 0"),
        (pyops.soft_argmax, torch.ones(()), "temperature must be a number, got a tensor"),
        (pyops.heatmaps_to_keypoints, torch.zeros(2, 4), r"rois must have shape \[1, 4\]"),
        (pyops.heatmap_peaks, -1, "k must be from 0 to 1024, got -1"),
        (pyops.heatmap_peaks, 1025, "k must be from 0 to 1024, got 1025"),
    ],
)
def test_wrong_arguments(function, argument, message):
    with pytest.raises((ValueError, TypeError), match=f"^{function.__name__}: {message}"):
        function(MAPS, argument)
