"""Segmentation by k-means (Lloyd, 1982)."""

import numpy as np
from sklearn import cluster

from pyops.models.base import at_least
from pyops.models.classical._clustering import Clustering


class KMeans(Clustering):
    def __init__(self, clusters: int = 11, position: float = 100.0) -> None:
        super().__init__(position)
        at_least(1, clusters=clusters)
        self.clusters = clusters

    def estimator(self, pixels: np.ndarray) -> cluster.KMeans:
        return cluster.KMeans(self.clusters, random_state=0).fit(pixels)
