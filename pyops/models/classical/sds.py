"""Simultaneous detection and segmentation (Hariharan et al., 2014), with no fine-tuning."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from skimage.segmentation import felzenszwalb
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torchvision.models.detection.transform import resize_boxes

import pyops
from pyops.models.classical import linear
from pyops.models.classical.regions import RegionClassifier, by_class, nearest_object, with_context
from pyops.models.common.crops import mask_boxes
from pyops.models.common.model import BACKBONE, Detections, Example
from pyops.models.common.opencv import reduced
from pyops.models.common.resizing import nearest

# The longer side at which regions are kept, and the coarse mask's.
_SIZE, _COARSE = 320, 10
# IoU thresholds: for a positive, for a negative, and for training the refinement.
_POSITIVE, _NEGATIVE, _NEAR = 0.6, 0.2, 0.4
_paste = partial(pyops.paste_masks, convention="detectron2")


def _cut(masks: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Each mask's share of the cells of its own box, [N, side, side]."""
    rois = torch.cat([torch.arange(len(boxes))[:, None], with_context(boxes)], dim=1)
    return pyops.roi_align(masks[:, None], rois, side, aligned=True)[:, 0]


def _means(maps: Tensor, superpixels: Tensor) -> Tensor:
    """The mean of each of [N, H, W] maps in each superpixel."""
    flat = superpixels.flatten()
    areas = flat.bincount()
    return torch.zeros(len(maps), len(areas)).index_add_(1, flat, maps.flatten(1).float()) / areas


class _Regions(NamedTuple):
    """Masks at the size of `superpixels`, and their boxes there."""

    superpixels: Tensor
    masks: Tensor
    boxes: Tensor

    def select(self, indices: Tensor) -> "_Regions":
        return _Regions(self.superpixels, self.masks[indices], self.boxes[indices])


class _RefinementExamples(NamedTuple):
    """A photo's regions that nearly fit an object, and that object as cells and as superpixels."""

    inputs: Tensor
    classes: Tensor
    regions: _Regions
    cells: Tensor
    coverage: Tensor


