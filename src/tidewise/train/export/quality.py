"""How good an exported model is, on rows that it has not learned."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.scoring.scorer import Scorer
from tidewise.train.export.pairs import item_keys
from tidewise.train.learner import Batch

CALIBRATION_BINS, CURVE_POINTS = 10, 100
RECALL_AT = (1, 2, 5, 10, 20, 50, 100, 200)
MAX_QUERIES = 5000


@dataclass
class Quality:
    figures: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)


def auc(labels: Array, scores: Array) -> float:
    """The chance that a positive row outscores a negative one, with ties as halves."""
    false, true = _roc(labels, scores)
    return float(np.trapezoid(true, false))


def ranking_quality(labels: Array, scores: Array) -> Quality:
    chances = np.clip(scores.astype(float), 1e-7, 1 - 1e-7)
    quality = Quality({"log_loss": -float(np.log(np.where(labels > 0, chances, 1 - chances)).mean())})
    if 0 < labels.sum() < len(labels):
        quality.figures |= {"auc": auc(labels, scores), "calibration": float(chances.sum() / labels.sum())}
        false, true = _roc(labels, scores)
        shown = np.unique(np.linspace(0, len(false) - 1, CURVE_POINTS, dtype=int))
        quality.curves["roc"] = list(zip(false[shown].tolist(), true[shown].tolist(), strict=True))
        bins = np.array_split(scores.argsort(), min(CALIBRATION_BINS, len(scores)))
        quality.curves["calibration"] = [(float(chances[own].mean()), float(labels[own].mean())) for own in bins]
    return quality


def retrieval_quality(scorer: Scorer, held: Sequence[Batch]) -> Quality:
    """How often a row's item is among its user's nearest, of all the items in these rows."""
    users, items = (np.concatenate([scorer(batch.tokens, side) for batch in held]) for side in ("user", "item"))
    keys = np.concatenate([item_keys(scorer.bundle.spec, batch.tokens) for batch in held])
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    asked = np.flatnonzero(np.concatenate([batch.labels for batch in held]))
    if not len(asked):
        return Quality()
    catalogue, ranks = items[firsts].T, []
    for rows in np.array_split(asked[:: len(asked) // MAX_QUERIES + 1], 50):
        cosines = users[rows] @ catalogue
        ranks.append((cosines >= cosines[np.arange(len(rows)), places[rows]][:, None]).sum(1))
    recall = {at: float((np.concatenate(ranks) <= at).mean()) for at in RECALL_AT}
    figures = {"recall_at_10": recall[10], "recall_at_50": recall[50], "items": len(firsts)}
    return Quality(figures, {"recall": list(recall.items())})


def _roc(labels: Array, scores: Array) -> tuple[Array, Array]:
    places = np.unique(-scores, return_inverse=True)[1]
    false, true = (np.append(0, np.bincount(places, weights).cumsum()) for weights in (1.0 - labels, labels))
    return false / false[-1], true / true[-1]
