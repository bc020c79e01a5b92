"""The swapped losses of segmentation_models_pytorch and MONAI, with each of their options."""

import copy

import pytest
import torch

import pyops
from tests.helpers import Recorder, assert_matches, assert_same, with_gradient
from tests.patching.examples.losses import SMP, build

SIZE = 5, 6


def made(library, name, **options):
    pytest.importorskip(library)
    return build(library, name, **options)


def soft_masks(channels):
    return (torch.rand(2, channels, *SIZE, dtype=torch.float64) * 2 - 0.5).clamp(0, 1)


def assert_swapped_and_equal(stock, channels, target):
    patched = copy.deepcopy(stock)
    assert not pyops.patch(patched).skipped
    logits = 2 * torch.randn(2, channels, *SIZE, dtype=torch.float64)
    with Recorder("pyops") as recorder:
        found = with_gradient(lambda x: patched(x, target), logits)
    assert [call[0].name() for call in recorder.calls].count("pyops::class_sums") == 1
    for ours, theirs in zip(found, with_gradient(lambda x: stock(x, target), logits), strict=True):
        assert_matches(ours, theirs, scale=1e5)  # MONAI's one-hot labels are float32.


@pytest.mark.parametrize("mode", ["binary", "multilabel", "multiclass"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DiceLoss", {}),
        ("DiceLoss", {"log_loss": True, "smooth": 1, "ignore_index": 255}),
        ("DiceLoss", {"classes": [1, 3], "class_weights": [1, 2, 3, 4]}),
        ("JaccardLoss", {"ignore_index": 255, "eps": 30}),
        ("JaccardLoss", {"classes": [0, 2], "class_weights": [1, 2, 3, 4]}),
        ("TverskyLoss", {"alpha": 0.3, "beta": 0.9, "gamma": 1.5}),
        ("FocalLoss", {}),
        ("FocalLoss", {"alpha": 0.25, "gamma": 1.5, "reduction": "sum"}),
        ("FocalLoss", {"ignore_index": 255}),
        ("FocalLoss", {"class_weights": [1, 2, 3, 4]}),
    ],
    ids=str,
)
def test_smp(mode, name, options):
    if mode == "binary" and "class_weights" in options:
        pytest.skip("the library refuses class weights for one class")
    if (mode, name) == ("multilabel", "FocalLoss") and "ignore_index" in options:
        pytest.skip("the library fails on this")
    channels = 1 if mode == "binary" else 4
    target = torch.randint(3, (2, *SIZE)) if mode == "multiclass" else soft_masks(channels)
    if "ignore_index" in options:
        target[0, ..., :2] = 255
    assert_swapped_and_equal(made(SMP, name, mode=mode, **options), channels, target)


@pytest.mark.parametrize(
    ("channels", "activation"),
    [
        (4, {"softmax": True, "to_onehot_y": True}),
        (4, {"sigmoid": True, "to_onehot_y": True}),
        (4, {"sigmoid": True}),
        (1, {"sigmoid": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DiceLoss", {"soft_label": True, "reduction": "none"}),
        ("DiceLoss", {"batch": True, "reduction": "none", "weight": 2}),
        ("DiceLoss", {"squared_pred": True, "jaccard": True, "smooth_nr": 0, "smooth_dr": 1}),
        ("DiceCELoss", {}),
        ("DiceCELoss", {"batch": True, "reduction": "sum", "lambda_dice": 2, "lambda_ce": 0.3}),
        ("DiceCELoss", {"weight": "random"}),
    ],
    ids=str,
)
def test_monai(channels, activation, name, options):
    if options.get("weight") == "random":
        weight = torch.rand(channels, dtype=torch.float64)
        options = {"weight": weight, "include_background": channels == 1}
    has_indices = "to_onehot_y" in activation
    target = torch.randint(3, (2, 1, *SIZE)).float() if has_indices else soft_masks(channels)
    assert_swapped_and_equal(made("monai", name, **activation, **options), channels, target)


@pytest.mark.parametrize("name", ["DiceLoss", "DiceCELoss"])
def test_monai_still_refuses_negative_weights(name):
    weight = torch.tensor([1.0, -2, 3])
    loss = made("monai", name, softmax=True, to_onehot_y=True, weight=weight)
    assert pyops.patch(loss).changed
    with pytest.raises(ValueError, match="should be no less than 0"):
        loss(torch.randn(2, 3, *SIZE), torch.randint(3, (2, 1, *SIZE)))


def test_monais_own_tensors_take_one_sweep_for_both_losses():
    stock = made("monai", "DiceCELoss", softmax=True, to_onehot_y=True)
    from monai.data import MetaTensor

    patched = copy.deepcopy(stock)
    pyops.patch(patched)
    logits, target = torch.randn(2, 3, 4, 4, 4), MetaTensor(torch.randint(3, (2, 1, 4, 4, 4)))
    with Recorder("aten") as recorder:
        patched(logits, target)
    assert not [call for call in recorder.calls if "softmax" in call[0].name()]
    results = [
        with_gradient(lambda x, loss=loss: loss(x.as_subclass(MetaTensor), target), logits)
        for loss in (patched, stock)
    ]
    for ours, theirs in zip(*results, strict=True):
        assert_matches(ours.as_subclass(torch.Tensor), theirs.as_subclass(torch.Tensor))


@pytest.mark.parametrize(
    ("library", "name", "options", "reason"),
    [
        (SMP, "DiceLoss", {"from_logits": False}, "from_logits=False"),
        (SMP, "FocalLoss", {"normalized": True}, "normalized=True"),
        (SMP, "FocalLoss", {"reduced_threshold": 0.5}, "reduced_threshold=0.5"),
        (SMP, "FocalLoss", {"reduction": "none"}, "reduction='none'"),
        ("monai", "DiceLoss", {}, "neither sigmoid=True nor softmax=True"),
        ("monai", "DiceLoss", {"softmax": True}, "to_onehot_y=False"),
        ("monai", "DiceLoss", {"sigmoid": True, "ignore_index": 255}, "ignore_index=255"),
        ("monai", "DiceCELoss", {"sigmoid": True, "label_smoothing": 0.1}, "label_smoothing=0.1"),
    ],
)
def test_options_without_a_kernel_are_reported(library, name, options, reason):
    mode = {"mode": "multilabel"} if library == SMP else {}
    report = pyops.patch(made(library, name, **mode, **options))
    assert [reason in entry.reason for entry in report.skipped] == [True]


def test_a_later_setting_and_a_target_that_learns_go_to_the_library():
    stock = made(SMP, "DiceLoss", mode="multilabel")
    patched = copy.deepcopy(stock)
    pyops.patch(patched)
    logits, target = torch.rand(2, 3, *SIZE), torch.rand(2, 3, *SIZE, requires_grad=True)
    assert_same(patched(logits, target), stock(logits, target))
    patched.from_logits = stock.from_logits = False
    assert_same(patched(logits, target.detach()), stock(logits, target.detach()))


@pytest.mark.parametrize(
    ("library", "options"),
    [(SMP, {"mode": "binary"}), ("monai", {"sigmoid": True})],
)
def test_sizes_that_differ_stay_an_error(library, options):
    loss = made(library, "DiceLoss", **options)
    pyops.patch(loss)
    with pytest.raises(AssertionError):
        loss(torch.randn(2, 1, 4, 4), torch.ones(2, 1, 8, 8))
