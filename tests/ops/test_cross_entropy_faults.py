"""The fused loss on empty, huge and wrong input."""

import math
from functools import partial

import pytest
import torch

import pyops
from pyops.bench.measure import with_peak_bytes
from tests.helpers import assert_same, with_gradient

#: The logits' size for 6x6 labels.
both_ops = pytest.mark.parametrize(
    ("function", "size"), [(pyops.cross_entropy, (6, 6)), (pyops.upsample_cross_entropy, (2, 3))]
)


@pytest.mark.tiny
@both_ops
@pytest.mark.parametrize("reduction", ["mean", "mean_all", "sum", "none"])
@pytest.mark.parametrize("how", ["ignored", "zero pixel weights", "no images"])
def test_a_mean_over_nothing_is_zero_whatever_the_logits(backend, function, size, how, reduction):
    images = 0 if how == "no images" else 2
    input = backend(torch.full((images, 3, *size), torch.nan))
    target = backend(torch.full((images, 6, 6), 255 if how == "ignored" else 1, dtype=torch.uint8))
    options = {"pixel_weight": target * 0.0} if how == "zero pixel weights" else {}
    loss, gradient = with_gradient(
        lambda x: function(x, target, ignore_index=255, reduction=reduction, **options), input
    )
    assert_same(loss, input.new_zeros(target.shape if reduction == "none" else ()))
    assert_same(gradient, torch.zeros_like(input))


@pytest.mark.parametrize(("small", "large"), [((0, 4), (0, 4)), ((2, 2), (0, 4)), ((2, 2), (4, 0))])
def test_an_empty_target(backend, small, large):
    input, target = backend(torch.randn(1, 3, *small), torch.zeros(1, *large, dtype=torch.int64))
    loss, gradient = with_gradient(lambda x: pyops.upsample_cross_entropy(x, target), input)
    assert_same((loss, gradient), (input.new_zeros(()), torch.zeros_like(input)))


def test_only_classes_of_weight_zero(backend):
    input, target, weight = backend(
        torch.randn(4, 2), torch.zeros(4).long(), torch.tensor([0, 1.0])
    )
    loss, gradient = with_gradient(lambda x: pyops.cross_entropy(x, target, weight), input)
    assert_same((loss, gradient), (input.new_zeros(()), torch.zeros_like(input)))


@pytest.mark.tiny
@both_ops
@pytest.mark.parametrize("label", [3, -1, 255, 2**32, -(2**40)])
def test_a_wrong_label(backend, function, size, label):
    input, target = backend(torch.randn(2, 3, *size), torch.zeros(2, 6, 6, dtype=torch.int64))
    target[1, 0, 2] = label
    weight = backend(torch.ones(3))
    message = rf"^{function.__name__}: target at flat index 38 .* \[0, 3\), got {label}"
    with backend.raises_wrong_value(message):
        losses, gradient = with_gradient(
            lambda x: function(x, target, weight, reduction="none"), input
        )
        assert losses.isnan().nonzero().tolist() == [[1, 0, 2]]
        assert gradient[0].isfinite().all()
        assert gradient[1].isnan().any()
    with backend.raises_wrong_value("target at flat index"):
        assert function(input, target * 0 + label).isnan()


@pytest.mark.parametrize(("shape", "index"), [((9, 300), 7), ((1, 19, 700), 613)])
def test_a_wrong_label_in_a_long_row_or_a_later_block(backend, shape, index):
    input = backend(torch.randn(shape))
    target = backend(torch.zeros(shape[0], *shape[2:], dtype=torch.int64))
    target.view(-1)[index] = 300
    with backend.raises_wrong_value(f"target at flat index {index} .* got 300"):
        losses = pyops.cross_entropy(input, target, reduction="none")
        assert losses.flatten().isnan().nonzero().tolist() == [[index]]


