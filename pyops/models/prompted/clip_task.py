"""CLIP's labels for a photo or its boxes, and its scores on boxes and on captions."""

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

import pyops
from pyops.io.classes import ClassTable
from pyops.io.images import Photo, read_photo
from pyops.models.common import crops, drawing
from pyops.models.common.dataset import OBJECT_OPTIONS
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Report, Task, rows_of
from pyops.models.detection.data import Scene
from pyops.models.prompted.clip import CLIP
from pyops.models.prompted.clip_data import CaptionData, CaptionedPhoto, check_texts

# The queries whose similarities are held at once.
_QUERIES = 256
# Each model's latest texts and their embeddings, because every photo of a call has the same.
_latest_texts = weakref.WeakKeyDictionary[CLIP, tuple[Sequence[str], Tensor]]()


def _evaluate_boxes(model: CLIP, scenes: Sequence[Scene]) -> Report:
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


def _recalls(queries: Tensor, candidates: Tensor, matches: list[set[int]]) -> tuple[float, float]:
    """The shares of the queries that have a match as their best candidate, and in their best 5."""
    count = min(5, len(candidates))
    best = torch.cat(
        [(part @ candidates.T).topk(count).indices for part in queries.split(_QUERIES)]
    )
    pairs = list(zip(best.tolist(), matches, strict=True))
    first = sum(found[0] in correct for found, correct in pairs)
    among_five = sum(not correct.isdisjoint(found) for found, correct in pairs)
    return first / len(pairs), among_five / len(pairs)


def _evaluate_captions(model: CLIP, samples: Sequence[CaptionedPhoto]) -> Report:
    photos_of = collections.defaultdict[str, set[int]](set)
    for index, sample in enumerate(samples):
        for caption in sample.captions:
            photos_of[caption].add(index)
    indices = {caption: index for index, caption in enumerate(photos_of)}
    captions_of = [{indices[caption] for caption in sample.captions} for sample in samples]

    def scores(photos: Tensor, captions: Tensor) -> dict[str, float]:
        names = "accuracy", "caption_recall_5", "photo_recall_1", "photo_recall_5"
        recalls = _recalls(photos, captions, captions_of)
        recalls_of_photos = _recalls(captions, photos, list(photos_of.values()))
        return dict(zip(names, recalls + recalls_of_photos, strict=True))

    def counts(matches: Iterable[set[int]]) -> Tensor:
        """As embeddings, these put the candidates with the most matches first for every query."""
        return torch.tensor([[float(len(correct))] for correct in matches])

    photos = [model.embed_photo(read_photo(x.photo).to(model.device)) for x in track(samples)]
    return Report(
        "each photo ranks all distinct captions, and each of those ranks the photos",
        scores(torch.cat(photos), model.embed_captions(list(photos_of))),
        "one fixed ranking",
        scores(counts(captions_of), counts(photos_of.values())),
    )


def evaluate(data: CaptionData, model: CLIP, samples: Sequence[Any]) -> Report:
    if isinstance(samples[0], CaptionedPhoto):
        return _evaluate_captions(model, samples)
    return _evaluate_boxes(model, samples)


def _embedded(model: CLIP, texts: Sequence[str]) -> Tensor:
    if model not in _latest_texts or _latest_texts[model][0] != texts:
        _latest_texts[model] = texts, model.embed_texts(texts)
    return _latest_texts[model][1]


def predict_labels(data: CaptionData, model: CLIP, photo: Photo, prompts: Prompts) -> Prediction:
    image, boxes, texts = read_photo(photo), prompts.boxes, prompts.texts or data.names
    given_boxes = None if boxes is None else [boxes]
    (scores,) = model.predict([image.to(model.device)], _embedded(model, texts), given_boxes)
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


def _default_schedule(model_options: dict[str, Any]) -> dict[str, Any]:
    """A batch supplies the negatives. A checkpoint loses what it knows at a higher rate."""
    return {"batch_size": 64, "learning_rate": 1e-3 if model_options["backbone"] else 1e-5}


LABELS = Task(
    CaptionData,
    evaluate,
    predict_labels,
    (*OBJECT_OPTIONS, "augment", "text", "boxes", "box", "ids"),
    main_score="accuracy",
    default_crop=224,
    default_schedule=_default_schedule,
    min_batch_size=2,
    check_prompts=check_texts,
)
