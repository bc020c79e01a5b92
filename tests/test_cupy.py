"""pyops.cupy on a GPU, and without one its conversions, with NumPy standing in for CuPy."""

import contextlib
import importlib
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch

import pyops
from tests.helpers import assert_same
from tests.ops.samples import random_boxes

pytestmark = pytest.mark.backends("cpu", "cuda")


def from_dlpack(source):
    """As CuPy's on its per-thread default stream, which is number 2. It also takes a capsule."""
    capsule = source.__dlpack__(stream=2) if hasattr(source, "__dlpack__") else source
    return torch.from_dlpack(capsule).numpy()


@contextlib.contextmanager
def numpy_as_cupy():
    module = types.ModuleType("cupy")
    vars(module).update(vars(np), cuda=mock.Mock(), from_dlpack=from_dlpack, __name__="cupy")
    with (
        mock.patch.dict(sys.modules, cupy=module),
        mock.patch.multiple(torch.cuda, ExternalStream=mock.Mock(), stream=contextlib.nullcontext),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
    ):
        yield module


def forget_pyops_cupy():
    sys.modules.pop("pyops.cupy", None)
    vars(pyops).pop("cupy", None)


@pytest.fixture
def xp(backend):
    """The array library, and pyops.cupy on it."""
    with (
        contextlib.nullcontext(pytest.importorskip("cupy"))
        if backend.name == "cuda"
        else numpy_as_cupy() as library
    ):
        forget_pyops_cupy()
        yield library, importlib.import_module("pyops.cupy")
    forget_pyops_cupy()


def test_results_are_those_on_tensors(backend, xp):
    library, ops = xp
    maps, boxes, scores = backend(torch.rand(1, 3, 9, 9), random_boxes(5, 9, 9), torch.rand(5))
    cells, shapes = backend(torch.rand(1, 12, 2, 4), torch.tensor([[3, 4]]))
    points = backend(torch.rand(1, 5, 2, 1, 3, 2))
    for name, arguments in [
        ("roi_align", (maps, [boxes], 2)),
        ("nms", (boxes, scores, 0.3)),
        ("deformable_attention", (cells, shapes, points, points[..., 0])),
        ("box_iou_rotated", (maps[0, 0, :, :5], maps[0, 1, :, :5])),
        ("nms_rotated", (maps[0, 0, :5, :5], scores, 0.3)),
        ("masks_to_boxes", (maps[0] > 0.9,)),
        ("decode_rle", (pyops.encode_rle(maps[0] > 0.5), backend.device)),
        ("decode_heatmaps", (maps,)),
        ("cross_entropy", (maps, maps.argmax(1))),
        ("binary_cross_entropy", (maps, maps > 0.5)),
        ("dice_loss", (maps, maps.argmax(1))),
        ("mask_iou", (maps[0] > 0.5, maps[0] > 0.3)),
    ]:
        arrays = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: library.asarray(tensor.cpu().numpy()), arguments
        )
        actual = torch.utils._pytree.tree_map(
            torch.from_dlpack, found := getattr(ops, name)(*arrays)
        )
        assert isinstance(torch.utils._pytree.tree_leaves(found)[0], library.ndarray)
        assert_same(actual, getattr(pyops, name)(*arguments))


def test_out_is_written_in_place_and_reversed_views_are_read(backend, xp):
    library, ops = xp
    labels, out = library.asarray([0, 0, 1]), library.zeros((2, 2), dtype="int64")
    assert ops.confusion_matrix(labels[::-1], labels, 2, out=out) is out
    assert out.tolist() == [[1, 1], [1, 0]]
    with pytest.raises(ValueError, match="no negative stride"):
        ops.confusion_matrix(labels, labels, 2, out=out[::-1])


@pytest.mark.parametrize("per_thread", [False, True])
def test_work_is_ordered_on_cupys_stream(backend, xp, per_thread):
    if backend.name != "cuda":
        pytest.skip("needs a GPU")
    cupy, ops = xp
    with cupy.cuda.Stream.ptds if per_thread else cupy.cuda.Stream(non_blocking=True):
        labels = cupy.zeros(2**27, dtype="uint8")
        for _ in range(101):  # Enough queued work for another stream to overtake.
            labels ^= 1
        assert (ops.confusion_matrix(labels, labels, 2) + 1).tolist() == [[1, 1], [1, 2**27 + 1]]
