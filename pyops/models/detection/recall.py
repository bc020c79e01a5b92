"""Scoring proposals by their recall."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

import pyops
from pyops.io.classes import UNNAMED, Category
from pyops.io.dataset import Dataset
from pyops.io.images import Photo, read_photo
from pyops.io.selection import Selection, classes_to_learn
from pyops.models.common import drawing
from pyops.models.common.dataset import OBJECT_OPTIONS, DatasetOptions
from pyops.models.common.model import Model
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Report, Task, rows_of
from pyops.models.detection.data import AllBoxesData, Scene

_BUDGETS = [1, 3, 10, 30, 100, 300, 1000, 3000]
_MAX_DRAWN = 20


class ProposalData(AllBoxesData):
    """The objects of all categories are one class."""

    @staticmethod
    def _categories_to_learn(opened: Dataset, dataset: DatasetOptions) -> list[Category]:
        classes_to_learn(opened, dataset.names())  # Refuses a name that the labels lack.
        return [Category(1, UNNAMED)]

    def _select(self, opened: Dataset, dataset: DatasetOptions) -> Selection:
        selection = super()._select(opened, dataset)
        return replace(selection, places=dict.fromkeys(selection.places, 0))

    def describe(self) -> str:
        return "the objects of all categories, as one class"


def _best_ious(proposals: Tensor, objects: Tensor) -> Tensor:
    """[budgets, objects]: each object's best IoU among that many of the first proposals."""
    ious = F.pad(box_iou(proposals, objects), (0, 0, 0, 1))
    return torch.stack([ious[:budget].amax(dim=0) for budget in _BUDGETS])


def evaluate(data: ProposalData, model: Model, scenes: Sequence[Scene]) -> Report:
    parts, max_proposals, rng = [], 1, torch.Generator().manual_seed(0)
    for scene in track(scenes):
        objects = scene.objects()[0]
        proposals = model.predict([read_photo(scene.photo)])[0]["boxes"]
        corners = torch.rand(len(proposals), 2, 2, generator=rng).sort(dim=1).values
        guesses = (corners * torch.tensor(scene.size[::-1])).flatten(1)
        parts.append(torch.stack([_best_ious(proposals, objects), _best_ious(guesses, objects)]))
        max_proposals = max(max_proposals, len(proposals))
    count = 1 + sum(budget < max_proposals for budget in _BUDGETS[:-1])
    ious = torch.cat(parts, dim=2)[:, :count]
    recall, baseline = (ious[..., None] >= torch.arange(10, 20) / 20).float().mean(dim=2)
    return Report(
        f"of {ious.shape[2]} objects, at an IoU of 0.5 and averaged over 0.5 to 0.95, by "
        "the number of proposals for each photo, and by all",
        {"recall": float(recall[-1, 0]), "average_recall": float(recall[-1].mean())},
        "as many random boxes",
        {"recall": float(baseline[-1, 0]), "average_recall": float(baseline[-1].mean())},
        rows_of(
            name=_BUDGETS[:count],
            recall=recall[:, 0].tolist(),
            average_recall=recall.mean(dim=1).tolist(),
            baseline_recall=baseline[:, 0].tolist(),
        ),
    )


def predict(data: ProposalData, model: Model, photo: Photo, prompts: Prompts) -> Prediction:
    image = read_photo(photo)
    results = pyops.to_coco(model.predict([image]), [0])
    records = [{"bbox": result["bbox"], "score": result["score"]} for result in results]
    return Prediction(drawing.objects_on(image, records[:_MAX_DRAWN]), records)


PROPOSALS = Task(ProposalData, evaluate, predict, (*OBJECT_OPTIONS, "ids"), default_crop=320)
