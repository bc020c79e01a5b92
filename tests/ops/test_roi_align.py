"""RoIAlign's values and gradients, against torchvision and the float64 reference."""

import functools

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import FLOATS, LAYOUTS, assert_matches, assert_same, with_gradient
from tests.ops.samples import random_boxes

both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
# The CUDA gradient puts its lanes on pixels for up to 16 channels, and on channels for more.
few_and_many_channels = pytest.mark.parametrize("channels", [3, 17])


def on_a_grid(boxes, bins):
    """Boxes whose bins are whole multiples of 1/64, so that every type samples the same points."""
    low = (boxes[:, 1:3] * 8).round() / 8 + 1 / 256
    steps = torch.tensor(bins[::-1]) / 64
    extent = ((boxes[:, 3:] - boxes[:, 1:3]) / steps).round() * steps
    return torch.cat([boxes[:, :1], low, low + extent], dim=1)


def check(backend, input, boxes, *options, layout="contiguous", oracle=reference, **keywords):
    """Compares the output and the gradient with the oracle's in float64."""
    actual = with_gradient(
        lambda x: pyops.roi_align(x, backend(boxes), *options, **keywords),
        LAYOUTS[layout](backend(input)),
    )
    expected = with_gradient(
        lambda x: oracle.roi_align(x, boxes.double(), *options), input.double()
    )
    assert actual[0].dtype == actual[1].dtype == input.dtype
    # A float32 sample is off by up to 1e-7 of its coordinate, on a map with slopes near 1.
    scale = max(1, max(input.shape[2:]) / 50) if input.dtype != torch.float64 else 1
    assert_matches(actual[0], expected[0], scale)
    assert_matches(actual[1], expected[1], scale)
    return actual


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 0, 1, 2, 5])
@pytest.mark.parametrize("oracle", [torchvision.ops, reference], ids=["torchvision", "reference"])
def test_against_oracles(backend, oracle, ratio, aligned):
    input, boxes = torch.randn(2, 5, 20, 27).double(), random_boxes(12, 40, 54, 2).double()
    check(backend, input, boxes, (4, 3), 0.5, ratio, aligned, oracle=oracle)


@pytest.mark.tiny
@both_layouts
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 16, 17, 72, 264])
def test_types_and_channel_counts(backend, channels, dtype, layout):
    input = torch.randn(2, channels, 11, 19).to(dtype)
    check(
        backend, input, on_a_grid(random_boxes(5, 11, 19, 2), (7, 7)), (7, 7), 1, 2, layout=layout
    )


@given(st.data())
def test_any_shape(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    images, channels = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 4, 7, 16, 20, 66]))
    height, width = draw(st.integers(1, 40)), draw(st.integers(1, 70))
    scale = draw(st.sampled_from([1.0, 0.25, 0.3, 2.0]))
    boxes = random_boxes(draw(st.integers(0, 9)), height / scale, width / scale, images).double()
    boxes[:, 1:] += torch.randn(len(boxes), 4) * draw(st.sampled_from([0, 3, 50]))
    check(
        backend,
        torch.randn(images, channels, height, width).double(),
        boxes,
        (draw(st.integers(1, 15)), draw(st.integers(1, 15))),
        scale,
        draw(st.integers(0, 4)),
        draw(st.booleans()),
        layout=draw(st.sampled_from(list(LAYOUTS))),
        oracle=torchvision.ops,
        memory_format=draw(st.sampled_from([torch.contiguous_format, torch.channels_last])),
    )


