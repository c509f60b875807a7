"""Reading a curves file: what one request earns and costs at each tier."""

import math
import os
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from tidewise.allocate.calibration import SHORT
from tidewise.contracts.curves import CurvesFile, FeatureModel, group_key
from tidewise.curves.encoding import Encoder

MOST_LOG_LEVEL = 7.0  # a request is taken to be at most a thousand times the usual one, and at least a thousandth


class Predictor:
    def __init__(self, model: FeatureModel) -> None:
        self._encode, self._rising, self._unearned = Encoder(model.terms), model.rising, model.unearned
        self._weights, self._tiers = np.array(model.weights), len(model.weights[0]) // 2 - 1

    def __call__(self, features: Mapping[Any, Any]) -> tuple[list[float], list[float]] | None:
        """Its values and its costs. None if nothing is known of it."""
        columns, entries = self._encode(features)
        if len(columns) == 1:
            return None
        sums = np.dot(entries, self._weights.take(columns, axis=0)).tolist()
        worth = math.exp(min(max(sums[0], -MOST_LOG_LEVEL), MOST_LOG_LEVEL))
        size = math.exp(min(max(sums[self._tiers + 1], -MOST_LOG_LEVEL), MOST_LOG_LEVEL))
        shape = sums[1 : self._tiers + 1]
        values = [worth * each for each in (accumulate(shape, max) if self._rising else shape)]
        for tier in self._unearned:
            values[tier] = SHORT * max(values[:tier])
        return values, [size * each if each > 0 else 0.0 for each in sums[self._tiers + 2 :]]


class Curves:
    """A file from `tidewise curves` or `profile`, for use outside an agent.

    Attributes:
        tiers: Cheapest first: the settings that `profile` kept, as dicts, or else the tiers' names.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = file = CurvesFile.load(Path(path))
        self._predict = Predictor(file.model) if file.model else None
        self.tiers: list[Any] = list(file.settings or file.tiers)

    def values(self, features: Any = None) -> list[float]:
        """What a request with these features, or of this group, earns at each tier. What is unknown is average."""
        return self._curve(features)[0]

    def costs(self, features: Any = None) -> list[float]:
        """What it costs at each tier, in the unit that the curves were fitted in."""
        return self._curve(features)[1]

    def _curve(self, features: Any) -> tuple[list[float], list[float]]:
        if self._predict and isinstance(features, Mapping) and (own := self._predict(features)):
            return own
        try:
            curve = self._file.groups[group_key(self._file.by, features)]
        except (LookupError, TypeError, ValueError, OverflowError):
            curve = self._file.overall
        return list(curve.values), list(curve.costs)
