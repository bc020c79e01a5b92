"""Boxes that may hold an object of any kind: the base class, and OpenCV's methods."""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.transform import resize_boxes
from torchvision.ops import box_convert

from pyops.models.common.model import Detections, Detector, at_least, checked
from pyops.models.common.opencv import bgr, contrib, reduced

# OpenCV is not given a photo with a shorter side. Its one proposal is the whole photo.
_MIN_SIDE = 32


class Proposer(Detector):
    """Photos are scaled down to `size`, and the `most` best boxes of each are kept."""

    names = ("object",)

    def __init__(self, size: int = 320, most: int = 1000) -> None:
        super().__init__()
        at_least(_MIN_SIDE, size=size)
        at_least(1, most=most)
        self.size, self.max_proposals = size, most

    def propose(self, photo: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes as (x1, y1, x2, y2), best first, and their scores. The photo is scaled already."""
        raise NotImplementedError

    def _detect(self, photo: Tensor) -> Detections:
        small = reduced(photo, self.size)
        boxes, scores = self.propose(small)
        return {
            "boxes": resize_boxes(boxes, small.shape[1:], photo.shape[1:]),
            "labels": torch.ones(len(boxes), dtype=torch.int64),
            "scores": scores,
        }

    def predict(self, photos: Sequence[Tensor]) -> list[Detections]:
        return list(map(self._detect, checked(photos)))


class _FromOpenCV(Proposer):
    """OpenCV gives only an order, so the boxes score 1, 1/2, 1/3 and so on."""

    def ranked(self, image: np.ndarray) -> np.ndarray:
        """(x, y, width, height), best first."""
        raise NotImplementedError

    def propose(self, photo: Tensor) -> tuple[Tensor, Tensor]:
        height, width = photo.shape[1:]
        found: Any = self.ranked(bgr(photo)) if min(height, width) >= _MIN_SIDE else ()
        found = found[: self.max_proposals] if len(found) else [(0, 0, width, height)]
        boxes = box_convert(torch.tensor(np.array(found)).float(), "xywh", "xyxy")
        return boxes, 1 / torch.arange(1, len(boxes) + 1)


class SelectiveSearch(_FromOpenCV):
    """Uijlings et al. (2013). With `quality` it tries more colour spaces and finer starts."""

    def __init__(self, size: int = 320, most: int = 1000, quality: bool = False) -> None:
        super().__init__(size, most)
        self.quality = quality

    def ranked(self, image: np.ndarray) -> np.ndarray:
        search = contrib("ximgproc").segmentation.createSelectiveSearchSegmentation()
        search.setBaseImage(image)
        if self.quality:
            search.switchToSelectiveSearchQuality()
        else:
            search.switchToSelectiveSearchFast()
        ctypes.CDLL(None).srand(1)  # OpenCV shuffles the ranks with the C library's rand.
        return search.process()


class EdgeBoxes(_FromOpenCV):
    """Zitnick and Dollár (2014). `model` is OpenCV's structured forest, model.yml.gz."""

    def __init__(self, model: Path | str, size: int = 500, most: int = 1000) -> None:
        super().__init__(size, most)
        try:
            self.forest = contrib("ximgproc").createStructuredEdgeDetection(str(model))
        except cv2.error:
            raise ValueError(f"{model} could not be read as a structured forest") from None

    def ranked(self, image: np.ndarray) -> np.ndarray:
        edges = self.forest.detectEdges(image[..., ::-1] / np.float32(255))
        angles = self.forest.computeOrientation(edges)
        finder = contrib("ximgproc").createEdgeBoxes(maxBoxes=self.max_proposals, minBoxArea=400)
        return finder.getBoundingBoxes(self.forest.edgesNms(edges, angles), angles)[0]


class Bing(_FromOpenCV):
    """Cheng et al. (2014). `model` is OpenCV's folder ObjectnessTrainedModel."""

    def __init__(self, model: Path | str, size: int = 500, most: int = 1000) -> None:
        super().__init__(size, most)
        self.folder = model
        for colours in "MAXBGR", "HSV", "I":
            for part in "idx", "wS1", "wS2":
                if not (path := Path(model, f"ObjNessB2W8{colours}.{part}.yml.gz")).is_file():
                    raise ValueError(f"BING's model needs the file {path}")

    def ranked(self, image: np.ndarray) -> np.ndarray:
        bing = contrib("saliency").ObjectnessBING_create()
        bing.setTrainingPath(str(self.folder))
        with tempfile.TemporaryDirectory() as scratch, _silenced():
            bing.setBBResDir(scratch)  # It always writes its boxes to a file, and prints.
            corners = bing.computeSaliency(image)[1].reshape(-1, 4)
        # The corners count from 1, and the values are ranks.
        corners = corners[np.argsort(np.ravel(bing.getobjectnessValues()), kind="stable")]
        return np.hstack([corners[:, :2] - 1, corners[:, 2:] - corners[:, :2] + 1])


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Discards what C code prints."""
    sys.stdout.flush()
    with open(os.devnull, "wb") as nowhere, open(os.dup(1), "wb") as kept:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(kept.fileno(), 1)
