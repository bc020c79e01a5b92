"""RoIPool against torchvision's."""

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops.bench.measure import threads
from tests.helpers import FLOATS, LAYOUTS, assert_matches, assert_same, with_gradient
from tests.ops.samples import random_boxes

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def assert_as_torchvision(backend, input, boxes, bins, scale, layout, **options):
    wide = torch.promote_types(input.dtype, torch.float32)
    expected = with_gradient(
        lambda x: torchvision.ops.roi_pool(x, boxes.to(wide), bins, scale), input.to(wide)
    )
    actual = with_gradient(
        lambda x: pyops.roi_pool(x, backend(boxes), bins, scale, **options),
        LAYOUTS[layout](backend(input)),
    )
    assert_same(actual[0].cpu().to(wide), expected[0])
    assert_matches(actual[1], expected[1])
    return actual[0]


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 20), st.integers(1, 50)),
    st.integers(0, 40),
    st.tuples(st.integers(1, 8), st.integers(1, 8)),
    st.sampled_from([1, 0.5, 0.3]),
    st.booleans(),
    st.sampled_from(FLOATS),
    st.sampled_from(list(LAYOUTS)),
)
def test_any_shape(backend, shape, count, bins, scale, ties, dtype, layout):
    torch.manual_seed(count)
    input, boxes = (
        torch.randn(shape),
        random_boxes(count, shape[2] / scale, shape[3] / scale, shape[0]),
    )
    if ties:  # Equal pixels, corners at halves, and inverted boxes.
        input, boxes[:, 1:] = input.round(), (boxes[:, 1:] + torch.randn(count, 4)).round()
    assert_as_torchvision(backend, input.to(dtype), boxes, bins, scale, layout)


@pytest.mark.tiny
@both_layouts
def test_many_bins_and_a_channels_last_result(backend, layout):
    input, boxes = torch.randn(1, 3, 12, 150), random_boxes(5, 12, 150, 1)
    pooled = assert_as_torchvision(
        backend, input, boxes, (2, 70), 1, layout, memory_format=torch.channels_last
    )
    assert pooled.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("channels", "layout", "dtype"),
    [(32, "contiguous", torch.float32), (18, "spread", torch.float16)],
)
def test_an_output_much_larger_than_the_map(backend, channels, layout, dtype):
    """On CUDA the map is first packed into slabs, of which the last may be short."""
    input = (3 * torch.randn(2, channels, 9, 11)).round().to(dtype)
    boxes = random_boxes(2**20 // (channels * 100) + 1, 9, 11, 2)
    assert_as_torchvision(backend, input, boxes, 10, 1, layout)


@both_layouts
@pytest.mark.parametrize("channels", [1, 2, 3, 8, 20])
@pytest.mark.parametrize("bins", [1, (3, 5)])
def test_many_boxes_with_large_bins_and_ties(backend, channels, bins, layout):
    input, boxes = torch.randn(2, channels, 19, 37).round(), random_boxes(150, 19, 37, 2)
    assert_as_torchvision(backend, input, boxes, bins, 1, layout, memory_format=torch.channels_last)


@both_layouts
def test_few_boxes_on_a_map_of_many_tiles(backend, layout):
    input, boxes = torch.randn(2, 33, 61, 90), random_boxes(9, 61, 90, 2)
    assert_as_torchvision(backend, input, boxes, 7, 1, layout)


def test_bins_that_end_at_every_pixel_get_their_gradients(backend):
    """On a rising map each maximum is its bin's last pixel, and on a falling one its first."""
    ramp = torch.arange(2 * 70.0).view(2, 70)
    boxes = [[0, start, 0, end, 1] for start in (-1000, -3, 0, 7) for end in range(7, 70, 2)]
    input = torch.stack([ramp, -ramp])[None]
    for bins in (3, 7, 13):
        assert_as_torchvision(
            backend, input, torch.tensor(boxes).float(), (1, bins), 1, "contiguous"
        )


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("channels", [1, 40])
def test_any_thread_count(backend, channels):
    with threads(7):
        assert_as_torchvision(
            backend,
            torch.randn(2, channels, 60, 70),
            random_boxes(300, 60, 70, 2),
            7,
            1,
            "contiguous",
        )


@both_layouts
@pytest.mark.parametrize(
    ("shape", "count"), [((0, 4, 5, 5), 0), ((2, 0, 5, 5), 3), ((2, 4, 0, 5), 3), ((2, 4, 5, 0), 3)]
)
def test_empty(backend, shape, count, layout):
    input, boxes = backend(torch.randn(shape), random_boxes(count, 5, 5, 2))
    results = with_gradient(lambda x: pyops.roi_pool(x, boxes, 2), LAYOUTS[layout](input))
    assert_same(results, (input.new_zeros(count, shape[1], 2, 2), torch.zeros_like(input)))


@pytest.mark.tiny
@both_layouts
def test_wrong_non_finite_and_huge_boxes(backend, layout):
    input = LAYOUTS[layout](backend(torch.ones(1, 4, 8, 8)))
    rows = [
        [0, 0, 0, 4, 4],
        [1e8, 0, 0, 4, 4],
        [0, torch.nan, 0, 4, 4],
        [0, 0, 0, 4, torch.inf],
        [0, 0, 0, 3e38, 3e38],
    ]
    with backend.raises_wrong_value(r"^roi_pool: the batch index in boxes row 1 .* got 100000000"):
        pyops.roi_pool(input, backend(torch.tensor(rows)), 1)
    boxes = backend(torch.tensor([rows[0], *rows[2:]]))
    pooled, gradient = with_gradient(
        lambda x: pyops.roi_pool(x, boxes, 1), input, torch.ones(4, 4, 1, 1)
    )
    assert_same(pooled[:, 0].flatten().cpu(), torch.tensor([1, torch.nan, torch.nan, 1]))
    assert gradient.sum() == gradient[0, :, 0, 0].sum() == 8


def test_nan_is_passed_over_and_minus_infinity_is_kept(backend):
    input = backend(torch.tensor([[[[torch.nan, 2]], [[-torch.inf, -torch.inf]]]]))
    pooled = pyops.roi_pool(input, [backend(torch.tensor([[0, 0, 1, 0.0]]))], 1)
    assert pooled.flatten().tolist() == [2, -torch.inf]


def test_backward_checks_the_sources_that_it_is_given(backend):
    grad, boxes = backend(torch.ones(1, 4, 1, 1), torch.tensor([[0, 0, 0, 3, 3.0]]))
    sources = backend(torch.tensor([[[[5, 16, 2**31 - 1, -(2**31)]]]], dtype=torch.int32))
    gradient = torch.ops.pyops.roi_pool_backward(grad, sources, boxes, 1, 4, 4, 1.0, False)
    assert gradient.nonzero().tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.zeros(2, 4, 4)}, r"input must have shape \[N, C, H, W\]"),
        ({"boxes": torch.zeros(3, 4)}, r"boxes must have shape \[K, 5\], got \[3, 4\]"),
        ({"output_size": 0}, "output_size must have a height and width from 1"),
        ({"spatial_scale": -1}, "spatial_scale must be positive and finite, got -1"),
    ],
)
def test_wrong_arguments(change, message):
    right = {"input": torch.zeros(1, 2, 4, 4), "boxes": torch.zeros(3, 5), "output_size": 2}
    with pytest.raises(ValueError, match=f"^roi_pool: {message}"):
        pyops.roi_pool(**{**right, **change})
