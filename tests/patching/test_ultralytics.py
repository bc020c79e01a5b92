"""A patched YOLO gives the stock one's results."""

import copy
import functools
import json
import pickletools
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import pyops
from pyops.bench.cases import yolo
from tests.helpers import Recorder, assert_same
from tests.patching.tiny_yolo import SIDE, TASKS, contained, write_data, write_model

pytest.importorskip("ultralytics")

import cv2
from ultralytics import YOLO
from ultralytics.models.yolo.segment import SegmentationPredictor
from ultralytics.utils import ops

from pyops.patching.ultralytics import _masks

every_task = pytest.mark.parametrize("task", TASKS)
real_backends = pytest.mark.backends("cpu", "cuda")
NMS = {task: "nms_rotated" if task == "obb" else "nms" for task in TASKS}


class Run(NamedTuple):
    """The training of a patched model."""

    model: YOLO
    checkpoint: Path
    data: str
    photos: list
    options: dict


@pytest.fixture(autouse=True)
def _contained():
    with contained():
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(task):
        folder = tmp_path_factory.mktemp(task)
        model, data = YOLO(write_model(folder, task), task), str(write_data(folder, task))
        pyops.patch(model)
        options = {"imgsz": SIDE, "project": str(folder), "plots": False, "verbose": False}
        schedule = {"epochs": 8, "batch": 2, "nbs": 2, "warmup_epochs": 0, "lr0": 0.01}
        plain = dict.fromkeys(["mosaic", "scale", "translate", "hsv_h", "hsv_s", "hsv_v"], 0)
        model.train(
            data=data, device="cpu", optimizer="Adam", val=False, **schedule, **plain, **options
        )
        photos = [cv2.imread(str(folder / f"images/{index}.png")) for index in range(3)]
        return Run(model, model.trainer.last, data, photos, options)

    return train


def pair(run):
    stock, patched = YOLO(run.checkpoint), YOLO(run.checkpoint)
    report = pyops.patch(patched)
    assert (len(report.changed), report.skipped, report.notes) == (1, (), ())
    return stock, patched


def with_calls(function):
    """Its result, and the arguments of the last call of each of pyops' operators."""
    with Recorder("pyops") as recorder:
        result = function()
    return result, {op.name().removeprefix("pyops::"): args for op, args in recorder.calls}


def operators_of(task):
    return {NMS[task], "resize_masks_in_boxes"} if task == "segment" else {NMS[task]}


def assert_same_results(actual, expected):
    def tensors(result):
        parts = result.boxes, result.masks, result.keypoints, result.obb
        return [part.data for part in parts if part is not None]

    assert_same([tensors(result) for result in actual], [tensors(result) for result in expected])


@real_backends
@every_task
@pytest.mark.parametrize(
    "options",
    [{}, {"max_det": 3}, {"agnostic_nms": True, "iou": 0.2}, {"classes": [1]}, {"conf": 1.0}],
    ids=str,
)
def test_predict(backend, trained, task, options):
    run = trained(task)
    stock, patched = pair(run)
    options = {**run.options, "conf": 0.001, "device": backend.device, **options}
    actual, calls = with_calls(lambda: patched.predict(run.photos, **options))
    expected, stock_calls = with_calls(lambda: stock.predict(run.photos, **options))
    assert_same_results(actual, expected)
    assert not stock_calls
    if options["conf"] < 1:
        assert all(len(result) > 0 for result in actual)
        assert set(calls) == operators_of(task)
        assert calls[NMS[task]][-1] == options.get("max_det", 300)


@real_backends
@pytest.mark.parametrize("size", [(90, 160), (131, 77), (64, 64), (33, 50)])
def test_retina_masks(backend, trained, size):
    run = trained("segment")
    stock, patched = pair(run)
    photo = cv2.resize(run.photos[0], size[::-1])
    options = {**run.options, "conf": 0.001, "retina_masks": True, "device": backend.device}
    actual, calls = with_calls(lambda: patched.predict(photo, **options))
    assert "resize_masks_in_boxes" in calls
    assert actual[0].masks.data.shape[1:] == size
    assert_same_results(actual, stock.predict(photo, **options))


def test_every_letterbox_is_the_library_s():
    prototypes, coefficients = torch.randn(4, 12, 16), torch.randn(3, 4)
    sizes = [(height, 97) for height in range(1, 110)] + [
        (300, width) for width in range(1, 420, 7)
    ]
    for size in sizes:
        boxes = (torch.rand(3, 4) + torch.tensor([-0.5, -0.5, 0.5, 0.5])) * torch.tensor(
            size[::-1] * 2
        )
        arguments = prototypes, coefficients, boxes, size
        differing = _masks.process_mask_native(*arguments) != ops.process_mask_native(*arguments)
        assert differing.sum() <= 1, size  # A logit may round to the other side of 0.


