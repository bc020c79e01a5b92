"""Generated calls of deformable attention."""

import torch

import pyops
from pyops import reference
from pyops.ops._arguments import sum_dtype
from tests.fuzz.compare import assert_agrees, largest
from tests.fuzz.source import NON_FINITE
from tests.helpers import FLOATS, INTEGERS


def _levels(source, room):
    """Each level's (height, width) and count of points. A few levels have no cells or points."""
    levels = source.one_of(1, 2, 3, 4, 4, 9)
    shapes = [source.sides(2, room=room / levels) for _ in range(levels)]
    if source.chance(0.1):
        shapes[source.randrange(levels)][source.randrange(2)] = 0
    if source.chance(0.5):
        return shapes, [source.one_of(1, 2, 4, 4, 8, 17)] * levels
    return shapes, [source.one_of(0, 1, 2, 3, 6, 19) for _ in range(levels)]


def _locations(source, shape, value):
    spread = source.one_of(1, 1.5, 1.5, 4, 0.01)
    locations = 0.5 + (torch.rand(*shape, 2, dtype=torch.float64) - 0.5) * spread
    if source.chance(0.2):  # Edges and centres of cells.
        locations = (locations * 8).round() / 8
    if source.is_hostile:
        source.sprinkle(locations, [*NON_FINITE, 3e38, -3e38, 2.0**31, -1e9, 1e300, 1e-42])
    return locations.to(source.choice(FLOATS) if source.chance(0.4) else sum_dtype(value))


def _with_gradients(function, inputs, wanted, upstream):
    inputs = [t.detach().requires_grad_(on) for t, on in zip(inputs, wanted, strict=True)]
    output = function(*inputs)
    leaves = [t for t in inputs if t.requires_grad]
    return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output))


def deformable_attention(source):
    images, heads = source.items(2), source.one_of(1, 2, 3, 8)
    channels, queries = source.sides(2, room=source.room / heads / 4)
    channels = source.one_of(channels, channels, 16, 32) if queries < 99 else channels
    shapes, counts = _levels(source, source.room / heads / min(channels, 16))
    cells = sum(height * width for height, width in shapes)
    is_even = len(set(counts)) == 1 and source.chance(0.8)
    points = images, queries, heads, *([len(counts), counts[0]] if is_even else [sum(counts)])
    options = {"points_per_level": None if is_even else counts}

    value = source.values(images, cells, heads, channels)
    weights = source.values(*points, dtype=source.one_of(value.dtype, sum_dtype(value), None))
    inputs = value, _locations(source, points, value), weights
    upstream = source.values(images, queries, heads * channels, dtype=value.dtype)
    wanted = source.one_of([True] * 3, [True] * 3, source.sample([True, True, False, False], 3))
    given_shapes = shapes
    if source.chance(0.5):
        dtype = source.choice([dtype for dtype in INTEGERS if dtype.itemsize > 1])
        given_shapes = source.place(torch.tensor(shapes).to(dtype))
    actual = _with_gradients(
        lambda value, *rest: pyops.deformable_attention(value, given_shapes, *rest, **options),
        [source.place(tensor) for tensor in inputs],
        wanted,
        source.place(upstream),
    )

    if value.dtype != torch.float64:  # Float64 locations and weights are then read as float32.
        actual = [t.float() if t.dtype == torch.float64 else t for t in actual]

    def expected(step=(0, 0)):
        value, locations, weights = [t.to(sum_dtype(inputs[0])).double() for t in inputs]
        return _with_gradients(
            lambda value, *rest: reference.deformable_attention(value, shapes, *rest, **options),
            [value, locations + torch.tensor(step, dtype=torch.float64), weights],
            wanted,
            upstream,
        )

    steps = [(x, y) for x in (-2e-7, 2e-7) for y in (-2e-7, 2e-7)]
    sizes = [max(largest(tensor), 1) for tensor in (value, weights, upstream)]
    magnitude = sizes[0] * sizes[1] * sizes[2] * max(100, *map(max, shapes)) / 100
    if magnitude < 1e34:  # Or products overflow in float32, and not in the reference.
        assert_agrees(actual, expected(), map(expected, steps), magnitude)


CALLS = (deformable_attention,)
