"""The fused loss against torch in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import (
    FLOATS,
    INTEGERS,
    LAYOUTS,
    assert_matches,
    assert_same,
    with_gradient,
)

REDUCTIONS = ["mean", "mean_all", "sum", "none"]
both_layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


def labels(classes, *shape, ignore_index=-100):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, ignore_index)


def assert_as_reference(backend, name, input, target, layout="contiguous", scale=1, **options):
    def run(module, move):
        moved = {
            key: move(value) if torch.is_tensor(value) else value for key, value in options.items()
        }
        function = getattr(module, name)
        return with_gradient(
            lambda x: function(x, move(target), **moved), LAYOUTS[layout](move(input))
        )

    actual = run(pyops, backend)
    expected = run(reference, lambda t: t.double() if t.is_floating_point() else t)
    assert actual[0].dtype == torch.promote_types(input.dtype, torch.float32)
    assert_matches(actual[0], expected[0], scale)
    assert_matches(actual[1], expected[1], scale if input.element_size() > 2 else 1.5)


@st.composite
def options(draw, classes, shape):
    return {
        "weight": torch.rand(classes) + 0.1 if draw(st.booleans()) else None,
        "pixel_weight": torch.rand(shape) if draw(st.booleans()) else None,
        "label_smoothing": draw(st.sampled_from([0, 0, 0.1, 1])),
        "reduction": draw(st.sampled_from(REDUCTIONS)),
        "layout": draw(st.sampled_from(list(LAYOUTS))),
    }


@given(
    st.data(),
    st.integers(1, 3),
    st.integers(2, 40),
    st.lists(st.integers(1, 7), max_size=4),
    st.sampled_from(FLOATS),
)
def test_any_shape_and_options(backend, data, images, classes, spatial, dtype):
    torch.manual_seed(0)
    input = (3 * torch.randn(images, classes, *spatial)).to(dtype)
    target = labels(classes, images, *spatial)
    assert_as_reference(
        backend, "cross_entropy", input, target, **data.draw(options(classes, target.shape))
    )


@given(
    st.data(),
    st.integers(2, 35),
    st.tuples(*[st.integers(1, 12)] * 2),
    st.tuples(*[st.integers(1, 45)] * 2),
    st.booleans(),
    st.sampled_from(FLOATS),
)
def test_any_pair_of_sizes(backend, data, classes, small, large, align_corners, dtype):
    torch.manual_seed(0)
    input, target = (3 * torch.randn(2, classes, *small)).to(dtype), labels(classes, 2, *large)
    chosen = data.draw(options(classes, target.shape))
    assert_as_reference(
        backend, "upsample_cross_entropy", input, target, align_corners=align_corners, **chosen
    )


@pytest.mark.tiny
@both_layouts
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("small", "large"),
    [
        ((19, 70), (76, 280)),
        ((2, 2), (150, 400)),
        ((1, 1), (20, 300)),
        ((40, 300), (7, 9)),
        ((5, 150), (9, 170)),
        ((9, 9), (65, 65)),
        ((11, 125), (22, 250)),
        ((3, 31), (12, 124)),
        ((3, 15), (48, 240)),
    ],
)
def test_sizes_that_take_several_tiles(backend, small, large, align_corners, layout):
    input, target = torch.randn(1, 18, *small, dtype=torch.float64), labels(18, 1, *large)
    assert_as_reference(
        backend, "upsample_cross_entropy", input, target, layout, align_corners=align_corners
    )


def every_option(classes, target):
    return {
        "weight": torch.rand(classes) + 0.1,
        "pixel_weight": torch.rand(target.shape),
        "label_smoothing": 0.1,
    }


@pytest.mark.parametrize("classes", [2, 4, 5, 12, 13, 23, 25])
@pytest.mark.parametrize("large", [(20, 140), (40, 280), (7, 9)])
def test_resized_classes_that_take_several_stacks(backend, classes, large):
    input, target = torch.randn(1, classes, 5, 35), labels(classes, 1, *large)
    for chosen in ({}, every_option(classes, target)):
        assert_as_reference(backend, "upsample_cross_entropy", input, target, **chosen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_column_of_logits_wider_than_a_block(backend, dtype):
    input, target = torch.randn(1, 14, 3, 2).to(dtype), labels(14, 1, 7, 700)
    assert_as_reference(backend, "upsample_cross_entropy", input, target)


def test_resized_tiles_of_full_height(backend):
    """Tiles are cut shorter unless there are very many."""
    input, target = torch.randn(342, 2, 17, 2), labels(2, 342, 35, 3)
    assert_as_reference(backend, "upsample_cross_entropy", input, target)


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        # Each size of a last group of classes, with whole and partial warps of pixels.
        *[(2, classes, 545) for classes in (2, 3, 4, 8, 9, 14, 17, 31)],
        (1, 2, 4200),
        # Just too many pixels for a block each, and several chunks of classes.
        (1, 33, 8193),
        (1, 70, 8200),
        # A block for each pixel, of one warp and of several, with few and many classes each.
        (3, 32, 11),
        (9, 513),
        (3, 9001),
    ],
    ids=str,
)
def test_the_kernels_for_each_layout_agree_to_the_bit(backend, shape, dtype):
    input = (3 * torch.randn(shape)).to(dtype)
    target = labels(shape[1], shape[0], *shape[2:])
    for chosen in ({}, every_option(shape[1], target)):
        assert_as_reference(backend, "cross_entropy", input, target, **chosen)
        moved = {k: backend(v) if torch.is_tensor(v) else v for k, v in chosen.items()}
        loss = partial(pyops.cross_entropy, target=backend(target), **moved)
        runs = [
            with_gradient(loss, LAYOUTS[layout](backend(input)))
            for layout in ("contiguous", "unaligned_channels_last", "reversed")
        ]
        assert_same(runs[1:], runs[:1] * 2)


def test_a_slice_of_channels_last_logits(backend):
    wide, target = backend(torch.randn(2, 600, 24), labels(19, 2, 600))
    input, loss = wide[..., 2:21].transpose(1, 2), partial(pyops.cross_entropy, target=target)
    assert_same(with_gradient(loss, input), with_gradient(loss, input.contiguous()))


def test_more_long_rows_than_blocks(backend):
    input, target = torch.randn(8200, 256), labels(256, 8200)
    assert_as_reference(backend, "cross_entropy", input, target)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_logits_in_long_rows(backend, value):
    input, target = torch.randn(4, 700), torch.tensor([699, 699, 699, -100])
    input[1, 300] = input[2, :699] = value
    assert_as_reference(backend, "cross_entropy", input, target, reduction="none")


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_large_logits_in_long_rows(backend, smoothing):
    input, target = 1e4 + torch.randn(5, 700), labels(700, 5)
    chosen = {"reduction": "none", "label_smoothing": smoothing}
    assert_as_reference(backend, "cross_entropy", input, target, scale=0.1, **chosen)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (7, 5), (2, 5, 33, 37), (1, 3000, 5), (40, 1000)])
def test_it_equals_torch_itself(backend, shape, reduction):
    classes = shape[min(1, len(shape) - 1)]
    input, weight = (
        torch.randn(shape, dtype=torch.float64),
        torch.rand(classes, dtype=torch.float64),
    )
    target = torch.randint(classes, shape[:1] + shape[2:] if len(shape) > 1 else ())
    chosen = {
        "ignore_index": 2 if target.dim() else -100,
        "reduction": reduction,
        "label_smoothing": 0.2,
    }
    actual = with_gradient(
        lambda x: pyops.cross_entropy(x, *backend(target, weight), **chosen), backend(input)
    )
    expected = with_gradient(lambda x: F.cross_entropy(x, target, weight, **chosen), input)
    assert_matches(actual[0], expected[0])
    assert_matches(actual[1], expected[1])


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.bool], ids=str)
def test_any_label_type(backend, dtype):
    input, target = backend(torch.randn(2, 2, 9, 9), torch.randint(2, (2, 9, 9)))
    assert_same(pyops.cross_entropy(input, target.to(dtype)), pyops.cross_entropy(input, target))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool], ids=str)
def test_any_weight_type(backend, dtype):
    input, target = backend(torch.randn(2, 3, 9), labels(3, 2, 9))
    weight, mask = backend(torch.tensor([1, 2, 0.5]), torch.randint(2, (2, 9)).float())
    narrow = weight.to(dtype) if dtype.is_floating_point else weight
    assert_same(
        pyops.cross_entropy(input, target, narrow, pixel_weight=mask.to(dtype)),
        pyops.cross_entropy(input, target, weight, pixel_weight=mask),
    )


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize(("offset", "spread"), [(1e4, 1), (-1e4, 1), (0, 1e4), (0, 30)])
def test_large_logits_lose_no_digits(backend, offset, spread, smoothing):
    input, target = offset + spread * torch.randn(2, 21, 50), labels(21, 2, 50)
    assert_as_reference(
        backend,
        "cross_entropy",
        input,
        target,
        scale=0.1,
        reduction="none",
        label_smoothing=smoothing,
    )


@pytest.mark.parametrize("masked", [[0], list(range(17)), [9, 19]])
def test_classes_at_minus_infinity(backend, masked):
    input, target = torch.randn(1, 20, 4, 5), torch.full((1, 4, 5), 18)
    input[:, masked] = -torch.inf
    assert_as_reference(backend, "cross_entropy", input, target)

    # Torch's resize makes NaN of them, so the reference leaves those classes out.
    kept = [c for c in range(20) if c not in masked]
    target = torch.full((1, 13, 17), 18)
    for align in (False, True):
        loss, gradient = with_gradient(
            lambda x, align=align: pyops.upsample_cross_entropy(
                x, backend(target), align_corners=align
            ),
            backend(input),
        )
        expected = with_gradient(
            lambda x, align=align: reference.upsample_cross_entropy(
                x, target * 0 + kept.index(18), align_corners=align
            ),
            input[:, kept].double(),
        )
        assert_matches(loss, expected[0])
        assert_matches(gradient[:, kept], expected[1])
        assert not gradient[:, masked].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("classes", [[0], [9], list(range(10))])
def test_non_finite_logits_are_torchs_and_stay_in_their_pixel(backend, value, classes):
    input, target = torch.randn(1, 10, 3), torch.zeros(1, 3, dtype=torch.int64)
    input[0, classes, 1] = value
    assert_as_reference(backend, "cross_entropy", input, target, reduction="none")


@pytest.mark.parametrize("function", [pyops.cross_entropy, pyops.upsample_cross_entropy])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_gradient_follows_the_inputs_layout_and_a_strided_upstream(
    backend, function, reduction
):
    size = (6, 7) if function is pyops.cross_entropy else (9, 8)
    input, target = backend(torch.randn(2, 3, 6, 7), labels(3, 2, *size))
    leaf = input.contiguous(memory_format=torch.channels_last).requires_grad_()
    (gradient,) = torch.autograd.grad(function(leaf, target, reduction=reduction).sum() * 512, leaf)
    assert gradient.stride() == leaf.stride()
    _, once = with_gradient(
        lambda x: function(x, target, reduction=reduction).sum(), input, torch.tensor(1)
    )
    assert_same(gradient, once * 512)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("small", [(160, 250), (40, 63), (3, 3)])
def test_same_bits_at_any_thread_count(backend, small):
    input, target = backend(torch.randn(2, 19, *small), labels(19, 2, 160, 250))
    runs = []
    for count in (1, 2, 7):
        with threads(count):
            runs.append(with_gradient(lambda x: pyops.upsample_cross_entropy(x, target), input))
    assert_same(runs[1:], runs[:1] * 2)


@pytest.mark.backends("cpu", "cuda")
def test_a_mean_over_millions_of_pixels_keeps_its_digits(backend):
    input, target = torch.randn(2, 3, 1500, 1501), labels(3, 2, 1500, 1501)
    assert_as_reference(backend, "cross_entropy", input, target, scale=0.05)
