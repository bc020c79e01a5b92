"""A patched R-CNN gives the stock one's results."""

import contextlib

import pytest
import torch
import torchvision
from torch._subclasses import FakeTensorMode

import pyops
from pyops.bench.cases.detectors import load_heads
from pyops.patching.torchvision.detectors import _paste_probabilities
from tests.helpers import FLOATS, assert_same, export_to_onnx, needs_jit_trace
from tests.patching import detectors
from tests.patching.examples.torchvision import rcnn
from tests.patching.pairs import assert_same_training, called_operators, stock_and_patched

real_backends = pytest.mark.backends("cpu", "cuda")
both_kinds = pytest.mark.parametrize("kind", ["FasterRCNN", "MaskRCNN"])


@pytest.fixture(autouse=True)
def _stable_ties(monkeypatch):
    """Above 1000 boxes torchvision's NMS lists ties in any order, and random models have many."""

    def sort(self, dim=-1, descending=False, stable=True):
        return torch.sort(self, dim=dim, descending=descending, stable=True)

    monkeypatch.setattr(torch.Tensor, "sort", sort)


def on_device(backend, model, images, targets):
    """In float64, where rounding cannot flip a ReLU, NMS or a box's truncation."""

    def move(tensor):
        return tensor.to(backend.device, torch.float64 if tensor.is_floating_point() else None)

    images, targets = torch.utils._pytree.tree_map(move, (images, targets))
    for target in targets:
        target.update({name: target[name].float() for name in {"keypoints"} & set(target)})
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
@pytest.mark.parametrize("kind", ["MaskRCNN", "KeypointRCNN"])
def test_a_generated_scene(backend, kind):
    model, images, targets = on_device(backend, detectors.small(kind), *detectors.generated())
    expected, actual = [
        (model(images), detectors.losses_and_gradients(model, images, targets))
        for model in stock_and_patched(model)
    ]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)


@torch.no_grad()
def test_bool_masks():
    model, (images, _) = detectors.small(), detectors.generated()
    floats, bools = [stock_and_patched(model, masks=m)[1](images)[0] for m in ("float", "bool")]
    assert 0 < bools["masks"].sum() < bools["masks"].numel()
    assert_same(bools, {**floats, "masks": floats["masks"] > 0.5})


@pytest.mark.parametrize("threshold", [-0.5, 0, 1, 2, float("nan")])
@pytest.mark.parametrize("step", ["rpn", "roi_heads"])
def test_unusual_nms_thresholds(step, threshold):
    model = rcnn().double()
    getattr(model, step).nms_thresh = threshold
    images = [image.double() for image in detectors.generated()[0]]
    stock, patched = stock_and_patched(model)
    torch.testing.assert_close(patched(images), stock(images))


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


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("autocast", ["cpu", "cuda", None])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_pasted_masks_have_the_type_of_torchvisions_resize(device, autocast, dtype):
    """On fake tensors, and without `torch.autocast`, which turns itself off if there is no GPU."""
    if device == "cuda" and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")
    with FakeTensorMode(), contextlib.ExitStack() as stack:
        masks = torch.empty(2, 1, 28, 28, dtype=dtype, device=device)
        boxes = torch.empty(2, 4, device=device)
        if autocast:
            torch.set_autocast_enabled(autocast, True)
            stack.callback(torch.set_autocast_enabled, autocast, False)
        resized = torch.nn.functional.interpolate(masks, (9, 9), mode="bilinear")
        assert _paste_probabilities(masks, boxes, (9, 9)).dtype == resized.dtype


@torch.no_grad()
def test_a_small_first_image_does_not_spoil_later_ones():
    images, _ = detectors.generated()
    model = detectors.small()
    model.roi_heads.box_roi_pool.scales = model.roi_heads.mask_roi_pool.scales = None
    stock, patched = stock_and_patched(model)
    patched([torch.rand(3, 20, 140)])
    torch.testing.assert_close(patched(images), stock(images), rtol=1e-4, atol=2e-4)


def one_stage(kind):
    options = {
        "num_classes": 5,
        "weights_backbone": None,
        "score_thresh": 0.0,
        "topk_candidates": 50,
    }
    if kind != "ssdlite320_mobilenet_v3_large":
        options |= {"min_size": 64, "max_size": 96}
    model = getattr(torchvision.models.detection, kind)(**options)
    load_heads(model, torch.rand(3, 64, 64)) if "min_size" in options else model.eval()
    return model


