"""The sizes at which deformable attention's CUDA kernels change paths."""

import math

import pytest
import torch

from pyops import reference
from tests.helpers import FLOATS, LAYOUTS, assert_matches, assert_same
from tests.ops.test_deformable_attention import assert_like_float64, attend, inputs, ours

pytestmark = pytest.mark.backends("emulated", "cuda", "emulated_sanitized")


def piles(counts, side, channels=8):
    """One head with a point for each query. Each pile of points is in a bin of its own."""
    value, _, weights = inputs([(side, side)], 1, sum(counts), 1, channels, points=1)
    bins = torch.randperm((side + 1) ** 2)[: len(counts)].repeat_interleave(torch.tensor(counts))
    corners = torch.stack([bins % (side + 1), bins // (side + 1)], dim=1) - 0.5
    fractions = torch.randint(1, 64, corners.shape) / 64
    locations = ((corners + fractions) / side)[torch.randperm(len(bins))]
    return [value, locations.view(*weights.shape, 2), weights]


def value_gradient(grad, value, shapes, locations, weights):
    """Without the forward pass and the other gradients, which take the emulator longer."""
    sides = [side for shape in shapes for side in shape]
    return torch.ops.pyops.deformable_attention_backward(
        grad, value, locations, weights, None, None, sides, None, True, False, False
    )[0]


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bins_of_every_size(backend, dtype):
    """A bin is cut into pieces from 32 points on, and they lengthen from 512 on."""
    value, *points = piles([1, 2, 3, 31, 32, 33, 63, 64, 65, 511, 530], side=4, channels=37)
    if dtype == torch.float64:
        points = [tensor.double() for tensor in points]
    assert_like_float64(backend, [value.to(dtype), *points], [(4, 4)])


@pytest.mark.parametrize("count", [5, 40])
def test_a_gradient_that_is_not_finite_reaches_only_its_taps(backend, count):
    value, locations, weights = piles([count] * 25, side=4)
    grad = torch.randn(1, len(weights[0]), 8)
    spoilt = [int(locations[..., 0].argmin()), int(locations[..., 1].argmax())]
    marks = torch.zeros_like(grad).index_fill(1, torch.tensor(spoilt), 1)

    def run(grad, weights):
        return value_gradient(*backend(grad, value), [(4, 4)], *backend(locations, weights)).cpu()

    reached = run(marks, torch.ones_like(weights)) != 0
    actual = run(grad.masked_fill(marks == 1, math.inf), weights)
    assert 0 < reached.sum() <= 4 * 8
    assert_same(actual.isfinite(), ~reached)
    assert_same(actual[~reached], run(grad, weights)[~reached])


def test_a_cell_is_rounded_alike_wherever_other_points_go(backend):
    shapes = [(3, 3), (2, 2)]
    tensors = inputs(shapes, images=1, queries=150, heads=1, points=[3, 4])
    expected = ours(backend(*tensors), shapes, points_per_level=[3, 4])[1]
    tensors[1], tensors[2] = tensors[1][:, :, :, 1:], tensors[2][:, :, :, 1:]
    actual = ours(backend(*tensors), shapes, points_per_level=[2, 4])[1]
    assert_same(actual[:, 9:], expected[:, 9:])


SORTS = {
    "two_tiles": {"shapes": [(20, 20)], "queries": 257, "points": [8]},
    "several_chunks": {
        "shapes": [(20, 20), (4, 4), (16, 15)],
        "queries": 260,
        "points": [16, 9, 1],
    },
    "three_passes": {"shapes": [(2, 2), (1, 33000)], "queries": 30, "points": [2, 9]},
}


@pytest.mark.parametrize("sizes", SORTS.values(), ids=SORTS)
@pytest.mark.parametrize("shapes_on_device", [False, True])
def test_each_form_of_the_sort(backend, sizes, shapes_on_device):
    tensors = [tensor.double() for tensor in inputs(images=1, heads=2, channels=4, **sizes)]
    shapes, options = sizes["shapes"], {"points_per_level": sizes["points"]}
    given = backend(torch.tensor(shapes)) if shapes_on_device else shapes
    actual = ours(backend(*tensors), given, wanted=(True, False, False), **options)[1]
    assert_matches(actual, attend(reference.deformable_attention, tensors, shapes, **options)[1])


@pytest.mark.parametrize("shapes_on_device", [False, True])
def test_more_levels_than_one_launch_stores(backend, shapes_on_device):
    shapes = [(1, 2), (2, 1), (0, 3)] * 44
    tensors = inputs(shapes, images=1, queries=2, heads=1, points=1)
    given = backend(torch.tensor(shapes)) if shapes_on_device else shapes
    expected = attend(reference.deformable_attention, [t.double() for t in tensors], shapes)
    for found, wanted in zip(ours(backend(*tensors), given), expected, strict=True):
        assert_matches(found, wanted)


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rows_that_are_not_aligned(backend, dtype):
    value, locations, weights = backend(*[tensor.to(dtype) for tensor in inputs(images=1)])
    expected = ours([value, locations, weights])
    assert_same(ours([LAYOUTS["unaligned"](value), locations, weights]), expected)


def test_heads_in_batches_that_bound_the_scratch(backend):
    """Each head needs half the limit, so the second batch starts inside the first image."""
    shapes = [(2, 2)]
    value, locations, weights = inputs(shapes, 2, queries=2, heads=3, channels=4096, points=16384)
    locations[:, :, :, :, 3:] = 9
    grad = torch.randn(2, 2, 3 * 4096)
    actual = value_gradient(*backend(grad, value), shapes, *backend(locations, weights))
    few = locations[:, :, :, :, :3].double(), weights[..., :3].double()
    leaf = value.double().requires_grad_()
    output = reference.deformable_attention(leaf, shapes, *few)
    assert_matches(actual, *torch.autograd.grad(output, leaf, grad.double()))


@pytest.mark.backends("cuda")
def test_more_heads_than_a_grid_has_rows(backend):
    tensors = inputs([(2, 2)], images=3, queries=2, heads=22001, channels=3, points=2)
    assert_like_float64(backend, tensors, [(2, 2)])
