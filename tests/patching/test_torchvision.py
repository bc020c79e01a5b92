"""A patched R-CNN gives the stock one's results."""

import copy

import pytest
import torch
import torchvision

import pyops
from tests.helpers import Recorder, assert_same
from tests.patching import detectors

real_backends = pytest.mark.backends("cpu", "cuda")
both_kinds = pytest.mark.parametrize("kind", ["FasterRCNN", "MaskRCNN"])


def stock_and_patched(model, **options):
    patched = copy.deepcopy(model)
    pyops.patch(patched, **options)
    return model, patched


def on_device(backend, model, images, targets):
    """In float64, where rounding cannot flip a ReLU, NMS or a box's truncation."""

    def move(tensor):
        return tensor.to(backend.device, torch.float64 if tensor.is_floating_point() else None)

    images, targets = torch.utils._pytree.tree_map(move, (images, targets))
    return model.to(backend.device, torch.float64), images, targets


@real_backends
@both_kinds
@torch.no_grad()
def test_detections_on_real_photos(backend, data, kind):
    photos, _ = detectors.coco(data, 4)
    stock, patched = stock_and_patched(detectors.small(kind, photos[0], 320).to(backend.device))
    photos = [photo.to(backend.device) for photo in photos]
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected, actual = stock(photos), patched(photos)
    assert [len(found["boxes"]) for found in expected] == [10] * 4
    assert [list(found) for found in actual] == [list(found) for found in expected]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-4)


@real_backends
@both_kinds
def test_losses_and_gradients_on_real_photos(backend, data, kind):
    photos, targets = detectors.coco(data, 2)
    model, photos, targets = on_device(
        backend, detectors.small(kind, photos[0], 160), photos, targets
    )
    expected, actual = [
        detectors.losses_and_gradients(model, photos, targets) for model in stock_and_patched(model)
    ]
    assert all(loss > 0 for loss in expected[0].values())
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)


@real_backends
def test_a_generated_scene(backend):
    model, images, targets = on_device(backend, detectors.small(), *detectors.generated())
    expected, actual = [
        (model(images), detectors.losses_and_gradients(model, images, targets))
        for model in stock_and_patched(model)
    ]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)


def test_torchvisions_roi_align_is_never_called():
    _, patched = stock_and_patched(detectors.small())
    images, targets = detectors.generated()
    with Recorder() as recorder:
        patched(images)
        detectors.losses_and_gradients(patched, images, targets)
    names = {operator.name() for operator, _ in recorder.calls}
    assert {"pyops::multiscale_roi_align", "pyops::roi_align", "pyops::paste_masks"} <= names
    assert not [name for name in names if name.startswith("torchvision::") and "roi" in name]


@torch.no_grad()
def test_bool_masks():
    model, (images, _) = detectors.small(), detectors.generated()
    floats, bools = [stock_and_patched(model, masks=m)[1](images)[0] for m in ("float", "bool")]
    assert 0 < bools["masks"].sum() < bools["masks"].numel()
    assert_same(bools, {**floats, "masks": floats["masks"] > 0.5})


def test_no_detections_and_no_objects():
    images, targets = detectors.generated()
    targets = [{name: tensor[:0] for name, tensor in targets[0].items()}]
    model = detectors.small()
    model.roi_heads.score_thresh = 2
    expected, actual = [
        (model(images), detectors.losses_and_gradients(model, images, targets)[0])
        for model in stock_and_patched(model)
    ]
    assert actual[0][0]["masks"].shape == (0, 1, 80, 100)
    torch.testing.assert_close(actual, expected)


@real_backends
def test_autocast(backend):
    model, images, targets = on_device(backend, detectors.small(), *detectors.generated())
    targets[0]["boxes"], images = targets[0]["boxes"].float(), [images[0].float()]
    with torch.autocast(backend.device, torch.bfloat16):
        (found, expected), (found_too, actual) = [
            (model(images)[0], detectors.losses_and_gradients(model, images, targets)[0])
            for model in stock_and_patched(model.float())
        ]
    assert found_too["masks"].shape == found["masks"].shape
    assert [t.dtype for t in found_too.values()] == [t.dtype for t in found.values()]
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0)


@torch.no_grad()
def test_a_small_first_image_does_not_spoil_later_ones():
    images, _ = detectors.generated()
    model = detectors.small()
    model.roi_heads.box_roi_pool.scales = model.roi_heads.mask_roi_pool.scales = None
    stock, patched = stock_and_patched(model)
    patched([torch.rand(3, 20, 140)])
    torch.testing.assert_close(patched(images), stock(images), rtol=1e-4, atol=2e-4)


def test_a_bare_roi_align_module():
    input, boxes = torch.randn(1, 2, 8, 8), torch.tensor([[0, 1, 1, 6, 7.0]])
    stock, patched = stock_and_patched(torchvision.ops.RoIAlign(2, 0.5, 2, aligned=True))
    with Recorder() as recorder:
        pooled = patched(input, boxes)
    assert [operator.name() for operator, _ in recorder.calls] == ["pyops::roi_align"]
    torch.testing.assert_close(pooled, stock(input, boxes))
