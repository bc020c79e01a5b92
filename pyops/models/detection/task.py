"""Scoring a detector by COCO's rules, and its records for a photo."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import pyops
from pyops._extras import require
from pyops.io.classes import Id
from pyops.io.images import Photo, read_photo
from pyops.models.common import drawing
from pyops.models.common.dataset import OBJECT_OPTIONS
from pyops.models.common.model import Detections, Model
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Record, Report, Task
from pyops.models.detection.data import BoxData, KeypointData, MaskData, Scene
from pyops.models.pose.data import to_pixels

_PREFIXES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}


def detect(data: BoxData, model: Model, photo: Photo, image: Tensor) -> Detections:
    inputs = [image, *data.extra_inputs(photo)]
    return model.predict(*[[tensor.to(model.device)] for tensor in inputs])[0]


def _baseline(data: BoxData, size: tuple[int, int]) -> Detections:
    """Each category's median box, filled or with the mean pose."""
    boxes = torch.tensor(data.usual_boxes).float() * torch.tensor(size[::-1]).repeat(2)
    count = len(boxes)
    guess: Detections = {"boxes": boxes, "labels": torch.arange(count) + 1}
    if "segm" in data.iou_types:
        filled = torch.ones(count, 8, 8)
        guess["masks"] = pyops.paste_masks_rle(filled, boxes, size, convention="detectron2")
    if isinstance(data, KeypointData):
        guess["keypoints"] = F.pad(to_pixels(torch.tensor(data.mean_pose), boxes), (0, 1), value=1)
    return guess | {"scores": torch.ones(count)}


def collect_results(data: BoxData, model: Model, scenes: Sequence[Scene]) -> list[list[Record]]:
    """The model's COCO results and the baseline's, under the scenes' category ids."""
    ids = {place + 1: key for key, place in scenes[0].selection.places.items()}
    results, guesses = list[Record](), list[Record]()
    for scene in track(scenes):
        found = detect(data, model, scene.photo, read_photo(scene.photo))
        for records, outputs in (results, found), (guesses, _baseline(data, scene.size)):
            records += [
                record | {"category_id": ids[record["category_id"]]}
                for record in pyops.to_coco([outputs], [scene.image.id])
                if record["category_id"] in ids
            ]
    return [results, guesses]


def _score(
    data: BoxData, scenes: Sequence[Scene], records: list[Record]
) -> tuple[dict[str, float], list[Record]]:
    require("models", "hotcoco")
    from pyops.metrics._coco import Comparison

    truth = scenes[0].selection.dataset
    scores, rows = dict[str, float](), dict[Id, Record]()
    for iou_type in data.iou_types:
        comparison = Comparison(truth, records, iou_type)
        summary, prefix = comparison.summary(), _PREFIXES[iou_type]
        scores |= {f"{prefix}_ap": summary.stats[0], f"{prefix}_ap50": summary.stats[1]}
        scores |= comparison.areas()
        for row in summary.classes:
            figures = {f"{prefix}_{name}": float(row[name]) for name in ("ap", "ap50")}
            rows.setdefault(row["id"], {"name": row["name"]}).update(figures)
    blank = {f"{_PREFIXES[t]}_{name}": None for t in data.iou_types for name in ("ap", "ap50")}
    return scores, [{"name": None} | blank | row for row in rows.values()]


def report(
    data: BoxData, scenes: Sequence[Scene], results: list[Record], guesses: list[Record]
) -> Report:
    scores, rows = _score(data, scenes, results)
    method = f"by COCO's rules, over the {len(rows)} of the model's categories that occur"
    baseline = "each category's usual box" if data.crop else "the whole photo"
    return Report(method, scores, baseline, _score(data, scenes, guesses)[0], rows)


def evaluate(data: BoxData, model: Model, scenes: Sequence[Scene]) -> Report:
    return report(data, scenes, *collect_results(data, model, scenes))


def to_records(found: Detections, categories: Sequence[Id], names: list[str]) -> list[Record]:
    """COCO results with each category's name. A label without a name is left out."""
    records = []
    for record in pyops.to_coco([found], [0]):
        del record["image_id"]
        if names[index := record["category_id"] - 1]:
            records.append({"name": names[index], **record, "category_id": categories[index]})
    return records


def predict(data: BoxData, model: Model, photo: Photo, prompts: Prompts) -> Prediction:
    image = read_photo(photo)
    records = to_records(detect(data, model, photo, image), data.categories, data.names)
    shown = [record for record in records if record["score"] >= prompts.min_score]
    if isinstance(data, KeypointData):
        overlay = drawing.people_on(image, shown, data.keypoints, data.skeleton)
    else:
        overlay = drawing.objects_on(image, shown)
    return Prediction(overlay, records if prompts.keep_all else shown)


BOXES = Task(BoxData, evaluate, predict, (*OBJECT_OPTIONS, "augment", "min_score", "ids"))
MASKS = Task(MaskData, evaluate, predict, BOXES.options, "mask_ap")
POSES = Task(
    KeypointData, evaluate, predict, ("class_names", "augment", "min_score", "ids"), "keypoint_ap"
)
