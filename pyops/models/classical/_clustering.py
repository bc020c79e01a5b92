"""Segmentation by clustering each photo's pixels on colour and position."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from skimage.color import rgb2lab
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from pyops.models._resizing import nearest
from pyops.models.base import Example, Fitted, at_least, checked
from pyops.models.classical._pictures import reduced

#: The pixels that the clusters are found from, and the longer side at which all are assigned.
SAMPLES, _SIZE = 3000, 640


class Clustering(Fitted):
    """A pixel is its CIELAB colour and its place. The photo's longer side counts `position`."""

    task, is_ready = "clustering", True

    def __init__(self, position: float) -> None:
        super().__init__()
        at_least(0, position=position)
        self.position = position

    def estimator(self, pixels: np.ndarray) -> Any:
        """One of scikit-learn's, fitted."""
        raise NotImplementedError

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        """There is nothing to learn, because each photo is clustered by itself."""

    def _clusters(self, photo: Tensor) -> Tensor:
        colours = rgb2lab(reduced(photo, _SIZE).permute(1, 2, 0).double().numpy())
        size = colours.shape[:2]
        places = np.indices(size).transpose(1, 2, 0) * self.position / max(size)
        pixels = np.concatenate([colours, places], axis=2).reshape(-1, 5)
        with warnings.catch_warnings():  # A plain photo has fewer clusters than were asked for.
            warnings.simplefilter("ignore", ConvergenceWarning)
            estimator = self.estimator(np.random.default_rng(0).choice(pixels, SAMPLES))
        found = torch.from_numpy(estimator.predict(pixels)).unique(return_inverse=True)[1]
        return nearest(found.view(1, *size).float(), photo.shape[1:])[0].long()

    def predict(self, photos: Sequence[Tensor]) -> list[Tensor]:
        """For each photo, of any size: each pixel's cluster, counted from 0."""
        return list(map(self._clusters, checked(photos)))
