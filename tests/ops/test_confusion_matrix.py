"""Argmax, the confusion matrix and IoU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import FLOATS, INTEGERS, LAYOUTS, assert_same

layouts = st.sampled_from(list(LAYOUTS.values()))


@given(
    st.lists(st.integers(0, 23), min_size=1, max_size=3),
    st.integers(1, 120),
    st.sampled_from(INTEGERS),
    st.sampled_from(INTEGERS),
    st.sampled_from([None, 0, 127]),
    layouts,
)
def test_labels_of_any_shape_and_type(
    backend, shape, classes, dtype, other_dtype, ignore_index, layout
):
    torch.manual_seed(0)
    prediction, target = torch.randint(classes, (2, *shape))
    if ignore_index is not None:
        target[torch.rand(shape) < 0.2] = ignore_index
    moved = layout(backend(prediction)).to(dtype), layout(backend(target)).to(other_dtype)
    assert_same(
        pyops.confusion_matrix(*moved, classes, ignore_index=ignore_index).cpu(),
        reference.confusion_matrix(prediction, target, classes, ignore_index=ignore_index),
    )


@pytest.mark.tiny
@pytest.mark.parametrize("classes", [2, 19, 60, 150, 1000])
@pytest.mark.parametrize("skew", [0, 0.99])
def test_every_way_of_counting(backend, classes, skew):
    prediction, target = torch.randint(classes, (2, 3, 160, 161)) * (
        torch.rand(3, 160, 161) >= skew
    )
    expected = reference.confusion_matrix(prediction, target, classes, ignore_index=1)
    with threads(3):
        assert_same(
            pyops.confusion_matrix(*backend(prediction, target), classes, ignore_index=1).cpu(),
            expected,
        )


@given(
    st.integers(2, 130), st.lists(st.integers(1, 9), max_size=3), st.sampled_from(FLOATS), layouts
)
def test_logits_with_ties_and_non_finite_values(backend, classes, spatial, dtype, layout):
    torch.manual_seed(0)
    logits = torch.randn(3, classes, *spatial).round().to(dtype)
    for value in (torch.nan, torch.inf, -torch.inf):
        logits[torch.rand(logits.shape) < 0.3 / classes] = value
    logits[0] = -torch.inf
    target = torch.randint(classes, (3, *spatial))
    assert_same(
        pyops.confusion_matrix(layout(backend(logits)), backend(target), classes).cpu(),
        reference.confusion_matrix(logits.argmax(1), target, classes),
    )


@given(
    st.integers(2, 35),
    st.tuples(*[st.integers(1, 12)] * 2),
    st.tuples(st.integers(1, 40), st.integers(1, 200)),
    st.booleans(),
    st.sampled_from(FLOATS),
    layouts,
)
def test_resized_logits(backend, classes, small, large, align_corners, dtype, layout):
    torch.manual_seed(0)
    logits, target = torch.randn(2, classes, *small).to(dtype), torch.randint(classes, (2, *large))
    moved = layout(backend(logits))
    picked = pyops.upsample_argmax(moved, large, align_corners=align_corners).cpu()
    exact = reference.upsample(logits.double(), large, align_corners)
    assert (exact.amax(1) - exact.gather(1, picked[:, None])[:, 0]).max() < 1e-5
    assert_same(
        pyops.confusion_matrix(moved, backend(target), classes, align_corners=align_corners).cpu(),
        reference.confusion_matrix(picked, target, classes),
    )


def test_resized_ties_and_masked_classes(backend):
    logits = backend(torch.randn(1, 1, 3, 3)).repeat(1, 20, 1, 1)
    logits[:, :9] = -torch.inf
    assert pyops.upsample_argmax(logits, (9, 12)).unique().tolist() == [9]


@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 0, 3), (2, 3, 0)])
def test_empty(backend, shape):
    logits, target = backend(torch.randn(shape[0], 3, 2, 2), torch.zeros(shape, dtype=torch.int64))
    assert pyops.upsample_argmax(logits, shape[1:]).shape == shape
    assert_same(pyops.confusion_matrix(logits, target, 3), target.new_zeros(3, 3))


def test_out_is_added_to_exactly(backend):
    labels, out = backend(torch.tensor([True, False, True]), torch.full((2, 2), 2**53))
    view, version = out.T, out._version
    assert pyops.confusion_matrix(labels, labels | True, 2, out=view) is view
    assert (out - 2**53).tolist() == [[0, 1], [0, 2]]
    assert out._version > version


@pytest.mark.backends("cpu", "cuda")
def test_out_under_compile(backend):
    labels, out = backend(torch.tensor([0, 1, 1]), torch.ones(2, 2, dtype=torch.int64))
    add = torch.compile(
        lambda: pyops.confusion_matrix(labels, labels, 2, out=out),
        fullgraph=True,
        backend="aot_eager",
    )
    add()
    assert out.tolist() == [[2, 1], [1, 3]]


@pytest.mark.backends("cpu", "cuda")
def test_a_count_past_2_to_the_32(backend):
    labels = backend(torch.ones(1, 2**20, dtype=torch.uint8)).expand(2**12 + 1, -1)
    assert pyops.confusion_matrix(labels, labels, 2)[1, 1] == 2**32 + 2**20


@pytest.mark.tiny
@pytest.mark.parametrize("name", ["prediction", "target"])
@pytest.mark.parametrize("label", [3, -1, 2**32])
def test_a_wrong_label(backend, name, label):
    given = {key: backend(torch.ones(2, 50, dtype=torch.int64)) for key in ("prediction", "target")}
    given[name][1, 7] = label
    out = backend(torch.zeros(3, 3, dtype=torch.int64))
    with backend.raises_wrong_value(
        rf"^confusion_matrix: {name} at flat index 57 .* 3\), got {label}"
    ):
        pyops.confusion_matrix(**given, num_classes=3, out=out)
    assert out.sum() == out[1, 1] == (99 if backend.latches else 0)


def test_a_prediction_under_an_ignored_target_may_be_anything(backend):
    labels = backend(torch.tensor([0, 255], dtype=torch.uint8))
    assert pyops.confusion_matrix(labels, labels, 2, ignore_index=255).tolist() == [[1, 0], [0, 0]]


def test_iou():
    matrix = torch.tensor([[3, 1, 0, 1], [2, 4, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    assert_same(pyops.iou(matrix), torch.tensor([3 / 7, 4 / 7, torch.nan, 0]))
    with pytest.raises(ValueError, match=r"^iou: matrix must have shape \[C, C\], got .* \[2, 4\]"):
        pyops.iou(matrix[:2])


LOGITS, LABELS = torch.zeros(2, 3, 4, 4), torch.zeros(2, 4, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prediction": LOGITS[:, :1]}, "num_classes must be 2 for logits of one channel, got 3"),
        (
            {"prediction": LOGITS[:, :2]},
            r"prediction must have 3 classes in dimension 1, got \[2, 2,",
        ),
        ({"prediction": LABELS.float()}, "a floating prediction must be logits"),
        ({"prediction": LABELS[:, :2]}, r"prediction must have shape \[2, 4, 4\] like target"),
        ({"target": LABELS.float()}, "target must be of an integer type or bool, got float32"),
        ({"num_classes": 0}, "num_classes must be from 1 to 32768, got 0"),
        ({"num_classes": 2**20}, "num_classes must be from 1 to 32768"),
        (
            {"out": torch.zeros(3, 3)},
            r"out must be a torch.int64 .* \[3, 3\] on cpu, got a torch.float32",
        ),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=f"^confusion_matrix: {message}"):
        pyops.confusion_matrix(
            **{"prediction": LOGITS, "target": LABELS, "num_classes": 3, **change}
        )


@pytest.mark.parametrize(
    ("input", "size", "message"),
    [
        (LOGITS[:, :0], 4, "input must have from 1"),
        (LOGITS[0], 4, r"input must have shape \[N, C, h, w\]"),
        (LOGITS[:, :, :0], 4, "input must have a height and width from 1"),
        (LOGITS, -1, "size must have a height and width from 0"),
    ],
)
def test_wrong_argmax_arguments(input, size, message):
    with pytest.raises(ValueError, match=f"^upsample_argmax: {message}"):
        pyops.upsample_argmax(input, size)
