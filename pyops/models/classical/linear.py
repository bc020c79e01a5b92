"""Linear models from scikit-learn, as one tensor each: the weights, and then the bias."""

import warnings
from collections.abc import Sequence

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC
from torch import Tensor

#: A negative that scores more than this lies inside the margin, and so is hard.
MARGIN = -1.0
#: The negatives that are kept from one round of mining to the next.
CACHE = 6000


def apply(weights: Tensor, features: Tensor) -> Tensor:
    """For [D + 1] or [D + 1, outputs] weights."""
    return features.float() @ weights[:-1] + weights[-1]


def svm(positives: Sequence[Tensor], negatives: Sequence[Tensor], cost: float) -> Tensor:
    if not (positives and negatives):
        raise ValueError(
            f"the photos give {len(positives)} examples of an object and {len(negatives)} of "
            "anything else, and some of each are needed"
        )
    targets = [1] * len(positives) + [0] * len(negatives)
    # Positives are few. The large constant feature keeps the bias from being held near 0.
    classifier = LinearSVC(
        C=cost, loss="hinge", class_weight={1: 3, 0: 1}, intercept_scaling=10, random_state=0
    )
    with warnings.catch_warnings():  # Near convergence the ranking no longer changes.
        warnings.simplefilter("ignore", ConvergenceWarning)
        classifier.fit(torch.stack([*positives, *negatives]).double().numpy(), targets)
    return torch.tensor([*classifier.coef_[0], classifier.intercept_[0]]).float()


def ridge(features: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """[D + 1, outputs]. With no examples, it gives 0."""
    if len(features) == 0:
        return torch.zeros(features.shape[1] + 1, targets.shape[1])
    fitted = Ridge(penalty).fit(features.double().numpy(), targets.double().numpy())
    return torch.cat([torch.tensor(fitted.coef_.T), torch.tensor(fitted.intercept_)[None]]).float()
