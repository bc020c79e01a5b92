"""Segmentation by mean shift (Comaniciu and Meer, 2002)."""

import numpy as np
from sklearn import cluster

from pyops.models.base import at_least
from pyops.models.classical._clustering import Clustering

_SEEDS, _NEIGHBOURS = 60, 0.03


class MeanShift(Clustering):
    """`bandwidth` is the flat kernel's radius. With None, it reaches 3% of a photo's pixels."""

    def __init__(self, bandwidth: float | int | None = None, position: float = 100.0) -> None:
        super().__init__(position)
        at_least(1, bandwidth=1 if bandwidth is None else bandwidth)
        self.bandwidth = bandwidth

    def estimator(self, pixels: np.ndarray) -> cluster.MeanShift:
        radius = self.bandwidth or cluster.estimate_bandwidth(
            pixels, quantile=_NEIGHBOURS, n_samples=500
        )
        return cluster.MeanShift(bandwidth=max(radius, 1), seeds=pixels[:_SEEDS]).fit(pixels)
