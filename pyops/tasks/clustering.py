"""Regions that have no class, scored against label maps."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import pyops
from pyops.data.images import read_photo
from pyops.data.labels import Labelled
from pyops.data.source import Source
from pyops.models.base import IGNORED
from pyops.tasks.base import Hints, Prediction, Prompts, Report, Track, rows_of
from pyops.tasks.segmentation import Segmentation


def _matched(clusters: Tensor, target: Tensor, count: int) -> Tensor:
    """Two confusion matrices, with one more class for the clusters that are given none.

    In the first each cluster takes the class that it has most of. In the second no two take one.
    """
    found = int(clusters.max()) + 1
    counts = pyops.confusion_matrix(clusters, target, max(count, found), ignore_index=IGNORED)
    counts, paired = counts[:count, :found], torch.full((found,), count)
    classes, chosen = map(torch.from_numpy, linear_sum_assignment(counts, maximize=True))
    paired[chosen] = classes
    matrices = torch.zeros(2, count + 1, count + 1, dtype=torch.int64)
    for matrix, given in zip(matrices, (counts.argmax(dim=0), paired), strict=True):
        matrix[:count].index_add_(1, given, counts)
    return matrices


@dataclass(frozen=True)
class Clustering(Segmentation):
    options = "class_names", "ignore_label"

    @classmethod
    def of(cls, model: Any) -> Self:
        return cls(0, [], [], [], [], 0, [])

    def for_scoring(self, source: Source, hints: Hints, track: Track) -> Self:
        known = self.values and hints.ignored is None
        return self if known else self.survey(source, self.usual_crop, hints, track)

    def adapt(self, model: Any) -> None:
        pass

    def evaluate(self, model: Any, items: Iterable[Labelled]) -> Report:
        count, sizes = len(self.values), []
        sums = torch.zeros(2, 2, count + 1, count + 1, dtype=torch.int64)
        for item in items:
            target = self._classes(item.read()[0], item.labels)
            (clusters,) = model.predict([read_photo(item.photo)])
            sizes.append(int(clusters.max()) + 1)
            bands = torch.arange(len(target))[:, None].expand_as(target) * sizes[-1] // len(target)
            sums += torch.stack([_matched(own, target, count) for own in (clusters, bands)])
        ious = torch.stack(list(map(pyops.iou, sums.flatten(0, 1))))[:, :count].view(2, 2, count)
        scores, trivial = [
            {"best_match_iou": best, "one_to_one_iou": paired, "clusters": sum(sizes) / len(sizes)}
            for best, paired in ious.nanmean(dim=2).tolist()
        ]
        columns: dict[str, list[Any]] = {
            "name": self.names,
            "iou": ious[0, 0].tolist(),
            "baseline_iou": ious[1, 0].tolist(),
        }
        method = "each photo's clusters take the classes that fit them best"
        return Report(method, scores, "as many horizontal bands", trivial, rows_of(columns))

    def predict(self, model: Any, photo: Path, prompts: Prompts) -> Prediction:
        picture = read_photo(photo)
        (clusters,) = model.predict([picture])
        count = int(clusters.max()) + 1
        numbers = list(range(count))
        return self._prediction(picture, clusters, list(map(str, numbers)), numbers)
