"""Latency histograms that can be added up across replicas and time, which percentiles cannot."""

import math
from collections.abc import Mapping

PER_DOUBLING = 8  # a bucket is 9% wide, and a percentile read from within it is closer still
BUCKETS = 24 * PER_DOUBLING  # to four and a half hours


def bucket(latency_ms: float) -> int:
    return min(int(PER_DOUBLING * math.log2(1 + latency_ms)), BUCKETS - 1)


def edge_ms(place: float) -> float:
    return math.pow(2, place / PER_DOUBLING) - 1


def quantile_ms(counts: Mapping[int, float], share: float) -> float | None:
    left = share * sum(counts.values())
    for place in sorted(counts):
        if counts[place] >= left > 0:
            return edge_ms(place + left / counts[place])
        left -= counts[place]
    return None
