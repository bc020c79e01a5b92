"""RoIAlign on empty, huge and wrong input."""

import math

import pytest
import torch

import pyops
from tests.helpers import LAYOUTS, assert_same, with_gradient
from tests.ops.samples import random_boxes

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


@pytest.mark.tiny
@both_layouts
@pytest.mark.parametrize(
    ("shape", "count"),
    [((2, 4, 5, 5), 0), ((0, 4, 5, 5), 0), ((2, 0, 5, 5), 3), ((2, 4, 0, 5), 3), ((2, 4, 5, 0), 3)],
)
def test_empty(backend, shape, count, layout):
    input, boxes = backend(torch.randn(shape), random_boxes(count, 5, 5, 2))
    pooled, gradient = with_gradient(lambda x: pyops.roi_align(x, boxes, 2), LAYOUTS[layout](input))
    assert_same(pooled, input.new_zeros(count, shape[1], 2, 2))
    assert_same(gradient, torch.zeros_like(input))


@pytest.mark.tiny
@pytest.mark.parametrize("index", [1, -1, 1e8, 0.5, math.nan, math.inf])
def test_wrong_batch_index(backend, index):
    input = backend(torch.ones(1, 4, 8, 8)).requires_grad_()
    boxes = backend(torch.tensor([[0, 0, 0, 4, 4], [index, 0, 0, 4, 4.0]]))
    with backend.raises_wrong_value(rf"roi_align: .* row 1 .* \[0, 1\), got -?{index:.15g}"):
        pooled = pyops.roi_align(input, boxes, 2)
        assert pooled[0].eq(1).all()
        assert pooled[1].isnan().all()
        assert torch.autograd.grad(pooled.sum(), input)[0].sum() == 16


@pytest.mark.parametrize("level", [2, -1, 2**40])
def test_wrong_level(backend, level):
    input, boxes, levels = backend(
        torch.ones(1, 1, 8, 8), random_boxes(2, 8, 8, 1), torch.tensor([0, level])
    )
    with backend.raises_wrong_value(rf"levels at row 1 .* \[0, 2\), got {level}"):
        pooled = pyops.multiscale_roi_align([input, input], boxes, 2, [1, 1], levels=levels)
        assert pooled[1].isnan().all()


@pytest.mark.backends("emulated", "cuda")
def test_the_next_call_raises_a_latched_value_once(backend):
    input, good, bad = backend(
        torch.ones(1, 1, 8, 8), torch.zeros(1, 5), torch.tensor([[3.0, 0, 0, 1, 1]])
    )
    pyops.roi_align(input, bad, 1).item()
    with pytest.raises(ValueError, match=r"got 3 \(in an earlier call"):
        pyops.roi_align(input, good, 1)
    assert pyops.roi_align(input, good, 1).item() == 1


@pytest.mark.tiny
@both_layouts
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("ratio", [0, 2])
def test_a_non_finite_box_affects_only_itself(backend, value, ratio, layout):
    input, boxes = backend(torch.randn(1, 16, 8, 8), random_boxes(6, 8, 8, 1))
    input = LAYOUTS[layout](input)
    for coordinate in range(1, 5):
        boxes[coordinate, coordinate] = value
    upstream = torch.ones(6, 16, 2, 2)
    upstream[1:5] = math.nan

    def run(rows):
        return with_gradient(
            lambda x: pyops.roi_align(x, boxes[rows], 2, 1, ratio), input, upstream[rows]
        )

    (pooled, gradient), clean = run(slice(None)), run([0, 5])
    assert pooled[1:5].isnan().all()
    assert_same((pooled[[0, 5]], gradient), clean)


@both_layouts
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [0, 2])
def test_huge_boxes_return_promptly(backend, ratio, aligned, layout):
    edges = torch.tensor([-3e38, -1e20, -1e9, 0, 5, 1e7, 3e38])
    pairs = torch.cartesian_prod(edges, edges)
    boxes = torch.cat([pairs[:, :1] * 0, pairs[:, [0, 0, 1, 1]]], dim=1)
    pooled, gradient = with_gradient(
        lambda x: pyops.roi_align(x, backend(boxes), 3, 1, ratio, aligned),
        LAYOUTS[layout](backend(torch.ones(1, 4, 8, 8))),
    )
    assert ((pooled >= 0) & (pooled <= 1.001)).all()
    assert gradient.isfinite().all()


def test_a_non_finite_pixel_spreads_only_to_bins_that_sample_it(backend):
    input = backend(torch.ones(1, 16, 8, 8))
    input[0, 3, 0, 0] = math.inf
    pooled = pyops.roi_align(input, backend(torch.tensor([[0, 0, 0, 7, 7.0]])), 2, 1, 2)
    assert (~pooled.isfinite()).nonzero().tolist() == [[0, 3, 0, 0]]


@both_layouts
def test_an_infinite_pixel_stays_infinite(backend, layout):
    """Bins have two taps here, so a kernel that pads them to four must not add 0 * inf."""
    input = LAYOUTS[layout](backend(torch.full((1, 12, 8, 8), math.inf)))
    pooled = pyops.roi_align(input, backend(torch.tensor([[0, 0, 0, 7, 7.0]])), 7, 1, 2)
    assert pooled.isposinf().all()


