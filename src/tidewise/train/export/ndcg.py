"""NDCG, with the gain 2 ** grade - 1 that LightGBM and the LETOR sets use."""

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.target import Targets, query_starts

JUDGED_AT = 10


def ndcg(targets: Targets, scores: Array, at: int = JUDGED_AT) -> tuple[float, float]:
    """The queries' weighted sum, and their total weight. One with no grade above 0 is left out."""
    starts, weights = queries_of(targets)
    gains = gains_of(targets.labels)
    return ndcg_of_ranked(starts, weights, gains[ranked(starts, scores)], gains[ranked(starts, gains)], at)


def ndcg_of_ranked(
    starts: Array, weights: Array, gains: Array, ideal: Array, at: int = JUDGED_AT
) -> tuple[float, float]:
    """The same, from the gains in the scores' order and in the best one."""
    reached, best = dcg(starts, gains, at), dcg(starts, ideal, at)
    judged = best > 0
    return float(reached[judged] / best[judged] @ weights[judged]), float(weights[judged].sum())


def queries_of(targets: Targets) -> tuple[Array, Array]:
    """Their starts, and their weights. A query weighs the mean of its rows."""
    assert targets.queries is not None
    starts = query_starts(targets.queries)
    if targets.weights is None or not len(targets.weights):
        return starts, np.ones(len(starts) - 1)
    return starts, np.add.reduceat(targets.weights, starts[:-1], dtype=float) / np.diff(starts)


def gains_of(grades: Array) -> Array:
    gains: Array = np.exp2(grades, dtype=float) - 1
    return gains


def ranked(starts: Array, scores: Array) -> Array:
    """Each query's rows, with the highest score first."""
    return np.lexsort((-scores, _owners(starts)))


def dcg(starts: Array, ranked_gains: Array, at: int) -> Array:
    """Each query's."""
    owners = _owners(starts)
    places = np.arange(len(owners)) - starts[owners]
    return np.bincount(owners, (places < at) * ranked_gains / np.log2(places + 2), len(starts) - 1)


def _owners(starts: Array) -> Array:
    return np.arange(len(starts) - 1).repeat(np.diff(starts))