@both_layouts
@pytest.mark.parametrize(
    ("shape", "count", "bins", "ratio"),
    [
        pytest.param((1, 4, 150, 210), 3, (1, 1), 0, id="more taps than the tables hold"),
        pytest.param((1, 4, 30, 30), 2, (2, 2), 70, id="many samples"),
        pytest.param((1, 4, 9, 9), 2, (130, 3), 2, id="many rows of bins"),
        pytest.param((1, 4, 9, 40), 2, (2, 300), 2, id="many columns of bins"),
        pytest.param((1, 2, 9, 9), 1, (2, 3000), 1, id="more bins than the tables hold"),
        pytest.param((2, 8, 12, 12), 700, (2, 2), 2, id="many boxes on a tile"),
        pytest.param((40, 4, 5, 5), 50, (2, 2), 2, id="many images"),
        pytest.param((1, 4, 1, 700), 4, (3, 3), 0, id="one row"),
        pytest.param((1, 1, 1, 3000), 40, (1, 1), 2, id="long boxes of one bin"),
        pytest.param((1, 3, 3, 3), 2, (60, 60), 1, id="many bins on a tile"),
        pytest.param((1, 17, 3, 3), 2, (60, 60), 1, id="many bins and channels on a tile"),
        pytest.param((1, 17, 150, 210), 3, (2, 3), 1, id="bins wider than a tile"),
    ],
)
def test_extreme_shapes(backend, shape, count, bins, ratio, layout):
    boxes = random_boxes(count, *shape[2:], shape[0]).double()
    boxes[0, 1:] = torch.tensor([0, 0, shape[3], shape[2]])
    check(backend, torch.randn(shape).double(), boxes, bins, 1, ratio, True, layout=layout)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("bins", [7, 20])
def test_boxes_of_every_width_give_the_same_bits_in_both_layouts(backend, bins, ratio):
    """CUDA reads a narrow box column by column, and a wide one tap by tap."""
    widths = torch.tensor([*range(25, 35), *range(60, 68), 99.0])
    boxes = torch.tensor([0, 0.3, 0.6, 0.3, 4.2]).repeat(len(widths), 1)
    boxes[:, 3] += widths
    arguments = backend, torch.randn(1, 10, 5, 100).double(), boxes, (2, bins), 1, ratio
    assert_same(check(*arguments), check(*arguments, layout="channels_last"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "spread"])
def test_many_boxes_on_one_map_give_the_same_bits_as_few(backend, layout, dtype):
    """From 2**16 pairs of a box and a channel, CUDA copies the map to channels-last first."""
    input = LAYOUTS[layout](backend(torch.randn(2, 520, 9, 11).to(dtype)))
    boxes = backend(random_boxes(127, 9, 11, 2))
    few = [pyops.roi_align(input, part, (1, 2), 1, 2) for part in boxes.split(126)]
    assert_same(pyops.roi_align(input, boxes, (1, 2), 1, 2), torch.cat(few))


def clustered_boxes(count, image=0):
    """Around one small object, which lies across four tiles of the CUDA gradient."""
    corners = torch.tensor([4, 5, 11, 10]) + torch.rand(count, 4) * 2 - 1
    return torch.cat([torch.full((count, 1), image), corners], dim=1)


@both_layouts
@pytest.mark.parametrize(
    ("count", "bins", "channels", "dtype"),
    [
        (1, 14, 4, torch.float64),
        (70, 10, 4, torch.float64),
        (70, 9, 4, torch.float64),
        (20, 14, 132, torch.float32),
        (20, 14, 3, torch.bfloat16),
        (513, 3, 4, torch.float64),
        (1, 14, 17, torch.float64),
        (70, 10, 17, torch.float64),
        (70, 9, 17, torch.float64),
        (513, 3, 17, torch.float64),
    ],
    ids=str,
)
def test_clustered_boxes(backend, count, bins, channels, dtype, layout):
    boxes = on_a_grid(clustered_boxes(count), (bins, bins))
    input = torch.randn(1, channels, 13, 19).to(dtype)
    check(backend, input, boxes, bins, 1, 2, layout=layout, oracle=torchvision.ops)


@pytest.mark.parametrize(("images", "channels"), [(140, 1), (80, 17)])
def test_more_crowded_rows_than_blocks(backend, images, channels):
    """CUDA starts blocks for 512 crowded rows, or 1,024 with few channels. An image has eight."""
    boxes = torch.tensor([[image, 0.2, 0.1, 6.4, 6.3] for image in range(images)])
    input = torch.randn(images, channels, 8, 8).double()
    check(backend, input, boxes, 28, 1, 1, oracle=torchvision.ops)


