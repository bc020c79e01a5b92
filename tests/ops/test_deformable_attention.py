"""Deformable attention's values and gradients, against float64 and against `grid_sample`."""

import math
from functools import partial

import pytest
import torch

import pyops
from pyops import reference
from pyops.bench.measure import threads, with_peak_bytes
from tests.helpers import FLOATS, Recorder, assert_matches, assert_same, export_to_onnx

SHAPES = [(9, 13), (5, 7), (1, 4)]
real_backends = pytest.mark.backends("cpu", "cuda")


def inputs(shapes=SHAPES, images=2, queries=11, heads=3, channels=8, points=4, spread=1.4):
    """A value, locations and weights. `points` is one count for all levels, or a list."""
    axes = [len(shapes), points] if isinstance(points, int) else [sum(points)]
    weights = torch.randn(images, queries, heads, *axes)
    value = torch.randn(images, sum(h * w for h, w in shapes), heads, channels)
    # Odd multiples of 1/4096 are exact in float32, and on no centre of these tests' cells.
    steps = ((torch.rand(*weights.shape, 2) - 0.5) * spread * 2048).floor()
    return [value, 0.5 + (2 * steps + 1) / 4096, weights]


def attend(function, tensors, shapes=SHAPES, wanted=(True, True, True), **options):
    """The result, and the wanted gradients for a fixed upstream one."""
    leaves = [t.detach().requires_grad_(on) for t, on in zip(tensors, wanted, strict=True)]
    output = function(leaves[0], shapes, *leaves[1:], **options)
    upstream = (torch.arange(output.numel()) % 11 - 5).view(output.shape).to(output) / 4
    tracked = [leaf for leaf in leaves if leaf.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, tracked, upstream)]


ours = partial(attend, pyops.deformable_attention)


def assert_like_float64(backend, tensors, shapes=SHAPES, **options):
    actual = ours(backend(*tensors), shapes, **options)
    wide = [tensor.double() for tensor in tensors]
    expected = attend(reference.deformable_attention, wide, shapes, **options)
    assert [t.dtype for t in actual] == [t.dtype for t in (tensors[0], *tensors)]
    for found, wanted in zip(actual, expected, strict=True):
        assert_matches(found, wanted)


SIZES = {
    "one_of_each": {"shapes": [(1, 1)], "images": 1, "heads": 1, "channels": 1, "points": 1},
    "few_channels": {"channels": 3},
    "usual_head": {"heads": 8, "channels": 32},
    "odd_head": {"channels": 37},
    "wide_head": {"heads": 1, "channels": 150, "queries": 20},
    "many_queries": {"queries": 600, "heads": 1, "channels": 16},
    "few_queries": {"queries": 1, "channels": 20, "shapes": [(30, 40), (2, 1)]},
    "decoder": {"queries": 9, "channels": 32, "shapes": [(20, 30), (10, 15)]},
    "many_points": {"points": 70, "queries": 3},
    "many_levels": {"shapes": [(2, 3), (3, 1)] * 20, "points": 1},
    "piled": {"queries": 200, "spread": 0.02},
    "empty_level": {"shapes": [(3, 4), (0, 5), (2, 2)]},
    "uneven": {"points": [3, 6, 2], "channels": 16},
    "level_without_points": {"points": [2, 0, 1]},
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_sizes_against_float64(backend, sizes, dtype):
    counts = sizes["points"] if isinstance(sizes.get("points"), list) else None
    tensors = [tensor.to(dtype) for tensor in inputs(**sizes)]
    assert_like_float64(backend, tensors, sizes.get("shapes", SHAPES), points_per_level=counts)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("narrow", [(0,), (0, 2), (0, 1, 2), (2,)], ids=str)
@pytest.mark.parametrize("queries", [2, 70])
def test_16_bits_beside_float32(backend, dtype, narrow, queries):
    tensors = inputs([(8, 16), (4, 8)], queries=queries, channels=24)
    tensors = [t.to(dtype) if index in narrow else t for index, t in enumerate(tensors)]
    assert_like_float64(backend, tensors, [(8, 16), (4, 8)])


@pytest.mark.parametrize("on_centres", [False, True])
def test_against_transformers_grid_sample(backend, on_centres):
    """A new model's points lie on cells' centres, where a location's gradient jumps."""
    modeling = pytest.importorskip("transformers.models.mask2former.modeling_mask2former")
    value, locations, weights = inputs()
    if on_centres:
        sides = torch.tensor(SHAPES).flip(1)[:, None]
        locations = ((locations * sides).floor().clamp(min=0) + 0.5) / sides
    expected = attend(modeling.multi_scale_deformable_attention, [value, locations, weights])
    for found, wanted in zip(ours(backend(value, locations, weights)), expected, strict=True):
        assert_matches(found, wanted.double())


def test_gradcheck_of_all_three(backend):
    tensors = [tensor.double().requires_grad_() for tensor in backend(*inputs(queries=3))]
    assert torch.autograd.gradcheck(
        lambda value, *rest: pyops.deformable_attention(value, SHAPES, *rest),
        tensors,
        fast_mode=True,
    )


@pytest.mark.parametrize("alone", range(3))
def test_each_gradient_alone(backend, alone):
    tensors = backend(*inputs())
    wanted = [index == alone for index in range(3)]
    assert_same(ours(tensors, wanted=wanted)[1], ours(tensors)[1 + alone])


@pytest.mark.tiny
@pytest.mark.parametrize("queries", [6, 90])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_hostile_points_harm_nothing_else(backend, queries, dtype):
    value, locations, weights = [t.to(dtype) for t in inputs(queries=queries)]
    hostile = [math.nan, math.inf, -math.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 6e4, 2.5, -0.6]
    chosen = torch.rand(weights.shape) < 0.3
    count = int(chosen.sum())
    spoilt_locations, spoilt_weights = locations.clone(), weights.clone()
    pairs = locations[chosen]
    picks = torch.tensor(hostile)[torch.randint(len(hostile), (count,))]
    pairs[range(count), torch.randint(2, (count,))] = picks.to(dtype)
    spoilt_locations[chosen], spoilt_weights[chosen] = pairs, math.nan
    locations[chosen], weights[chosen] = 9, 0

    actual = ours(backend(value, spoilt_locations, spoilt_weights))
    assert_same(actual, ours(backend(value, locations, weights)))
    assert all(result.isfinite().all() for result in actual)
    assert not actual[2].cpu()[chosen].any()
    assert not actual[3].cpu()[chosen].any()


@pytest.mark.parametrize("queries", [2, 90])
def test_taps_off_a_map_do_not_read_its_neighbours(backend, queries):
    """The middle level's points go past all its edges. Only NaN lies beyond them in memory."""
    tensors = inputs(queries=queries, points=[0, 9, 0])
    expected = ours(backend(*tensors), points_per_level=[0, 9, 0])
    tensors[0][:, : 9 * 13] = tensors[0][:, -4:] = math.nan
    assert_same(ours(backend(*tensors), points_per_level=[0, 9, 0]), expected)


@real_backends
@pytest.mark.parametrize("heads", [1, 3, 8])
@pytest.mark.parametrize("queries", [300, 1500])
def test_same_bits_however_the_work_is_shared(backend, heads, queries):
    shapes = [(40, 50), (20, 25)]
    tensors = backend(*inputs(shapes, images=1, queries=queries, heads=heads, channels=16))
    with threads(1):
        expected = ours(tensors, shapes)
    for count in 2, 7:
        with threads(count):
            assert_same(ours(tensors, shapes), expected)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 2, 1, 3), (1, 0, 2, 3)], ids=str)
