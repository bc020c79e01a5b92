"""Scoring a panoptic model, and its results in COCO's panoptic format."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyops.io.images import Photo, read_photo
from pyops.io.panoptic import as_colours, read_segment_ids, segments_info
from pyops.metrics import PanopticQuality
from pyops.models.common import drawing
from pyops.models.common.model import Model
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Record, Report, Task, rows_of
from pyops.models.detection.data import Scene
from pyops.models.detection.task import detect, to_records
from pyops.models.panoptic.data import PanopticData

_SCORES = "pq", "sq", "rq", "pq_things", "pq_stuff"
_SEGMENT_FIELDS = "id", "category_id", "area", "bbox", "iscrowd", "score"


def _as_segments(ids: Tensor, categories: list[Any]) -> tuple[Tensor, list[Record]]:
    """Segments whose category is None become void."""
    segments = rows_of(id=range(1, len(categories) + 1), category_id=categories)
    is_known = torch.tensor([False, *[category is not None for category in categories]])
    return ids.where(is_known[ids], 0), [s for s in segments if s["category_id"] is not None]


def evaluate(data: PanopticData, model: Model, scenes: Sequence[Scene]) -> Report:
    selection = scenes[0].selection
    categories = [category.to_coco() for category in selection.dataset.categories.values()]
    category_ids = {place + 1: key for key, place in selection.places.items()}
    commonest = category_ids.get(len(data.categories) + 1 + data.commonest)
    metric = PanopticQuality(categories, sync_on_compute=False)
    baseline_metric = metric.clone()
    for scene in track(scenes):
        found = detect(data, model, scene.photo, read_photo(scene.photo))
        predicted = [category_ids.get(label) for label in found["labels"].tolist()]
        truth = read_segment_ids(scene.image), segments_info(scene.image)
        metric.update(*_as_segments(found["ids"].cpu(), predicted), *truth)
        baseline_metric.update(*_as_segments(torch.ones_like(truth[0]), [commonest]), *truth)
    scores, baseline = metric.compute(), baseline_metric.compute()
    return Report(
        "by the rules of COCO's panoptic task",
        {name: float(scores[name]) for name in _SCORES},
        "the commonest stuff",
        {name: float(baseline[name]) for name in _SCORES},
        metric.rows(scores, categories),
    )


def predict(data: PanopticData, model: Model, photo: Photo, prompts: Prompts) -> Prediction:
    image = read_photo(photo)
    found = detect(data, model, photo, image)
    ids = found.pop("ids").cpu()
    areas = ids.flatten().bincount().tolist()
    records = to_records(found, data.categories + data.stuff, data.names + data.stuff_names)
    for number, record in enumerate(records, 1):
        record.update(id=number, area=areas[number], iscrowd=0)
    coloured = drawing.classes_on(image, (ids - 1).clamp(min=0), len(records) + 1)
    overlay = drawing.objects_on(coloured.where(ids > 0, image), records)
    # A photo that is all void still has its map, and so needs a record.
    return Prediction(overlay, records or [{}], {"panoptic/{}.png": as_colours(ids)})


def _export(data: PanopticData, records: list[Record], folder: Path) -> dict[str, Any]:
    annotations = []
    for path, group in itertools.groupby(records, lambda record: record["map"]):
        on_photo, name = list(group), Path(path).relative_to(folder / "panoptic").as_posix()
        segments = [{key: r[key] for key in _SEGMENT_FIELDS} for r in on_photo if "id" in r]
        image_id = on_photo[0].get("image_id", name.removesuffix(".png"))
        annotations.append({"image_id": image_id, "file_name": name, "segments_info": segments})
    categories = rows_of(
        id=data.categories + data.stuff,
        name=data.names + data.stuff_names,
        isthing=[1] * len(data.categories) + [0] * len(data.stuff),
    )
    return {"panoptic.json": {"annotations": annotations, "categories": categories}}


PANOPTIC = Task(PanopticData, evaluate, predict, ("augment", "ids"), "pq", export=_export)
