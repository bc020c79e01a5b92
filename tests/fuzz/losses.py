"""Generated calls of the binary and Dice losses."""

import torch

import pyops
from pyops import reference
from pyops.ops._arguments import sum_dtype
from tests.fuzz.compare import assert_agrees, largest
from tests.helpers import FLOATS, with_gradient


def _logits_and_target(source, softmax, ignore_index):
    """Also whether the target has a wrong value."""
    classes, *size = source.sides(source.one_of(1, 2, 3, 3, 3, 4))
    classes = max(classes, 2) if softmax else source.one_of(1, classes)
    logits = source.values(source.items(), classes, *size, scale=source.one_of(1, 4))
    if len(size) == 2 and source.chance(0.5):
        size = source.sides(2, room=4 * source.room / classes)
    if softmax or (classes > 1 and source.chance(0.4)):
        shape = source.one_of((len(logits), *size), (len(logits), 1, *size))
        return logits, *source.labels(shape, classes, ignore_index)
    masks, wrong = source.labels((len(logits), classes, *size), 2, ignore_index)
    if not wrong and source.chance(0.5):
        soft = masks.double().where(masks.long() != 1, torch.rand(masks.shape).double())
        masks = soft.to(source.choice(FLOATS))
    return logits, masks, wrong


def _check(source, name, logits, target, wrong, options):
    def call(function, move):
        moved = {key: move(v) if torch.is_tensor(v) else v for key, v in options.items()}
        return with_gradient(lambda x: function(x, move(target), **moved), move(logits))

    def expected(dtype):
        return call(getattr(reference, name), lambda t: t.to(dtype) if t.is_floating_point() else t)

    if wrong:
        with source.backend.raises_wrong_value("target"):
            call(getattr(pyops, name), source.place)
        return
    loss, gradient = call(getattr(pyops, name), source.place)
    if not logits.isfinite().all() or largest(logits) > 1e3:
        return  # Rounding then decides the result. Such calls are made for their memory accesses.
    exact, rounded = expected(torch.float64), expected(sum_dtype(logits))
    steepness = max(*logits.shape[2:], 30, 30) / 30
    assert_agrees(loss, exact[0], [rounded[0]], steepness)
    assert_agrees(gradient, exact[1], [rounded[1]], 1e-3 + largest(exact[1]) * steepness)


def _class_weights(source, logits):
    weights = (torch.rand(logits.shape[1]) + 0.1).to(source.choice(FLOATS))
    return source.one_of(None, weights)


def binary_cross_entropy(source):
    ignore_index = source.one_of(None, 255, -100)
    logits, target, wrong = _logits_and_target(source, False, ignore_index)
    factors = (torch.rand(target.shape) * 4).floor().to(source.choice(FLOATS))
    options = {
        "ignore_index": ignore_index,
        "pos_weight": _class_weights(source, logits),
        "pixel_weight": source.one_of(None, None, factors, factors > 1),
        "gamma": source.one_of(0, 0, 2, 0.5, 3),
        "alpha": source.one_of(None, 0.25),
        "reduction": source.one_of("none", "mean", "sum", "mean_all"),
        "align_corners": source.chance(0.5),
    }
    _check(source, "binary_cross_entropy", logits, target, wrong, options)


def dice_loss(source):
    softmax, ignore_index = source.chance(0.6), source.one_of(None, 255, -100)
    logits, target, wrong = _logits_and_target(source, softmax, ignore_index)
    options = {
        "activation": "softmax" if softmax else "sigmoid",
        "ignore_index": ignore_index,
        "weight": _class_weights(source, logits),
        "smooth": source.one_of(0, 1e-5, 1),
        "include_background": logits.shape[1] == 1 or source.chance(0.7),
        **source.one_of({}, {"alpha": 1, "beta": 1}, {"alpha": 0.3, "beta": 0.7}),
        **source.one_of({}, {"cross_entropy": 0.5}, {"cross_entropy": 1, "gamma": 2}),
    }
    for flag in "per_image", "squared", "skip_absent", "align_corners":
        options[flag] = source.chance(0.5)
    _check(source, "dice_loss", logits, target, wrong, options)


CALLS = (binary_cross_entropy, dice_loss)
