"""From a mask head's probabilities to COCO's segmentation AP."""

import contextlib
import io
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pyops
from pyops.bench.case import Call, Case, Workload, within
from pyops.bench.cases import _inputs, paste_masks, rle
from pyops.bench.style import USUAL

_SIZE, _OBJECTS, _CATEGORIES = (480, 640), 7, 80


def _detections(count: int) -> dict[str, Tensor]:
    """`count` detections that are noisy copies of a few true objects."""
    source = torch.arange(count) % _OBJECTS
    boxes = _inputs.scaled_boxes(_OBJECTS, _SIZE)[source]
    noise = torch.randn(count, 4).clamp(-3, 3) * 0.1 * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return {
        "objects": boxes[:_OBJECTS],
        "boxes": boxes + noise,
        "masks": rle.smooth_masks(_OBJECTS, 28, 3)[source],
        "labels": torch.randint(_CATEGORIES, (_OBJECTS,))[source],
        "scores": torch.rand(count),
    }


def _encoded(masks: Tensor, boxes: Tensor) -> list[Any]:
    return pyops.paste_masks_rle(masks, boxes, _SIZE, convention="torchvision")


def scoring(device: torch.device, images: int = 128, count: int = 100) -> Workload:
    import hotcoco
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
    from pycocotools.mask import area

    from pyops.io.coco import check_coco
    from pyops.metrics._coco import Comparison

    outputs = [{k: t.to(device) for k, t in _detections(count).items()} for _ in range(images)]
    objects = [
        {
            "image_id": n,
            "category_id": label,
            "segmentation": mask,
            "area": float(area(mask)),
            "iscrowd": 0,
        }
        for n, output in enumerate(outputs)
        for label, mask in zip(
            output["labels"][:_OBJECTS].tolist(),
            _encoded(output["masks"][:_OBJECTS], output["objects"]),
            strict=True,
        )
    ]
    content = {
        "images": [
            {"id": n, "file_name": "", "height": _SIZE[0], "width": _SIZE[1]} for n in range(images)
        ],
        "annotations": [annotation | {"id": i} for i, annotation in enumerate(objects, 1)],
        "categories": [{"id": key, "name": str(key)} for key in range(_CATEGORIES)],
    }

    def records(encode: Any) -> list[dict[str, Any]]:
        detections = [
            output | {"masks": encode(output["masks"], output["boxes"])} for output in outputs
        ]
        return pyops.to_coco(detections, range(images))

    def ours() -> Tensor:
        truth = check_coco(content, Path(), ["segmentation"])
        comparison = Comparison(truth, records(_encoded), "segm")
        return torch.tensor(comparison.summary().stats)

    def pycocotools_truth(content: dict[str, Any]) -> Any:
        truth = COCO()
        truth.dataset = content
        truth.createIndex()
        return truth

    paste = paste_masks.windowed(USUAL, _SIZE, 0.5, "torchvision")

    def theirs(library: str, read_truth: Any, evaluator: Any) -> Tensor:
        detections = records(lambda *arguments: rle.encode(library, paste(*arguments)))
        for detection in detections:
            del detection["bbox"]  # Or the peers would size a mask by its box.
        with contextlib.redirect_stdout(io.StringIO()):
            truth = read_truth(content)
            evaluation = evaluator(truth, truth.loadRes(detections), "segm")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return torch.tensor(evaluation.stats, dtype=torch.float32)

    peers: dict[str, Call] = {
        "pycocotools": partial(theirs, "pycocotools", pycocotools_truth, COCOeval),
        "hotcoco": partial(theirs, "hotcoco", hotcoco.COCO, hotcoco.COCOeval),
    }
    return Workload(ours, peers, None, within(1e-6))


CASES = [
    Case(
        "segmentation_ap",
        "from 100 masks of 28x28 on each of 128 images of 480x640 to COCO's AP",
        scoring,
        is_default=False,
    )
]