class SDS(RegionClassifier):
    """A proposal's region is the superpixels that lie mostly in it. Examples also have "masks".

    With `refine`, a 10 x 10 mask is regressed from the features, and by_label superpixel is then
    classified by its mean of that mask and by whether the region had it.
    """

    #: [classes, features + 101, 100], and the superpixels' [3].
    coarse: Tensor
    fine: Tensor

    def __init__(
        self,
        num_classes: int,
        most: int = 150,
        side: int = 96,
        refine: bool = True,
        backbone: str = BACKBONE,
        pretrained: bool = True,
    ) -> None:
        super().__init__(num_classes, most, side, backbone, pretrained)
        self.refine = refine
        self.register_buffer("coarse", torch.zeros(0))
        self.register_buffer("fine", torch.tensor([0, 1, -0.5]))

    def _regions(self, photo: Tensor, proposals: Tensor, objects: Tensor | None = None) -> _Regions:
        small = reduced(photo, _SIZE)
        size = small.shape[1], small.shape[2]
        superpixels = torch.from_numpy(felzenszwalb(small.permute(1, 2, 0).numpy(), 100, 0.8, 20))
        boxes = resize_boxes(proposals[: self.max_proposals], photo.shape[1:], size)
        filled = _paste(torch.ones(len(boxes), 8, 8), boxes, size)
        masks = (_means(filled, superpixels) > 0.8)[:, superpixels]
        if objects is not None:
            masks = torch.cat([nearest(objects.byte(), size).bool(), masks])
        masks = masks[masks.flatten(1).any(dim=1)]
        return _Regions(superpixels, masks, mask_boxes(masks))

    def _features(self, photo: Tensor, regions: _Regions) -> Tensor:
        """The features of each box, and of the box with its background greyed out."""
        boxes = resize_boxes(regions.boxes, regions.superpixels.shape, photo.shape[1:])
        crops, inside = self.warped(photo, boxes), _cut(regions.masks, regions.boxes, self.side)
        masked = torch.lerp(self.backbone.mean, crops, inside[:, None])
        return torch.cat([self.describe(crops), self.describe(masked)], dim=1) / 2**0.5

    def _with_shape(self, features: Tensor, regions: _Regions) -> Tensor:
        shapes = _cut(regions.masks, regions.boxes, _COARSE).flatten(1)
        return torch.cat([features, shapes / _COARSE], dim=1)

    def _evidence(self, inputs: Tensor, classes: Tensor, regions: _Regions) -> Tensor:
        """For each region and superpixel: the coarse mask's mean, and whether it is inside."""
        coarse = torch.zeros(len(inputs), _COARSE**2)
        for index in classes.unique():
            coarse[classes == index] = linear.apply(self.coarse[index], inputs[classes == index])
        coarse = coarse.clamp(0, 1).view(-1, _COARSE, _COARSE)
        pasted = _paste(coarse, with_context(regions.boxes), regions.superpixels.shape, None)
        return torch.stack([_means(x, regions.superpixels) for x in (pasted, regions.masks)], 2)

    @torch.no_grad()
    def fit(self, examples: Sequence[Example], seed: int) -> None:
        rows, refinements = [], []
        for example in examples:
            photo, labels = example["photo"], example["labels"]
            regions = self._regions(photo, example["proposals"], example["masks"])
            objects = nearest(example["masks"].byte(), regions.superpixels.shape)
            features = self._features(photo, regions)
            ious = pyops.mask_iou(regions.masks, objects)
            rows.append((features, by_class(ious, labels, self.num_classes)))
            # An object's own mask would teach that regions need no refinement.
            is_near, closest, _ = nearest_object(ious * (ious < 1), labels, _NEAR)
            near, truth = regions.select(is_near), objects[closest]
            inputs = self._with_shape(features[is_near], near)
            targets = _cut(truth, near.boxes, _COARSE).flatten(1), _means(truth, near.superpixels)
            refinements.append(_RefinementExamples(inputs, labels[closest] - 1, near, *targets))
        features, ious = map(torch.cat, zip(*rows, strict=True))
        self.fit_svms(features, ious >= _POSITIVE, ious < _NEGATIVE, seed)
        self._fit_refinement(refinements)

    def _fit_refinement(self, refinements: list[_RefinementExamples]) -> None:
        rows = [(part.inputs, part.classes, part.cells) for part in refinements]
        inputs, classes, cells = map(torch.cat, zip(*rows, strict=True))
        by_label = [classes == index for index in range(self.num_classes)]
        self.coarse = torch.stack([linear.ridge(inputs[mask], cells[mask], 1) for mask in by_label])
        evidence = torch.cat([self._evidence(*part[:3]).flatten(0, 1) for part in refinements])
        is_touched = evidence.sum(dim=1) > 0
        targets = torch.cat([part.coverage.flatten() for part in refinements])[is_touched] > 0.5
        if len(targets.unique()) == 2:
            fitted = LogisticRegression().fit(evidence[is_touched].numpy(), targets.numpy())
            self.fine = torch.tensor([*fitted.coef_[0], *fitted.intercept_]).float()

    def detect(self, photo: Tensor, proposals: Tensor) -> Detections:
        regions = self._regions(photo, proposals)
        features = self._features(photo, regions)
        indices, classes, scores = self.best(features, regions.boxes)
        regions = regions.select(indices)
        masks = regions.masks
        if self.refine:
            inputs = self._with_shape(features[indices], regions)
            evidence = self._evidence(inputs, classes, regions)
            is_in = (linear.apply(self.fine, evidence) > 0) & (evidence.sum(dim=2) > 0)
            # Where nothing is left, as for a class with too few examples, the region stays.
            masks = is_in[:, regions.superpixels].where(is_in.any(dim=1)[:, None, None], masks)
        size = photo.shape[1:]
        whole = torch.tensor([0.0, 0, size[1], size[0]]).expand(len(masks), 4)
        return {
            "boxes": resize_boxes(mask_boxes(masks), masks.shape[1:], size),
            "labels": classes + 1,
            "scores": scores,
            "masks": pyops.paste_masks_rle(masks.float(), whole, size, convention="detectron2"),
        }