@pytest.mark.parametrize("count", [1, 400])
@pytest.mark.parametrize("channels", [4, 17])
def test_an_infinite_gradient_spreads_only_to_pixels_of_its_bin(backend, channels, count):
    input, boxes = backend(torch.ones(1, channels, 8, 8), torch.tensor([[0, 0, 0, 6, 6.0]] * count))
    upstream = torch.ones(count, channels, 2, 2)
    upstream[-1, 3, 0, 1] = math.inf
    _, gradient = with_gradient(lambda x: pyops.roi_align(x, boxes, 2, 1, 1), input, upstream)
    assert (~gradient.isfinite()).nonzero().tolist() == [
        [0, 3, y, x] for y in (1, 2) for x in (4, 5)
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_sums(backend, dtype):
    input, boxes = backend(
        torch.ones(1, 1, 128, 128, dtype=dtype), torch.tensor([[0, 0, 0, 128, 128.0]])
    )
    assert pyops.roi_align(input, boxes, 1).item() == 1
    many = backend(torch.tensor([[0, 0.5, 0.5, 1.5, 1.5]])).expand(4096, 5)
    upstream = torch.ones(4096, 1, 1, 1)
    _, gradient = with_gradient(
        lambda x: pyops.roi_align(x, many, 1, 1, 1), input[:, :, :4, :4], upstream
    )
    assert gradient[0, 0, 1, 1] == 4096


@pytest.mark.backends("cpu", "cuda")
def test_out_of_memory(backend):
    input, boxes = backend(torch.ones(1, 1, 2, 2), torch.zeros(1, 5))
    with pytest.raises(torch.OutOfMemoryError, match=r"roi_align: .* Tried to allocate"):
        pyops.roi_align(input.expand(1, 4096, 2, 2), boxes.expand(2**20, 5), 1024)


MAP, BOXES = torch.ones(1, 2, 4, 4), torch.zeros(3, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": MAP[0]}, r"input must have shape \[N, C, H, W\], got \[2, 4, 4\]"),
        ({"input": MAP.long()}, "input must be float32, .* got int64"),
        ({"input": MAP.cfloat()}, "input must be float32, .* got ComplexFloat"),
        ({"boxes": BOXES[:, :4]}, r"boxes must have shape \[K, 5\], got \[3, 4\]"),
        ({"boxes": BOXES.long()}, "boxes must be float32, .* got int64"),
        ({"boxes": [BOXES]}, r"boxes\[0\] must be .* \[L, 4\], got .* \[3, 5\]"),
        ({"boxes": BOXES.numpy()}, "boxes must be a .* tensor or a list"),
        ({"output_size": 0}, "output_size must have a height and width from 1 to"),
        ({"output_size": 2**40}, "output_size must have a height and width from 1 to"),
        ({"output_size": (1, 2, 3)}, r"output_size must be an integer or .* got \(1, 2, 3\)"),
        ({"output_size": 2.5}, "output_size must be an integer or .* got 2.5"),
        ({"spatial_scale": 0}, "spatial_scale must be positive and finite, got 0"),
        ({"spatial_scale": math.nan}, "spatial_scale must be positive and finite, got nan"),
        ({"sampling_ratio": 10**6}, "sampling_ratio must be at most 1024, got 1000000"),
        ({"memory_format": torch.preserve_format}, "memory_format must be"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=f"^roi_align: {message}"):
        pyops.roi_align(**{"input": MAP, "boxes": BOXES, "output_size": 2, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": []}, "features must be a list of one or more tensors"),
        ({"features": MAP}, "features must be a list of one or more tensors"),
        ({"features": [MAP, MAP[:, :1]]}, "features must agree in batch size and channels"),
        ({"features": [MAP, MAP.half()]}, "features must share one dtype"),
        ({"features": [MAP] * 17}, "features must have at most 16 levels, got 17"),
        ({"spatial_scales": [1]}, "spatial_scales must have one scale for each of the 2 levels"),
        ({"spatial_scales": [0.5, 1]}, "spatial_scales must be finest first"),
        ({"levels": torch.zeros(3)}, "levels must be of an integer type, got float32"),
        ({"levels": torch.zeros(2).long()}, r"levels must have shape \[3\]"),
        ({"canonical_scale": 0}, "canonical_scale must be positive"),
    ],
)
def test_wrong_pyramids(change, message):
    right = {"features": [MAP, MAP], "boxes": BOXES, "output_size": 2, "spatial_scales": [1, 0.5]}
    with pytest.raises((ValueError, TypeError), match=f"^multiscale_roi_align: {message}"):
        pyops.multiscale_roi_align(**{**right, **change})


@pytest.mark.backends("cuda")
def test_mixed_devices(backend):
    with pytest.raises(
        ValueError, match="boxes must be on cuda:0 like the first argument, got cpu"
    ):
        pyops.roi_align(backend(MAP), BOXES, 2)
