"""Segmentation by clustering each photo's pixels on colour and position."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from skimage.color import rgb2lab
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor

from pyops.models.common.model import Example, Fitted, at_least, checked
from pyops.models.common.opencv import reduced
from pyops.models.common.resizing import nearest

# Clusters are fitted to this many pixels. Photos are scaled down to this longer side.
_NUM_SAMPLES, _SIZE = 3000, 640
_MEAN_SHIFT_SEEDS, _BANDWIDTH_QUANTILE = 60, 0.03


class Clustering(Fitted):
    """Clusters CIELAB colour and position, scaled so that the longer side is `position`."""

    def __init__(self, position: float) -> None:
        super().__init__()
        at_least(0, position=position)
        self.position = position

    def estimator(self, pixels: np.ndarray) -> Any:
        """A scikit-learn estimator, fitted to [N, 5] pixels."""
        raise NotImplementedError

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        """There is nothing to learn, because each photo is clustered by itself."""

    def _clusters(self, photo: Tensor) -> Tensor:
        colours = rgb2lab(reduced(photo, _SIZE).permute(1, 2, 0).double().numpy())
        size = colours.shape[:2]
        positions = np.indices(size).transpose(1, 2, 0) * self.position / max(size)
        pixels = np.concatenate([colours, positions], axis=2).reshape(-1, 5)
        with warnings.catch_warnings():  # A plain photo has fewer clusters than were asked for.
            warnings.simplefilter("ignore", ConvergenceWarning)
            estimator = self.estimator(np.random.default_rng(0).choice(pixels, _NUM_SAMPLES))
        found = torch.from_numpy(estimator.predict(pixels)).unique(return_inverse=True)[1]
        return nearest(found.view(1, *size).float(), photo.shape[1:])[0].long()

    def predict(self, photos: Sequence[Tensor]) -> list[Tensor]:
        """For each photo, of any size: each pixel's cluster, counted from 0."""
        return list(map(self._clusters, checked(photos)))


class KMeans(Clustering):
    """Lloyd (1982)."""

    def __init__(self, clusters: int = 11, position: float = 100.0) -> None:
        super().__init__(position)
        at_least(1, clusters=clusters)
        self.clusters = clusters

    def estimator(self, pixels: np.ndarray) -> cluster.KMeans:
        return cluster.KMeans(self.clusters, random_state=0).fit(pixels)


class GMM(KMeans):
    """A mixture of Gaussians, fitted by EM (Dempster, Laird and Rubin, 1977)."""

    def estimator(self, pixels: np.ndarray) -> GaussianMixture:
        # No cluster is narrower than a just visible difference in colour.
        return GaussianMixture(self.clusters, reg_covar=1, random_state=0).fit(pixels)


class MeanShift(Clustering):
    """Comaniciu and Meer (2002). The default `bandwidth` is the radius that holds 3% of pixels."""

    def __init__(self, bandwidth: float | int | None = None, position: float = 100.0) -> None:
        super().__init__(position)
        at_least(1, bandwidth=1 if bandwidth is None else bandwidth)
        self.bandwidth = bandwidth

    def estimator(self, pixels: np.ndarray) -> cluster.MeanShift:
        radius = self.bandwidth or cluster.estimate_bandwidth(
            pixels, quantile=_BANDWIDTH_QUANTILE, n_samples=500
        )
        seeds = pixels[:_MEAN_SHIFT_SEEDS]
        return cluster.MeanShift(bandwidth=max(radius, 1), seeds=seeds).fit(pixels)
