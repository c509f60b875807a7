"""The ROC curve, and the area under it."""

import numpy as np

from tidewise.contracts.arrays import Array


def roc(labels: Array, scores: Array, weights: Array | float = 1.0) -> tuple[Array, Array]:
    """The shares of the negatives and of the positives that lie at or above each score."""
    places = np.unique(-scores, return_inverse=True)[1]
    false, true = (np.append(0, np.bincount(places, weights * own).cumsum()) for own in (1.0 - labels, labels))
    return false / false[-1], true / true[-1]


def area(false: Array, true: Array) -> float:
    return float(np.trapezoid(true, false))


def auc(labels: Array, scores: Array, weights: Array | float = 1.0) -> float:
    """The chance that a positive row outscores a negative one, with ties as halves."""
    return area(*roc(labels, scores, weights))