def test_255_in_uint8_is_not_minus_1(backend):
    input, target = backend(torch.randn(1, 3), torch.tensor([255], dtype=torch.uint8))
    with backend.raises_wrong_value("got 255"):
        pyops.cross_entropy(input, target, ignore_index=-1)


def test_16_bit_sums(backend):
    input, target = backend(torch.zeros(1, 3, 256, 256).half(), torch.zeros(1, 256, 256).long())
    loss, gradient = with_gradient(
        lambda x: pyops.cross_entropy(x, target), input, torch.tensor(1024)
    )
    assert loss.item() == pytest.approx(math.log(3))
    assert gradient[0, :, 9, 9].tolist() == pytest.approx([-2 / 192, 1 / 192, 1 / 192], rel=1e-3)


@pytest.mark.backends("cpu", "cuda")
def test_full_size_logits_are_never_held(backend):
    input, target = backend(torch.randn(2, 150, 32, 32), torch.randint(150, (2, 512, 512)))
    _, peak = with_peak_bytes(
        lambda: with_gradient(lambda x: pyops.upsample_cross_entropy(x, target), input),
        input.device,
    )
    assert peak < target.numel() * 150 * 4 / 20


LOGITS, LABELS = torch.zeros(2, 3, 4, 4), torch.zeros(2, 4, 4, dtype=torch.int64)


@pytest.mark.parametrize("function", [pyops.cross_entropy, pyops.upsample_cross_entropy])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"input": LOGITS[:, :1]},
            r"input must have from 2 .* got \[2, 1, 4, 4\]. For one channel",
        ),
        ({"input": LOGITS.long()}, "input must be float32, .* got int64"),
        ({"input": {"out": LOGITS}}, "input must be a tensor, got a dict"),
        ({"target": LOGITS}, "target must be of an integer type or bool, got float32"),
        ({"target": LOGITS.long()}, r"target must have shape \[2, .*, got \[2, 3, 4, 4\]"),
        ({"target": LABELS[:1]}, r"target must have shape \[2, .*, got \[1, 4, 4\]"),
        ({"target": LABELS.numpy()}, "target must be a tensor"),
        ({"weight": torch.ones(2)}, r"weight must have shape \[3\], one for each class, got \[2\]"),
        ({"weight": [1, 2, 3]}, r"weight must be a tensor, got \[1, 2, 3\]"),
        ({"weight": torch.ones(3, requires_grad=True)}, "weight must not require a gradient"),
        ({"pixel_weight": LOGITS}, r"pixel_weight must have shape \[2, 4, 4\] like target"),
        ({"pixel_weight": LOGITS[:, 0].clone().requires_grad_()}, "pixel_weight must not require"),
        ({"reduction": "avg"}, "reduction must be 'none', 'sum', 'mean' or 'mean_all', got 'avg'"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1, got 1.5"),
        ({"label_smoothing": math.nan}, "label_smoothing must be from 0 to 1, got nan"),
    ],
)
def test_wrong_arguments(function, change, message):
    with pytest.raises((ValueError, TypeError), match=f"^{function.__name__}: {message}"):
        function(**{"input": LOGITS, "target": LABELS, **change})


def test_the_plain_loss_does_not_resize():
    with pytest.raises(ValueError, match=r"target must have shape \[2, 4, 4\] .* got \[2, 3, 4\]"):
        pyops.cross_entropy(LOGITS, LABELS[:, :3])


def test_a_nan_gradient_reaches_only_the_logits_that_it_has_weight_on(backend):
    """At this scale every other pixel lies exactly on a logit."""
    input, target = backend(torch.randn(1, 2, 3, 3), torch.zeros(1, 5, 5, dtype=torch.int64))
    upstream = torch.ones(1, 5, 5)
    upstream[0, 2, 2] = torch.nan
    options = {"align_corners": True, "reduction": "none"}
    loss = partial(pyops.upsample_cross_entropy, target=target, **options)
    gradient = with_gradient(loss, input, upstream)[1]
    assert gradient[0, 0].isnan().nonzero().tolist() == [[1, 1]]
