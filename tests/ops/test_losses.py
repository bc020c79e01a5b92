"""The binary, focal and Dice losses against their peers and float64."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import sigmoid_focal_loss

import pyops
from pyops.bench.measure import threads
from pyops.metrics import MeanIoU
from tests.helpers import FLOATS, INTEGERS, LAYOUTS, assert_matches, assert_same, with_gradient
from tests.ops.test_cross_entropy import assert_as_reference, labels

sigmoid_dice = partial(pyops.dice_loss, activation="sigmoid")
#: Each takes class indices.
LOSSES = {
    "binary": partial(pyops.binary_cross_entropy, ignore_index=-100),
    "sigmoid_focal": partial(pyops.binary_cross_entropy, ignore_index=-100, gamma=0.5, alpha=0.25),
    "softmax_focal": partial(pyops.upsample_cross_entropy, gamma=0.5),
    "dice": partial(pyops.dice_loss, ignore_index=-100),
    "dice_of_all": partial(pyops.dice_loss, ignore_index=-100, skip_absent=False, per_image=True),
    "dice_and_focal": partial(pyops.dice_loss, ignore_index=-100, cross_entropy=1, gamma=2),
    "sigmoid_dice": partial(sigmoid_dice, ignore_index=-100, cross_entropy=1),
}
every_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
both_sizes = pytest.mark.parametrize("size", [(5, 7), (12, 20)], ids=["full_size", "resized"])


def assert_as_peer(backend, ours, peer, logits, target):
    actual = with_gradient(lambda x: ours(x, backend(target)), backend(logits))
    expected = with_gradient(lambda x: peer(x, target.double()), logits.double())
    for found, wanted in zip(actual, expected, strict=True):
        assert_matches(found, wanted)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(), (7,), (33, 5), (2, 150, 6), (2, 1, 6, 9), (2, 3, 4, 5, 6)])
def test_binary_loss_is_torchs_and_with_gamma_torchvisions(backend, shape, reduction):
    logits, target = 3 * torch.randn(shape), (torch.rand(shape) * 2 - 0.5).clamp(0, 1)
    ours = partial(pyops.binary_cross_entropy, reduction=reduction)
    per_channel = torch.rand(*shape[1:2], *[1] * (len(shape) - 2)) if shape[1:] else None
    for factor in None, torch.tensor(3.0), per_channel:
        peer = partial(F.binary_cross_entropy_with_logits, pos_weight=factor, reduction=reduction)
        moved = None if factor is None else backend(factor)
        assert_as_peer(backend, partial(ours, pos_weight=moved), peer, logits, target)
    for gamma in 2, 0.7:
        peer = partial(sigmoid_focal_loss, alpha=0.25, gamma=gamma, reduction=reduction)
        assert_as_peer(backend, partial(ours, alpha=0.25, gamma=gamma), peer, logits, target)


def test_small_binary_losses_keep_their_digits(backend):
    logits = torch.linspace(-60, 60, 241)
    found = pyops.binary_cross_entropy(*backend(logits, logits > 0), reduction="none")
    expected = F.softplus(-logits.double().abs())
    torch.testing.assert_close(found.cpu().double(), expected, rtol=2e-5, atol=0)


def test_dice_of_a_worked_example(backend):
    """Class 2 is absent. Class 0 has p = 0.5, 0.25 and t = 1, 0; class 1 has p = 0.25, 0.5."""
    logits = torch.tensor([[[0.5, 0.25], [0.25, 0.5], [0.25, 0.25]]]).log()
    loss = partial(pyops.dice_loss, *backend(logits, torch.tensor([[0, 1]])))
    assert loss().item() == pytest.approx(1 - 1 / 1.75)
    assert loss(smooth=1).item() == pytest.approx(1 - 2 / 2.75)
    assert loss(alpha=1, beta=1).item() == pytest.approx(1 - 0.5 / 1.25)
    assert loss(alpha=1, beta=0).item() == pytest.approx(1 - 0.5 / 0.75)
    assert loss(skip_absent=False).item() == pytest.approx(1 - 2 / 1.75 / 3)
    assert loss(cross_entropy=2).item() == pytest.approx(1 - 1 / 1.75 + 2 * math.log(2))


@pytest.mark.tiny
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 19, 37, 131), (37, 131)),
        ((1, 1, 130, 132), (130, 132)),
        ((1, 130, 3, 50), (3, 50)),
        ((1, 18, 11, 70), (44, 280)),
        ((1, 1, 40, 35), (80, 140)),
        ((2, 3, 2, 2), (70, 150)),
        ((1, 5, 40, 300), (7, 9)),
    ],
    ids=str,
)
def test_sizes_that_take_several_tiles(backend, shape, size, layout):
    logits = 2 * torch.randn(shape, dtype=torch.float64)
    target = labels(max(shape[1], 2), shape[0], *size)
    check = partial(assert_as_reference, backend, input=logits, target=target, layout=layout)
    check("dice_loss", activation="sigmoid", ignore_index=-100, cross_entropy=1, gamma=2)
    if shape[1] > 1:
        check("dice_loss", ignore_index=-100, cross_entropy=1, squared=True, per_image=True)
        check("upsample_cross_entropy", gamma=2)


@pytest.mark.backends("cpu")
@every_loss
@pytest.mark.parametrize("small", [(160, 200), (40, 50)])
def test_same_bits_at_any_thread_count(backend, loss, small):
    logits, target = torch.randn(1, 5, *small), labels(5, 1, 160, 200)
    with threads(1):
        expected = with_gradient(lambda x: loss(x, target), logits)
    with threads(5):
        assert_same(with_gradient(lambda x: loss(x, target), logits), expected)


@pytest.mark.parametrize("shape", [(2, 19, 5, 7), (21, 300), (1, 2, 40, 3, 3)], ids=str)
@pytest.mark.parametrize("gamma", [2, 0.5])
def test_softmax_focal_loss(backend, shape, gamma):
    logits, target = 3 * torch.randn(shape), labels(shape[1], shape[0], *shape[2:])
    options = {"weight": torch.rand(shape[1]), "pixel_weight": torch.rand(target.shape).round()}
    for reduction in "mean", "none":
        assert_as_reference(
            backend, "cross_entropy", logits, target, gamma=gamma, reduction=reduction, **options
        )


@every_loss
@both_sizes
def test_nothing_to_learn_from_gives_zeros(backend, loss, size):
    for logits, target in [
        (torch.full((2, 3, 5, 7), torch.nan), torch.full((2, *size), -100)),
        (torch.randn(0, 3, 5, 7), torch.zeros(0, *size).long()),
        (torch.randn(2, 3, 5, 7), torch.zeros(2, 0, 4).long()),
    ]:
        found = with_gradient(partial(loss, target=backend(target)), backend(logits))
        assert_same(found, tuple(backend(torch.zeros(()), torch.zeros_like(logits))))


@every_loss
@both_sizes
def test_logits_of_ten_thousand_give_finite_results(backend, loss, size):
    logits, target = 1e4 * torch.randn(2, 4, 5, 7).sign(), labels(3, 2, *size)
    logits[:, 3] = -1e4  # Absent, and not predicted at all.
    found = with_gradient(lambda x: loss(x, backend(target)), backend(logits))
    assert all(result.isfinite().all() for result in found)


@pytest.mark.parametrize("ignore_index", [0, 1])
def test_an_ignore_index_that_is_also_a_probability(backend, ignore_index):
    logits, masks = torch.randn(1, 2, 16, 32), torch.randint(2, (1, 2, 16, 32))
    assert_as_reference(backend, "binary_cross_entropy", logits, masks, ignore_index=ignore_index)


def test_empty_masks(backend):
    logits, empty = backend(torch.zeros(2, 1, 4, 4), torch.zeros(2, 4, 4))
    found = with_gradient(lambda x: sigmoid_dice(x, empty), logits)
    assert_same(found, (logits.new_zeros(()), logits * 0))
    scored = partial(sigmoid_dice, target=empty, skip_absent=False)
    assert [scored(logits).item(), scored(logits - 1e4).item()] == [1, 0]
    assert scored(logits, smooth=1).item() == pytest.approx(1 - 1 / 17)


@every_loss
def test_labels_may_have_a_channel_axis_and_be_volumes(backend, loss):
    logits, target = backend(torch.randn(2, 3, 4, 5, 6), labels(3, 2, 4, 5, 6))
    expected = loss(logits.flatten(2), target.flatten(1))
    assert_same([loss(logits, target), loss(logits, target[:, None])], [expected, expected])


@pytest.mark.parametrize("logit_type", [torch.float32, torch.bfloat16], ids=str)
def test_targets_of_any_type(backend, logit_type):
    logits, target = backend(torch.randn(2, 2, 5, 7).to(logit_type), torch.randint(2, (2, 2, 5, 7)))
    for loss, given in (pyops.dice_loss, target[:, 0]), (pyops.binary_cross_entropy, target):
        for dtype in *FLOATS, *INTEGERS, torch.bool:
            assert_same(loss(logits, given.to(dtype)), loss(logits, given))


@both_sizes
@pytest.mark.parametrize(
    ("loss", "channels", "value", "allowed"),
    [
        (pyops.dice_loss, 1, 6, r"in \[0, 6\), got 6"),
        (pyops.dice_loss, 1, 0.5, r"in \[0, 6\), got 0.5"),
        (sigmoid_dice, 1, -1, r"in \[0, 6\), got -1"),
        (sigmoid_dice, 6, torch.nan, "from 0 to 1, got nan"),
        (pyops.binary_cross_entropy, 6, 255, "from 0 to 1, got 255"),
    ],
)
def test_wrong_targets(backend, size, loss, channels, value, allowed):
    target = torch.zeros(2, channels, *size)
    index = target.numel() - 9
    target.view(-1)[index] = value
    with backend.raises_wrong_value(f"target at flat index {index} must be .*{allowed}"):
        found = with_gradient(lambda x: loss(x, backend(target)), backend(torch.randn(2, 6, 5, 7)))
        assert all(result.isnan().any() for result in found)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dice_loss", {"input": torch.ones(2, 1, 4, 4)}, 'activation="sigmoid"'),
        ("dice_loss", {"target": torch.ones(2, 3, 4, 4)}, "must be class indices"),
        ("dice_loss", {"target": torch.ones(2, 2, 4, 4)}, "1 or 3 channels"),
        ("dice_loss", {"target": torch.ones(3, 4, 4)}, r"target must have shape \[2, H, W\]"),
        ("dice_loss", {"activation": "tanh"}, "activation must be"),
        ("dice_loss", {"smooth": -1}, "smooth must be finite and at least 0, got -1"),
        ("dice_loss", {"gamma": 2}, "gamma must be 0 unless cross_entropy"),
        ("dice_loss", {"weight": torch.ones(2)}, r"weight must have shape \[3\]"),
        ("binary_cross_entropy", {"gamma": math.nan}, "gamma must be finite"),
        ("binary_cross_entropy", {"alpha": -1}, "alpha must be None or from 0 to 1, got -1"),
        ("binary_cross_entropy", {"reduction": "max"}, "reduction must be"),
        (
            "binary_cross_entropy",
            {"pos_weight": torch.ones(4)},
            r"pos_weight must have shape \[3\]",
        ),
        ("binary_cross_entropy", {"pos_weight": torch.ones(3, 1)}, "one for each channel"),
        ("binary_cross_entropy", {"pixel_weight": torch.ones(2, 4)}, "pixel_weight must have"),
        ("cross_entropy", {"gamma": -1}, "gamma must be finite and at least 0, got -1"),
        ("cross_entropy", {"gamma": 2, "label_smoothing": 0.1}, "label_smoothing must be 0"),
    ],
)
def test_wrong_arguments(name, options, message):
    arguments = {"input": torch.ones(2, 3, 4, 4), "target": torch.ones(2, 4, 4).long()}
    with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
        getattr(pyops, name)(**arguments | options)


def test_a_soft_target_that_wants_a_gradient_is_refused():
    with pytest.raises(ValueError, match=r"^binary_cross_entropy: target must not require"):
        pyops.binary_cross_entropy(torch.ones(3), torch.ones(3, requires_grad=True))


@pytest.mark.parametrize(
    ("module", "function", "options"),
    [
        ("DiceLoss", "dice_loss", {"weight": torch.rand(3), "smooth": 1, "cross_entropy": 0.5}),
        ("BinaryCrossEntropyLoss", "binary_cross_entropy", {"pos_weight": torch.rand(3)}),
        ("BinaryCrossEntropyLoss", "binary_cross_entropy", {"gamma": 2, "alpha": 0.25}),
        ("CrossEntropyLoss", "cross_entropy", {"gamma": 2}),
        ("UpsampleCrossEntropyLoss", "upsample_cross_entropy", {"gamma": 2}),
    ],
)
def test_modules(module, function, options):
    logits, target = torch.randn(2, 3, 4, 4).double(), torch.randint(3, (2, 4, 4))
    loss = getattr(pyops.nn, module)(**options).double()
    assert_same(loss(logits, target), getattr(pyops, function)(logits, target, **options))
    assert [*loss.state_dict()] == [name for name in options if name.endswith("weight")]


@both_sizes
@pytest.mark.parametrize("layout", ["contiguous", "spread"])
def test_one_channel_is_cut_at_zero(backend, size, layout):
    logits, target = torch.randn(2, 1, 5, 7).round(), torch.randint(2, (2, *size))
    logits[0, 0, 0, 0] = torch.nan
    logits, target = LAYOUTS[layout](backend(logits)), backend(target)
    expected = pyops.upsample_argmax(torch.cat([torch.zeros_like(logits), logits], 1), size)
    assert_same(pyops.upsample_argmax(logits, size), expected)
    matrix = pyops.confusion_matrix(expected, target, 2)
    for prediction in logits, expected, expected[:, None]:
        for truth in target, target[:, None]:
            assert_same(pyops.confusion_matrix(prediction, truth, 2), matrix)
    metric = MeanIoU(2).to(backend.device)
    metric.update(logits, target[:, None])
    assert_same(metric.scores().matrix, matrix)
    with pytest.raises(ValueError, match="num_classes must be 2 for logits of one channel, got 1"):
        pyops.confusion_matrix(logits, target, 1)
