"""`predict` of Ultralytics' YOLO beside a patched copy."""

import os
from functools import partial
from typing import Any
from unittest import mock

import skimage.data
import skimage.transform
import torch
from torch import Tensor, nn

from pyops.bench.case import STOCK, Agreement, Case, Workload
from pyops.bench.cases import _models

# Rounding can carry an IoU over NMS's threshold, or a logit over 0.
_SHARE_THAT_MUST_AGREE, _PIXELS_THAT_MAY_DIFFER = 0.98, 1e-5
# Seeded boxes reach this many cells from their anchor, which makes them 80 to 320 pixels wide.
_BOX_REACH = 5.0
# At a gain of 1, random layers magnify every small change until the scores saturate.
_NORM_GAIN = 0.3


@torch.no_grad()
def _seeded(name: str, photo: Any, side: int, candidates: int) -> tuple[Any, float]:
    """A model whose scores and masks spread, and the confidence that so many boxes pass."""
    # Otherwise it reports its use, and installs what it misses.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    with mock.patch.dict(os.environ):  # Its import sets variables of torch's and OpenMP's.
        from ultralytics import YOLO
        from ultralytics.data.augment import LetterBox

    model: Any = YOLO(f"{name}.yaml")
    network = model.model
    letterboxed = LetterBox((side, side), auto=True)(image=photo)
    pixels = torch.from_numpy(letterboxed).flip(2).permute(2, 0, 1)[None] / 255
    head = network.model[-1]
    for boxes, classes in zip(head.cv2, head.cv3, strict=True):
        boxes[-1].bias.fill_(_BOX_REACH)
        classes[-1].bias.zero_()
    network.eval()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
            layer.weight.fill_(_NORM_GAIN)
    network(pixels)
    found = network.eval()(pixels)[0]
    found = found if isinstance(found, Tensor) else found[0]
    scores = found[0, 4 : 4 + head.nc].amax(0).sort(descending=True).values
    return model, scores[candidates].item()


def _same_detections(ours: Any, theirs: Any) -> Agreement:
    mine, stock = [
        (found.boxes if found.obb is None else found.obb).data for found in (ours, theirs)
    ]
    is_same = (stock[:, None] == mine).all(2)
    agreeing, total = int(is_same.any(1).sum()), max(len(mine), len(stock))
    is_ok = total > 0 and agreeing >= _SHARE_THAT_MUST_AGREE * total
    detail = f"{agreeing} of {total} detections agree"
    if theirs.masks is not None:
        # Boxes that fill the photo can have equal rows, and yet other masks.
        differing = sum(
            min((int((mask != ours.masks.data[j]).sum()) for j in row.nonzero()), default=0)
            for mask, row in zip(theirs.masks.data, is_same, strict=True)
        )
        is_ok &= differing <= _PIXELS_THAT_MAY_DIFFER * theirs.masks.data.numel()
        detail += f", and {differing} of their pixels differ"
    return Agreement(is_ok, detail)


def prediction(
    device: torch.device,
    name: str,
    *,
    size: tuple[int, int] = (640, 640),
    side: int = 640,
    candidates: int = 4000,
    **options: Any,
) -> Workload:
    """A photo of `size`, of which the network sees `side` pixels along the longer edge."""
    photo = skimage.transform.resize(skimage.data.astronaut(), size, preserve_range=True)
    photo = photo.astype("uint8")
    stock, confidence = _seeded(name, photo, side, candidates)
    patched = _models.patched_copy(stock)
    options |= {"imgsz": side, "conf": confidence, "device": str(device), "verbose": False}
    ours, theirs = [partial(_first_result, model, photo, options) for model in (patched, stock)]
    threads = torch.get_num_threads()
    ours()
    theirs()
    torch.set_num_threads(threads)  # Building a predictor has changed it.
    return Workload(ours, {STOCK: theirs}, compare=_same_detections)


def _first_result(model: Any, photo: Any, options: dict[str, Any]) -> Any:
    return model.predict(photo, **options)[0]


def _case(name: str, title: str, model: str, **options: Any) -> Case:
    return _models.model_case(name, title, partial(prediction, name=model, **options))


CASES = (
    _case("yolo", "YOLO26n: predict at 640x640, 4,000 candidates", "yolo26n"),
    _case(
        "yolo/segment",
        "YOLO26n-seg: predict at 640x640, 100 masks",
        "yolo26n-seg",
        candidates=1000,
        max_det=100,
    ),
    _case(
        "yolo/retina_masks",
        "YOLO26n-seg: predict on a 1080x1920 photo with retina_masks, 20 masks",
        "yolo26n-seg",
        size=(1080, 1920),
        candidates=200,
        max_det=20,
        retina_masks=True,
    ),
    _case("yolo/obb", "YOLO26n-obb: predict at 640x640, 4,000 candidates", "yolo26n-obb"),
)
