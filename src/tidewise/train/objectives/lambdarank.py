"""LambdaRank (Burges et al., 2006): each pair of a query's rows pulls by the NDCG that swapping them would change."""

import math

import numpy as np

from tidewise._compiled import kernel
from tidewise.contracts.arrays import Array
from tidewise.contracts.target import Targets
from tidewise.train.export.ndcg import dcg, gains_of, ndcg_of_ranked, queries_of, ranked

TOP = 30  # one row of a pair is among so many best, so the work grows only as fast as the rows


def lambdarank(scores: Array, targets: Targets) -> tuple[float, Array]:
    """The loss is 1 - NDCG@10, summed over the queries. It has no gradient, and the lambdas stand in for one."""
    (starts, weights), gains = queries_of(targets), gains_of(targets.labels)
    order, ideal = ranked(starts, scores), gains[ranked(starts, gains)]
    total, weight = ndcg_of_ranked(starts, weights, gains[order], ideal)
    best, slopes = dcg(starts, ideal, TOP), np.empty(len(scores), np.float32)
    discounts = 1 / np.log2(np.arange(np.diff(starts).max(initial=0)) + 2)
    slopes[order] = _lambdas(starts, weights, best, discounts, gains[order], scores[order].astype(float))
    return weight - total, slopes


@kernel
def _lambdas(starts: Array, weights: Array, best: Array, discounts: Array, gains: Array, scores: Array) -> Array:
    """Of rows that are ranked by their scores. `best` is each query's highest possible DCG."""
    slopes = np.zeros(len(scores))
    for query in range(len(weights)):
        first, last, total = starts[query], starts[query + 1], 0.0
        for i in range(first, min(first + TOP, last)):
            for j in range(i + 1, last):
                if gains[i] != gains[j]:
                    better, worse = (i, j) if gains[i] > gains[j] else (j, i)
                    change = (
                        (gains[better] - gains[worse]) * (discounts[i - first] - discounts[j - first]) / best[query]
                    )
                    pull = change / (1 + math.exp(min(scores[better] - scores[worse], 30.0)))
                    slopes[better] -= pull
                    slopes[worse] += pull
                    total += 2 * pull
        if total > 0:  # as in LightGBM, so that a long query does not drown the others
            for i in range(first, last):
                slopes[i] *= weights[query] * math.log(1 + total) / math.log(2) / total
    return slopes