@few_and_many_channels
@pytest.mark.parametrize("count", [4, 150])
def test_a_gradient_has_the_same_bits_in_every_layout(backend, count, channels):
    input, boxes = backend(torch.randn(1, channels, 13, 19), clustered_boxes(count))
    upstream = backend(torch.randn(count, channels, 3, 4))

    def gradient(layout):
        x = layout(input).detach().requires_grad_()
        return torch.autograd.grad(pyops.roi_align(x, boxes, (3, 4), 1, 2), x, layout(upstream))[0]

    for layout in LAYOUTS.values():
        assert_same(gradient(layout), gradient(LAYOUTS["contiguous"]))


@pytest.mark.parametrize("ratio", [0, 1, 2, 3])
def test_samples_that_barely_reach_a_tile(backend, ratio):
    """Wide, narrow, empty and reversed bins slide across the edges of the CUDA gradient's tiles."""
    starts = torch.arange(-2, 18).double()[:, None] + torch.tensor([-1e-6, 0, 1e-6]).double()
    low, extent = torch.cartesian_prod(starts.flatten(), torch.tensor([-16, 0, 1, 16]).double()).T
    low = low + 0.5
    boxes = torch.stack([low * 0, low, low, low + extent, low + extent], dim=1)
    input = torch.randn(1, 2, 17, 16).double()
    check(backend, input, boxes, 2, 1, ratio, True, oracle=torchvision.ops)


@few_and_many_channels
def test_boxes_on_other_images_do_not_change_a_gradients_bits(backend, channels):
    boxes = clustered_boxes(900)
    boxes[:, 0] = torch.randint(2, (900,))
    input, upstream = backend(torch.randn(2, channels, 13, 19)), torch.randn(900, channels, 3, 3)

    def gradient(rows):
        own = backend(boxes[rows])
        return with_gradient(lambda x: pyops.roi_align(x, own, 3, 1, 2), input, upstream[rows])[1]

    assert_same(gradient(slice(None))[0], gradient(boxes[:, 0] == 0)[0])


@pytest.mark.backends("cpu", "cuda", "cpu_sanitized")
@both_layouts
@pytest.mark.parametrize("count", [3, 300])
def test_a_detectors_size_at_any_thread_count(backend, count, layout):
    input = torch.randn(2, 80, 200, 336)
    boxes = on_a_grid(random_boxes(count, 200, 336, 2), (7, 7))
    run = functools.partial(check, backend, input, boxes, (7, 7), 1, 2, layout=layout)
    with threads(1):
        expected = run(oracle=torchvision.ops)
    with threads(7):
        assert_same(run(oracle=torchvision.ops), expected)


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool], ids=str)
def test_mask_targets(backend, dtype):
    masks = (torch.rand(3, 1, 120, 160) > 0.5).to(dtype)
    boxes = on_a_grid(random_boxes(5, 120, 160, 3), (28, 28))
    pooled = pyops.roi_align(*backend(masks, boxes), 28)
    assert pooled.dtype == torch.float32
    assert_matches(pooled, torchvision.ops.roi_align(masks.double(), boxes.double(), 28), 3)


@both_layouts
@pytest.mark.parametrize("wanted", [torch.contiguous_format, torch.channels_last], ids=str)
def test_output_and_gradient_layouts(backend, layout, wanted):
    input, boxes = torch.randn(2, 8, 9, 10).double(), random_boxes(4, 9, 10, 2)
    pooled, gradient = check(backend, input, boxes, (3, 3), layout=layout, memory_format=wanted)
    assert pooled.is_contiguous(memory_format=wanted)
    assert gradient.stride() == LAYOUTS[layout](input).stride()