@pytest.mark.parametrize("heads", [1, 8])
def test_a_decoders_value_in_other_orders(backend, order, heads):
    shapes = [(30, 41), (7, 5)]
    value, *points = backend(*inputs(shapes, images=1, queries=200, heads=heads, channels=32))
    moved = value.permute(order).contiguous().movedim((0, 1, 2, 3), order)
    assert_same(ours([moved, *points], shapes), ours([value, *points], shapes))


@pytest.mark.parametrize("empty", ["images", "queries", "heads", "channels", "points"])
def test_empty_inputs(backend, empty):
    tensors = backend(*inputs(**{empty: 0}))
    output, *gradients = ours(tensors)
    images, _, heads, channels = tensors[0].shape
    assert_same(output, output.new_zeros(images, tensors[1].shape[1], heads * channels))
    assert_same(gradients, [torch.zeros_like(tensor) for tensor in tensors])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_shapes_as_a_tensor_on_any_device(backend, dtype):
    tensors, shapes = backend(*inputs()), torch.tensor(SHAPES, dtype=dtype)
    starts = torch.tensor([0, 117, 152], dtype=dtype)
    expected = ours(tensors)
    for given in shapes, backend(shapes), SHAPES:
        assert_same(ours(tensors, given), expected)
        assert_same(ours(tensors, given, level_start_index=backend(starts)), expected)


@pytest.mark.parametrize(
    ("shapes", "starts", "message"),
    [
        ([(9, 13), (5, 7), (1, 5)], None, "157"),
        ([(9, 13), (5, 7), (1, 3)], None, "155"),
        ([(9, 13), (-5, -7), (1, 4)], None, "-5"),
        ([(2**32, 2**32), (12, 13), (0, 0)], None, "4294967296"),
        (SHAPES, [0, 117, 151], "151"),
    ],
)
def test_shapes_that_do_not_fit_the_value(backend, shapes, starts, message):
    tensors = backend(*inputs())
    options = {} if starts is None else {"level_start_index": backend(torch.tensor(starts))}
    with backend.raises_wrong_value(message):
        output, *gradients = ours(tensors, backend(torch.tensor(shapes)), **options)
        assert output.isnan().all()
        assert not any(gradient.any() for gradient in gradients)
    if starts is None:
        with pytest.raises(ValueError, match=f"deformable_attention: .*{message}"):
            ours(tensors, shapes)


