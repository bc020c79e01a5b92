"""Segmentation by a mixture of Gaussians, fitted by EM (Dempster, Laird and Rubin, 1977)."""

import numpy as np
from sklearn.mixture import GaussianMixture

from pyops.models.classical.kmeans import KMeans


class GMM(KMeans):
    def estimator(self, pixels: np.ndarray) -> GaussianMixture:
        # No cluster is narrower than a just visible difference in colour.
        return GaussianMixture(self.clusters, reg_covar=1, random_state=0).fit(pixels)