@every_task
def test_track(trained, task):
    run = trained(task)
    stock, patched = pair(run)
    settings = dict.fromkeys(["track_high_thresh", "track_low_thresh", "new_track_thresh"], 0.001)
    settings |= {"track_buffer": 30, "match_thresh": 0.8, "fuse_score": False}
    tracker = run.checkpoint.with_name("tracker.yaml")
    tracker.write_text(json.dumps({"tracker_type": "bytetrack", **settings}))

    def track(model):
        options = {**run.options, "conf": 0.001, "tracker": str(tracker), "persist": True}
        return [model.track(run.photos[0], **options)[0] for _ in range(2)]

    actual, calls = with_calls(lambda: track(patched))
    assert set(calls) == operators_of(task)
    assert (actual[-1].obb if task == "obb" else actual[-1].boxes).is_track
    assert_same_results(actual, track(stock))


@real_backends
@pytest.mark.parametrize(
    ("task", "options"), [*[(task, {}) for task in TASKS], ("segment", {"save_txt": True})], ids=str
)
def test_val(backend, trained, task, options):
    run = trained(task)
    stock, patched = pair(run)
    options = {**run.options, "data": run.data, "device": backend.device, "workers": 0, **options}
    actual, calls = with_calls(lambda: patched.val(**options).results_dict)
    assert set(calls) == operators_of(task)
    assert actual == stock.val(**options).results_dict
    assert min(value for name, value in actual.items() if "mAP50(" in name) > 0.1


def test_what_a_patched_model_saves_has_no_trace_of_pyops(trained, tmp_path):
    run = trained("segment")
    assert with_calls(lambda: run.model.predict(run.photos, conf=0.001, **run.options))[1]
    run.model.save(tmp_path / "saved.pt")
    _, patched = pair(run)
    torch.save(patched, tmp_path / "whole.pt")
    for path in run.checkpoint, tmp_path / "saved.pt", tmp_path / "whole.pt":
        with zipfile.ZipFile(path) as archive:
            (name,) = [name for name in archive.namelist() if name.endswith("data.pkl")]
            words = [str(value) for _, value, _ in pickletools.genops(archive.read(name))]
        assert not [word for word in words if word.startswith(("pyops", "_pyops"))]
    expected = patched.predict(run.photos, **run.options)
    whole = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert type(whole) is YOLO
    assert_same_results(whole.predict(run.photos, **run.options), expected)


def test_patching_follows_predictors_and_copies_and_is_undone(trained):
    run = trained("segment")
    model = YOLO(run.checkpoint)

    def operators(model, **options):
        return set(
            with_calls(lambda: model.predict(run.photos, conf=0.001, **run.options, **options))[1]
        )

    twin = YOLO(run.checkpoint)
    pyops.patch(twin)
    assert operators(copy.deepcopy(twin)) == operators_of("segment")
    assert not operators(model)
    assert {entry.module for entry in pyops.patch(model).changed} == {"(model)", "predictor"}
    assert operators(model) == operators_of("segment")
    first = model.predictor
    assert operators(model.fuse(verbose=False)) == operators_of("segment")
    assert model.predictor is not first
    pyops.unpatch(model)
    assert (type(model), type(model.predictor)) == (YOLO, SegmentationPredictor)
    assert not operators(model)


def test_a_release_that_makes_other_masks_is_left_alone(trained, monkeypatch):
    monkeypatch.setattr(_masks, "_STRIDE", 2)  # Then our masks and the library's differ.
    _masks._gives_the_library_s_masks.cache_clear()
    (entry,) = pyops.patch(YOLO(trained("segment").checkpoint)).skipped
    _masks._gives_the_library_s_masks.cache_clear()
    assert "it makes masks in another way" in entry.reason


def test_a_model_with_no_nms_or_masks_is_not_reported():
    assert not pyops.patch(YOLO("yolo26n-cls.yaml")).entries


@pytest.mark.parametrize(
    ("name", "options"), [("yolo26n-seg", {"retina_masks": True}), ("yolo26n-obb", {})]
)
def test_the_benchmark_s_models_agree(name, options):
    sizes = {"size": (180, 320), "side": 192, "candidates": 60}
    workload = yolo.prediction(torch.device("cpu"), name, **sizes, **options)
    (stock,) = workload.peers.values()
    assert workload.compare(workload.ours(), stock()).ok