def test_a_list_of_boxes(backend):
    input = backend(torch.randn(3, 2, 9, 9))
    boxes = backend(random_boxes(2, 9, 9), random_boxes(0, 9, 9), random_boxes(3, 9, 9))
    assert_matches(pyops.roi_align(input, boxes, 2), torchvision.ops.roi_align(input, boxes, 2))
    assert pyops.roi_align(input, [], 2).shape == (0, 2, 2, 2)


def test_bfloat16_boxes_in_a_list_keep_their_image(backend):
    input = backend(torch.arange(300.0).view(300, 1, 1, 1).expand(300, 1, 2, 2))
    boxes = [backend(torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16))] * 300
    assert pyops.roi_align(input, boxes, 1).flatten().tolist() == list(range(300))


def pyramid(channels=4):
    return [torch.randn(2, channels, 64 >> i, 96 >> i).double() for i in range(4)]


SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


@both_layouts
@pytest.mark.parametrize("given_levels", [None, torch.uint8, torch.int64], ids=str)
def test_pyramid(backend, layout, given_levels):
    boxes = random_boxes(30, 256, 384, 2).double()
    levels = given_levels and torch.randint(4, (30,), dtype=given_levels)
    maps, upstream = pyramid(), torch.randn(30, 4, 3, 3).double()

    def run(library, maps, boxes, levels):
        maps = [level.requires_grad_() for level in maps]
        pooled = library.multiscale_roi_align(
            maps, boxes, (3, 3), SCALES, 2, canonical_scale=64, levels=levels
        )
        return pooled, *torch.autograd.grad(pooled, maps, upstream.to(pooled))

    ours = [LAYOUTS[layout](backend(level)) for level in maps]
    actual = run(pyops, ours, backend(boxes), given_levels and backend(levels))
    for a, e in zip(actual, run(reference, maps, boxes, levels), strict=True):
        assert e.any()
        assert_matches(a, e)


def test_levels_at_their_boundaries_are_torchvisions(backend):
    sides = torch.tensor([112.0, 224, 448])[:, None] * (1 + torch.arange(-3, 4) * 1e-5)
    sides = torch.cat([sides.flatten(), torch.tensor([0, 1, 5000])])
    boxes = torch.zeros(len(sides), 4)
    boxes[:, 2:] = sides[:, None]
    maps = [backend(torch.full((1, 1, 2000, 1), float(i)).expand(1, 1, -1, 2000)) for i in range(4)]
    pooled = pyops.multiscale_roi_align(maps, [backend(boxes)], 1, SCALES, 1)
    assert (
        pooled.flatten().round().tolist()
        == torchvision.ops.poolers.LevelMapper(2, 5)([boxes]).tolist()
    )


def test_levels_of_mixed_layouts_and_an_unused_one(backend):
    maps = [backend(level) for level in pyramid()]
    maps[1] = LAYOUTS["channels_last"](maps[1])
    boxes = backend(torch.tensor([[1, 8, 8, 140, 140.0]]))
    pooled = pyops.multiscale_roi_align([m.requires_grad_() for m in maps], boxes, 2, SCALES)
    assert_same(pooled, pyops.roi_align(maps[1], boxes, 2, 1 / 8))
    gradients = torch.autograd.grad(pooled.sum(), maps)
    assert [bool(gradient.any()) for gradient in gradients] == [False, True, False, False]
    assert [gradient.stride() for gradient in gradients] == [level.stride() for level in maps]


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("size", [(3, 900), (900, 3)])
def test_boxes_whose_taps_are_not_kept(backend, size):
    """So many boxes leave each little room, and the long ones' tables are built where used."""
    input, boxes = (
        torch.randn(2, 20, *size, dtype=torch.float64),
        random_boxes(3000, *size, 2).double(),
    )
    ours = with_gradient(lambda x: pyops.roi_align(x, boxes, (1, 2)), input)
    theirs = with_gradient(lambda x: torchvision.ops.roi_align(x, boxes, (1, 2)), input)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_matches(actual, expected)
