"""Means of what callers state about their requests, which no single request can move far."""

import math
from collections import deque
from collections.abc import Iterable

RARE = 32  # one sample in this many may be an outlier
OUTLIER = 8.0  # an outlier counts as this many times the largest of the others


def outlier_bound(samples: Iterable[float]) -> float:
    """The most that one of these samples may count for. Zeros say nothing of the scale of the rest."""
    ordered = sorted(filter(None, samples), reverse=True)
    return OUTLIER * ordered[1 + len(ordered) // RARE] if len(ordered) > 1 else math.inf


class RecentMean:
    """The winsorised mean of the last `window` samples. Adding is cheap, and the work is done on reading."""

    def __init__(self, window: int, initial: float) -> None:
        self._samples: deque[float] = deque(maxlen=window)
        self._fresh: deque[float] = deque(maxlen=window)
        self._mean = initial
        self.add = self._fresh.append

    @property
    def known(self) -> bool:
        return bool(self._samples or self._fresh)

    @property
    def mean(self) -> float:
        if (fresh := self._fresh) and 8 * len(fresh) >= len(self._samples):
            self._samples.extend(tuple(fresh))
            fresh.clear()
            bound = outlier_bound(samples := tuple(self._samples))
            self._mean = sum([each if each < bound else bound for each in samples]) / len(samples)
        return self._mean
