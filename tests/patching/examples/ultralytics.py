"""Ultralytics' post-processing, on made-up predictions. test_ultralytics.py has whole models."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tests.patching.examples import Example
from tests.patching.tiny_yolo import TASKS, contained, write_model

# The channels after the box and two classes.
_EXTRAS = {"detect": 0, "segment": 4, "pose": 3, "obb": 1}


def _models():
    from ultralytics import YOLO

    with contained(), tempfile.TemporaryDirectory() as folder:
        models = [YOLO(write_model(Path(folder), task), task) for task in TASKS]
    for model in models:
        model.model = torch.nn.Identity()  # The network is never run, and is slow to copy.
    return models


def _predictor(model):
    predictor = model._smart_load("predictor")(overrides={"task": model.task})
    predictor.model = SimpleNamespace(names={0: "green", 1: "cyan"}, kpt_shape=(1, 3))
    predictor.batch = [["photo.png"]]
    predictor._lock = None  # It cannot be copied.
    return predictor


def _validator(model):
    from ultralytics.utils import ops

    with tempfile.TemporaryDirectory() as folder:
        validator = model._smart_load("validator")(save_dir=Path(folder), args={"conf": 0.25})
    validator.nc, validator.end2end, validator.kpt_shape = 2, False, (1, 3)
    validator.process = ops.process_mask
    return validator


def _predictions(task):
    rng = torch.Generator().manual_seed(0)
    found = torch.rand(1, 6 + _EXTRAS[task], 30, generator=rng)
    found[:, :4] = 8 + 16 * found[:, :4]
    return ((found, torch.randn(1, 4, 8, 8, generator=rng)), None) if task == "segment" else found


def _predict(predictor):
    tensors = []
    for retina_masks in (False, True) if predictor.args.task == "segment" else (False,):
        predictor.args.retina_masks = retina_masks
        pixels, photos = torch.zeros(1, 3, 32, 32), [np.zeros((27, 40, 3), np.uint8)]
        (result,) = predictor.postprocess(_predictions(predictor.args.task), pixels, photos)
        parts = result.boxes, result.masks, result.keypoints, result.obb
        tensors += [part.data for part in parts if part is not None]
    return tensors


def _validate(validator):
    return validator.postprocess(_predictions(validator.args.task))


EXAMPLES = [
    Example(
        "yolo_models",
        "ultralytics",
        _models,
        lambda models: [_predict(_predictor(model)) for model in models],
        kernels={"nms": 4, "nms_rotated": 1, "resize_masks_in_boxes": 2},
    ),
    Example(
        "yolo_predictors",
        "ultralytics",
        lambda: [_predictor(model) for model in _models()],
        lambda predictors: [_predict(predictor) for predictor in predictors],
        kernels={"nms": 4, "nms_rotated": 1, "resize_masks_in_boxes": 2},
    ),
    Example(
        "yolo_validators",
        "ultralytics",
        lambda: [_validator(model) for model in _models()],
        lambda validators: [_validate(validator) for validator in validators],
        kernels={"nms": 3, "nms_rotated": 1, "resize_masks_in_boxes": 1},
    ),
]
