"""A patched model still works on a GPU that pyops cannot use."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torchvision

import pyops
from pyops import _libraries, reference
from tests.helpers import Recorder, assert_same
from tests.patching import detectors
from tests.patching.pairs import called_operators, stock_and_patched

pytestmark = pytest.mark.backends("cpu", "cuda")


@pytest.fixture(autouse=True)
def _problem(monkeypatch):
    monkeypatch.setattr(_libraries, "CUDA_PROBLEM", "the driver is too old")


@contextlib.contextmanager
def on_a_gpu(backend, allowed=()):
    """Without a GPU, every tensor says that it is on one. Only the `allowed` ops may be called."""
    disguise = mock.patch.object(torch.Tensor, "is_cuda", True, create=True)
    with (
        disguise if backend.name == "cpu" else contextlib.nullcontext(),
        Recorder("pyops") as recorder,
    ):
        yield
    assert {operator.name() for operator, _ in recorder.calls} == set(allowed)


def moved(backend, values):
    return torch.utils._pytree.tree_map(backend, values)


@pytest.mark.parametrize("kind", ["MaskRCNN", "KeypointRCNN"])
def test_a_detector_that_is_patched_on_the_cpu_and_then_moved(backend, kind):
    models = stock_and_patched(detectors.small(kind))
    images, targets = detectors.generated()
    assert "pyops::multiscale_roi_align" in called_operators(models[1], images)
    images, targets = moved(backend, (images, targets))
    with on_a_gpu(backend):
        expected, actual = [
            (model(images), detectors.losses_and_gradients(model, images, targets)[0])
            for model in [model.to(backend.device) for model in models]
        ]
    torch.testing.assert_close(actual, expected)


@torch.no_grad()
def test_masks_keep_the_form_that_was_asked_for(backend):
    model, images = detectors.small().to(backend.device), moved(backend, detectors.generated()[0])
    expected = model(images)[0]["masks"] > 0.5
    pyops.patch(model, masks="bool")
    with on_a_gpu(backend):
        assert_same(model(images)[0]["masks"], expected)
    pyops.patch(model, masks="rle")
    with on_a_gpu(backend, allowed=["pyops::dense_edges"]):  # On copies on the CPU.
        encoded = model(images)[0]["masks"]
    decoded = reference.decode_rle(encoded)
    assert (decoded != expected[:, 0].cpu()).sum() <= 2 < decoded.sum()


def test_logits_stay_at_low_resolution(backend):
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    pyops.patch(model.eval().to(backend.device), logits="low_res_always")
    with on_a_gpu(backend):
        assert model(backend(torch.rand(1, 3, 32, 32)))["out"].shape == (1, 21, 4, 4)


def test_a_module_without_weights(backend):
    stock, patched = stock_and_patched(torchvision.ops.RoIPool(2, 0.5))
    input, rois = backend(torch.randn(1, 2, 8, 8), torch.tensor([[0, 1, 1, 6, 7.0]]))
    with on_a_gpu(backend):
        assert_same(patched(input=input, rois=rois), stock(input, rois))


def test_the_choice_breaks_no_graph():
    pooler = torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2)
    pooler.weight = torch.nn.Parameter(torch.ones(1))
    pyops.patch(pooler)
    arguments = {"0": torch.randn(1, 2, 8, 8)}, [torch.tensor([[1, 1, 20, 27.0]])], [(32, 32)]
    compiled = torch.compile(pooler, fullgraph=True, backend="eager")
    assert_same(compiled(*arguments), pooler(*arguments))


def test_processors(backend):
    transformers = pytest.importorskip("transformers")
    sam = stock_and_patched(transformers.Sam2ImageProcessor())
    segformer = stock_and_patched(transformers.SegformerImageProcessor())
    logits, sizes = backend(torch.randn(1, 3, 8, 8)), [(20, 31)]
    outputs = SimpleNamespace(logits=logits)
    with on_a_gpu(backend):
        assert_same(*[own.post_process_masks([logits], sizes) for own in sam])
        assert_same(*[own.post_process_semantic_segmentation(outputs, sizes) for own in segformer])


def test_there_is_nothing_to_check(backend):
    with on_a_gpu(backend):
        pyops.check(backend.device)


@pytest.mark.parametrize("gpus", [0, 1])
def test_the_report_says_so_where_there_is_a_gpu(gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    report = pyops.patch(torchvision.ops.RoIPool(2, 0.5))
    note = "On CUDA the library's own ops still run, because the driver is too old."
    assert str(report).splitlines()[2:] == [note] * gpus
    assert len(report.changed) == 1