@pytest.mark.parametrize(
    "kind", ["retinanet_resnet50_fpn", "fcos_resnet50_fpn", "ssdlite320_mobilenet_v3_large"]
)
def test_one_stage_detectors(kind):
    images, targets = [2 * part for part in detectors.generated()]
    stock, patched = stock_and_patched(one_stage(kind).double())
    images = [image.double() for image in images]
    with torch.no_grad():
        assert "pyops::nms" in called_operators(patched, images[:1])
        expected, actual = stock(images[:1])[0], patched(images[:1])[0]
    assert len(expected["boxes"]) > 5
    assert_same(actual, expected)
    torch.testing.assert_close(
        *[detectors.losses_and_gradients(model, images, targets) for model in (stock, patched)],
        rtol=1e-9,
        atol=1e-11,
    )


@pytest.mark.slow
def test_thirty_training_steps():
    model = detectors.small(side=64).double()
    model.roi_heads.mask_head = torch.nn.Conv2d(256, 256, 1).double()
    model.roi_heads.box_head.requires_grad_(False)

    def loss(model, step):
        images, targets = detectors.generated(step % 3)
        return sum(
            model(
                [images[0].double()], [{**targets[0], "boxes": targets[0]["boxes"].double()}]
            ).values()
        )

    assert_same_training(*stock_and_patched(model), loss, loss)


@torch.no_grad()
def test_rle_masks_give_the_same_coco_records_with_no_dense_mask():
    model, (images, _) = detectors.small(), detectors.generated()
    dense, encoded = [stock_and_patched(model, masks=m)[1] for m in ("float", "rle")]
    assert "pyops::paste_masks" not in called_operators(encoded, images)
    assert pyops.to_coco(encoded(images), [7]) == pyops.to_coco(dense(images), [7])


@pytest.mark.parametrize("kind", ["MaskRCNN", "KeypointRCNN"])
@torch.no_grad()
@pytest.mark.slow
def test_no_more_graph_breaks_than_the_stock_model(kind):
    images, _ = detectors.generated()
    stock, patched = stock_and_patched(rcnn(kind))
    breaks = [torch._dynamo.explain(model)(images).graph_break_count for model in (stock, patched)]
    assert breaks[1] <= breaks[0]
    torch.testing.assert_close(torch.compile(patched, backend="eager")(images), patched(images))


class OneImage(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return tuple(self.model([image])[0].values())


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "masks"), [("MaskRCNN", "float"), ("MaskRCNN", "bool"), ("KeypointRCNN", "float")]
)
@torch.no_grad()
def test_a_traced_detector_follows_the_images_size(kind, masks):
    model = OneImage(stock_and_patched(rcnn(kind), masks=masks)[1]).eval()
    traced = torch.jit.trace(model, torch.rand(3, 100, 140), check_trace=False)
    assert "pyops::nms" in str(traced.inlined_graph)
    image = torch.rand(3, 128, 96)  # Torchvision's traced resize rounds some sizes another way.
    torch.testing.assert_close(traced(image), model(image))


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
def test_rle_masks_cannot_be_traced():
    model = OneImage(stock_and_patched(rcnn(), masks="rle")[1]).eval()
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(model, torch.rand(3, 100, 140))


def test_a_patched_detector_runs_in_onnx_runtime_at_two_sizes(tmp_path):
    model = OneImage(stock_and_patched(detectors.small())[1]).eval().requires_grad_(False)
    _, run = export_to_onnx(model, (torch.rand(3, 80, 100),), {"image": [1, 2]}, tmp_path)
    # Torchvision's exported resize rounds some sizes another way. These are exact.
    for image in (torch.rand(3, 96, 128), torch.rand(3, 64, 96)):
        torch.testing.assert_close(run(image), list(model(image)), rtol=1e-3, atol=2e-3)

    pyops.patch(model, masks="bool")
    with pytest.raises(RuntimeError, match="masks='bool' has no ONNX form"):
        export_to_onnx(model, (torch.rand(3, 80, 100),), {"image": [1, 2]}, tmp_path)
