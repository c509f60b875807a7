"""Gradient-boosted rankers that predict what a basket will spend on an item."""

from dataclasses import dataclass

import lightgbm
import numpy as np
from onnxmltools import convert_lightgbm
from onnxmltools.convert.common.data_types import FloatTensorType

from tidewise.contracts.bundle import COARSE
from tidewise.recommend.funnel import Funnel
from tidewise.recommend.history import COARSE_FEATURES, FINE_FEATURES, Array, Matrix, Purchases

# Few candidates are bought. Those that were, and the nearest, are all kept; of the rest, this share.
NEAREST, KEPT = 50, 0.1


@dataclass(frozen=True)
class Shape:
    features: int
    trees: int
    leaves: int
    learning_rate: float


SHAPES = {
    COARSE: Shape(COARSE_FEATURES, 12, 8, 0.4),
    "small": Shape(FINE_FEATURES, 20, 15, 0.3),
    "large": Shape(FINE_FEATURES, 250, 63, 0.04),
}


@dataclass(frozen=True)
class Examples:
    features: Matrix
    spend: Array  # per basket
    weights: Array


def examples(funnel: Funnel, later: Purchases, users: int, depth: int, seed: int) -> Examples:
    """What `funnel` would have retrieved, labelled by purchases that neither it nor its history has seen."""
    random = np.random.default_rng(seed)
    baskets = later.baskets_per_user(users)
    later = later.where(np.argsort(later.users, kind="stable"))
    starts = np.searchsorted(later.users, np.arange(users + 1))
    parts = []
    for user in np.flatnonzero(baskets).tolist():
        own = slice(starts[user], starts[user + 1])
        candidates = funnel.retrieve(user, depth)
        spend = np.bincount(later.items[own], later.spend[own], candidates.items.max() + 1)[candidates.items]
        chances = np.where((spend > 0) | (np.arange(len(spend)) < NEAREST), 1.0, KEPT)
        kept = random.random(len(spend)) < chances
        features = funnel.history.fine(user, *candidates.take(kept))
        parts.append((features, np.maximum(spend[kept], 0) / baskets[user], baskets[user] / chances[kept]))
    return Examples(*(np.concatenate(column) for column in zip(*parts, strict=True)))


class Ranker:
    def __init__(self, shape: Shape, data: Examples, seed: int) -> None:
        parameters = {
            "objective": "tweedie",  # for mostly zeros; its mean is the expected spend, which the curves need
            "tweedie_variance_power": 1.2,
            "max_delta_step": 3.0,  # a few items earn thousands of times the mean, and Newton's step would overshoot
            "num_leaves": shape.leaves,
            "learning_rate": shape.learning_rate,
            "min_data_in_leaf": 100,
            "feature_fraction": 0.7 if shape.trees > 100 else 1.0,
            "max_bin": 127,
            "seed": seed,
            "deterministic": True,
            "force_col_wise": True,
            "verbose": -1,
        }
        rows = lightgbm.Dataset(data.features[:, : shape.features], data.spend, weight=data.weights)
        self._booster, self._width = lightgbm.train(parameters, rows, shape.trees), shape.features

    def __call__(self, features: Matrix) -> Matrix:
        return np.asarray(self._booster.predict(features), np.float32)

    def onnx(self) -> bytes:
        graph = convert_lightgbm(self._booster, initial_types=[("features", FloatTensorType([None, self._width]))])
        return bytes(graph.SerializeToString())