@real_backends
@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("value", lambda t: t.flatten(2), r"value must have shape \[N, S, heads, D\]"),
        ("value", lambda t: t.long(), "value must"),
        ("value", lambda t: None, "value must be a tensor"),
        ("sampling_locations", lambda t: t[:1], r"must have shape \[2, Q, 3, levels, points, 2\]"),
        ("sampling_locations", lambda t: t.long(), "sampling_locations must"),
        ("attention_weights", lambda t: t.flatten(3), r"must have shape \[2, 11, 3, 3, 4\]"),
        ("spatial_shapes", lambda s: s[:2], "the 2 levels of spatial_shapes, got 3"),
        ("spatial_shapes", lambda s: [9, 13], "or a list of"),
        ("spatial_shapes", lambda s: [(9.0, 13)] * 3, "each of spatial_shapes"),
        ("spatial_shapes", lambda s: torch.tensor(s).float(), "spatial_shapes must"),
        ("spatial_shapes", lambda s: torch.tensor(s).T, r"must have shape \[levels, 2\]"),
        ("points_per_level", lambda _: [4, 4, 4], "with points_per_level"),
        ("points_per_level", lambda _: 4, "must be a list of integers"),
        ("level_start_index", lambda _: torch.zeros(2).long(), r"must have shape \[3\]"),
    ],
)
def test_wrong_arguments(backend, name, wrong, message):
    names = "value", "sampling_locations", "attention_weights"
    arguments = dict(zip(names, backend(*inputs()), strict=True), spatial_shapes=SHAPES)
    arguments[name] = wrong(arguments.get(name))
    with pytest.raises((TypeError, ValueError), match=f"deformable_attention: .*{message}"):
        pyops.deformable_attention(**arguments)


@pytest.mark.parametrize(
    ("queries", "channels", "message"),
    [(2**29 + 1, 1, "points for all the queries"), (1, 2**24 + 1, "D of at most")],
)
def test_sizes_past_the_limits_are_refused_before_any_copy(queries, channels, message):
    one, points = torch.ones(()), (1, queries, 1, 1, 2)
    with pytest.raises(ValueError, match=message):
        pyops.deformable_attention(
            one.expand(1, 1, 1, channels), [(1, 1)], one.expand(*points, 2), one.expand(points)
        )


@pytest.mark.parametrize("counts", [[2, 2, 1], [2, 2, 3], [7, -1, 0], [2**63 - 1, 2**63 - 1, 8]])
def test_counts_must_add_up(counts):
    with pytest.raises(ValueError, match="add up to the 6 points"):
        ours(inputs(points=[1, 2, 3]), points_per_level=counts)


@real_backends
def test_vmap_does_not_copy_a_shared_value(backend):
    value, locations, weights = backend(*inputs())
    with Recorder("pyops") as recorder:
        torch.vmap(pyops.deformable_attention, (None, None, 0, None))(
            value, SHAPES, torch.stack([locations] * 5), weights
        )
    assert [arguments[0].shape for _, arguments in recorder.calls] == [value.shape]


@real_backends
def test_compiled_with_sizes_that_change(backend):
    def function(maps, locations, weights):
        value = torch.cat([level.flatten(1, 2) for level in maps], dim=1)
        shapes = [level.shape[1:3] for level in maps]
        return pyops.deformable_attention(value, shapes, locations, weights)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, side in ("default", 14), ("fail_on_recompile", 18):
        shapes = [(side, side + 2), (side // 2, side // 2 + 3)]
        maps = [backend(torch.randn(2, *shape, 3, 8)) for shape in shapes]
        points = backend(*inputs(shapes, queries=side + 5)[1:])
        with torch.compiler.set_stance(stance):
            assert_same(compiled(maps, *points), function(maps, *points))


@pytest.mark.backends("cpu")
def test_no_samples_are_stored(backend):
    shapes = [(32, 32), (16, 16)]
    tensors = backend(*inputs(shapes, 1, 1280, heads=8, channels=32, points=8))
    with threads(2):
        results, peak = with_peak_bytes(lambda: ours(tensors, shapes), torch.device("cpu"))
    assert peak < 2 * sum(result.nbytes for result in results)


class Attention(torch.nn.Module):
    def forward(self, value, locations, weights, shapes):
        uneven = locations.flatten(3, 4), weights.flatten(3, 4)
        fixed = value[:, :12], [(2, 3), (1, 4), (2, 1)]
        return (
            pyops.deformable_attention(value, shapes, locations, weights),
            pyops.deformable_attention(*fixed, *uneven, points_per_level=[7, 0, 5]),
        )


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_follows_the_shapes(dynamo, tmp_path):
    axes = {"value": [0, 1], "locations": [0, 1], "weights": [0, 1], "shapes": []}
    arguments = *inputs(), torch.tensor(SHAPES)
    kinds, run = export_to_onnx(Attention().eval(), arguments, axes, tmp_path, dynamo)
    assert ("", "GridSample") in kinds
    assert {domain for domain, _ in kinds} == {""}
    other = [(4, 20), (6, 2), (3, 1)]
    for given in arguments, (*inputs(other, images=3, queries=5), torch.tensor(other)):
        torch.testing.assert_close(run(*given), list(Attention()(*given)), rtol=1e-4, atol=1e-4)
