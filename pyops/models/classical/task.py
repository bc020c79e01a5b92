"""Scoring clusters against label maps, and template matches by their distance."""

import collections
import statistics
from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import pyops
from pyops.io.classes import Id
from pyops.io.images import Photo, read_photo
from pyops.models.classical.data import ClusteringData, TemplateData
from pyops.models.common.dataset import MAP_OPTIONS, OBJECT_OPTIONS
from pyops.models.common.model import IGNORED, Model
from pyops.models.common.progress import track
from pyops.models.common.task import Prediction, Prompts, Record, Report, Task, rows_of
from pyops.models.detection import task as detection
from pyops.models.detection.data import Scene
from pyops.models.segmentation.data import Sample
from pyops.models.segmentation.task import label_map_prediction


def match_clusters(clusters: Tensor, target: Tensor, num_classes: int) -> Tensor:
    """Two confusion matrices, each with an extra class for the clusters that get none.

    In the first, each cluster takes its majority class. In the second, the matching is one to one.
    """
    num_clusters = int(clusters.max()) + 1
    side = max(num_classes, num_clusters)
    counts = pyops.confusion_matrix(clusters, target, side, ignore_index=IGNORED)
    counts, paired = counts[:num_classes, :num_clusters], torch.full((num_clusters,), num_classes)
    classes, chosen = map(torch.from_numpy, linear_sum_assignment(counts, maximize=True))
    paired[chosen] = classes
    matrices = torch.zeros(2, num_classes + 1, num_classes + 1, dtype=torch.int64)
    for matrix, assignment in zip(matrices, (counts.argmax(dim=0), paired), strict=True):
        matrix[:num_classes].index_add_(1, assignment, counts)
    return matrices


def evaluate_clusters(data: ClusteringData, model: Model, samples: Sequence[Sample]) -> Report:
    names, sizes = [category.label for category in samples[0].labels.classes.table.classes], []
    count = len(names)
    sums = torch.zeros(2, 2, count + 1, count + 1, dtype=torch.int64)
    for sample in track(samples):
        target = sample.read()[0]
        (clusters,) = model.predict([read_photo(sample.photo)])
        sizes.append(int(clusters.max()) + 1)
        bands = torch.arange(len(target))[:, None].expand_as(target) * sizes[-1] // len(target)
        sums += torch.stack([match_clusters(found, target, count) for found in (clusters, bands)])
    ious = torch.stack(list(map(pyops.iou, sums.flatten(0, 1))))[:, :count].view(2, 2, count)
    scores, baseline = [
        {"best_match_iou": best, "one_to_one_iou": paired, "clusters": sum(sizes) / len(sizes)}
        for best, paired in ious.nanmean(dim=2).tolist()
    ]
    rows = rows_of(name=names, iou=ious[0, 0].tolist(), baseline_iou=ious[1, 0].tolist())
    method = "each photo's clusters take the classes that fit them best"
    return Report(method, scores, "as many horizontal bands", baseline, rows)


def predict_clusters(data: ClusteringData, model: Model, photo: Photo, _: Prompts) -> Prediction:
    image = read_photo(photo)
    (clusters,) = model.predict([image])
    numbers = range(int(clusters.max()) + 1)
    return label_map_prediction(image, clusters, list(map(str, numbers)), numbers)


def _centre_errors(scenes: Sequence[Scene], known: set[Id], results: list[Record]) -> Record:
    """The pixels between the centre of each object and that of its nearest detection.

    Of a category on a photo, only as many of the best detections count as there are objects.
    """
    centres, errors = collections.defaultdict(list), []
    for result in sorted(results, key=lambda result: -result["score"]):
        x, y, width, height = result["bbox"]
        centre = torch.tensor([x + width / 2, y + height / 2])
        centres[result["image_id"], result["category_id"]].append(centre)
    for scene in scenes:
        boxes, categories = scene.objects()
        for centre, category in zip(boxes.view(-1, 2, 2).mean(dim=1), categories, strict=True):
            if category in known:
                best = centres[scene.image.id, category][: categories.count(category)]
                errors.append(min((float(centre.dist(c)) for c in best), default=torch.inf))
    errors = errors or [torch.nan]
    return {"median_error": statistics.median(errors), "worst_error": max(errors)}


def evaluate_templates(data: TemplateData, model: Model, scenes: Sequence[Scene]) -> Report:
    results, guesses = detection.collect_results(data, model, scenes)
    report = detection.report(data, scenes, results, guesses)
    known = set(scenes[0].selection.places)
    report.scores.update(_centre_errors(scenes, known, results))
    report.baseline_scores.update(_centre_errors(scenes, known, guesses))
    return report


_TEMPLATE_OPTIONS = *OBJECT_OPTIONS, "min_score", "ids", "depths"
CLUSTERING = Task(
    ClusteringData,
    evaluate_clusters,
    predict_clusters,
    MAP_OPTIONS,
    "best_match_iou",
    default_crop=256,
)
TEMPLATES = Task(TemplateData, evaluate_templates, detection.predict, _TEMPLATE_OPTIONS)
