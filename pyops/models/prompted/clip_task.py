"""CLIP's labels for a photo or its boxes, and their accuracy."""

import collections
from collections.abc import Sequence

import torch
from torchvision.ops import box_convert

import pyops
from pyops.io.classes import ClassTable
from pyops.io.images import Photo, read_photo
from pyops.models.common import crops, drawing
from pyops.models.common.dataset import OBJECT_OPTIONS
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Report, Task, rows_of
from pyops.models.detection.data import AllBoxesData, Scene
from pyops.models.prompted.clip import CLIP


def evaluate_labels(data: AllBoxesData, model: CLIP, scenes: Sequence[Scene]) -> Report:
    names = {
        key: category.label for key, category in scenes[0].selection.dataset.categories.items()
    }
    indices = {category: index for index, category in enumerate(names)}
    texts, predicted, targets = model.embed_texts(list(names.values())), [], []
    for scene in track(scenes):
        boxes, categories = scene.objects()
        image = read_photo(scene.photo).to(model.device)
        predicted += model.predict([image], texts, [boxes])[0].argmax(dim=1).tolist()
        targets += [indices[category] for category in categories]
    if not targets:
        raise ValueError(f"{scenes[0].selection.dataset.path} has no box on these photos")
    matrix = pyops.confusion_matrix(torch.tensor(predicted), torch.tensor(targets), len(names))
    counts, totals = collections.Counter(targets), matrix.sum(dim=1)
    accuracy = matrix.diagonal() / totals
    rows = rows_of(name=list(names.values()), accuracy=accuracy.tolist(), boxes=totals.tolist())
    return Report(
        "of the true boxes, with the categories' names as texts; mean is over categories",
        {"accuracy": float(matrix.trace() / len(targets)), "mean": float(accuracy.nanmean())},
        "the commonest category",
        {"accuracy": max(counts.values()) / len(targets), "mean": 1 / len(counts)},
        [row for row in rows if row["boxes"]],
    )


def _check_texts(prompts: Prompts) -> None:
    if not 2 <= len(prompts.texts) == len(set(prompts.texts)):
        raise ValueError("give --text for each of at least two labels, which must differ")


def predict_labels(data: AllBoxesData, model: CLIP, photo: Photo, prompts: Prompts) -> Prediction:
    image, boxes, texts = read_photo(photo), prompts.boxes, prompts.texts
    scores = model.predict([image.to(model.device)], texts, None if boxes is None else [boxes])[0]
    boxes = crops.whole_box(image) if boxes is None else boxes
    best = scores.argmax(dim=1).tolist()
    records = rows_of(
        bbox=box_convert(boxes, "xyxy", "xywh").tolist(),
        name=[texts[index] for index in best],
        score=scores.amax(dim=1).tolist(),
        scores=[dict(zip(texts, row, strict=True)) for row in scores.tolist()],
    )
    if prompts.categories:
        ids = ClassTable.of(range(len(texts)), texts).ids_in(prompts.categories)
        for record, index in zip(records, best, strict=True):
            record["category_id"] = ids[index]
    for record, category_id in zip(records, prompts.category_ids or (), strict=False):
        record["given_category_id"] = category_id
    return Prediction(drawing.objects_on(image, records), records)


_CLIP_OPTIONS = *OBJECT_OPTIONS, "text", "boxes", "box", "ids"
ZERO_SHOT_LABELS = Task(
    AllBoxesData, evaluate_labels, predict_labels, _CLIP_OPTIONS, check_prompts=_check_texts
)
