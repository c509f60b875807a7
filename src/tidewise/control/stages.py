"""What stages of work earn for the time that they are given, alone, in series and in parallel.

The same arithmetic splits a request's deadline over a module's knobs, and a scenario's over its modules.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

MOST_POINTS = 32  # a point that adds under 1/32 of the whole rise in value is not worth keeping apart


class Frontier:
    """The most value to be had within each time. Both rise, and there is at least one point."""

    __slots__ = ("ms", "values")

    def __init__(self, points: Iterable[tuple[float, float]]) -> None:
        kept: list[tuple[float, float]] = []
        for ms, value in sorted(points):
            if not kept or value > kept[-1][1]:
                if kept and ms == kept[-1][0]:
                    kept.pop()
                kept.append((ms, value))
        if len(kept) > MOST_POINTS:
            rise, thinned = (kept[-1][1] - kept[0][1]) / (MOST_POINTS - 1), kept[:1]
            for point in kept[1:-1]:
                if point[1] > thinned[-1][1] + rise:
                    thinned.append(point)
            kept = [*thinned, kept[-1]]
        self.ms, self.values = [ms for ms, _ in kept], [value for _, value in kept]

    @property
    def points(self) -> list[tuple[float, float]]:
        return list(zip(self.ms, self.values, strict=True))

    def place(self, ms: float) -> int:
        """The best point within `ms`; the first if none is."""
        return max(0, bisect_right(self.ms, ms + 1e-9) - 1)

    def value(self, ms: float) -> float:
        return self.values[self.place(ms)]

    def then(self, other: "Frontier") -> "Frontier":
        ms, values = np.add.outer(self.ms, other.ms).ravel(), np.add.outer(self.values, other.values).ravel()
        order = ms.argsort()
        kept = order[values[order] >= np.maximum.accumulate(values[order])]
        return Frontier(zip(ms[kept].tolist(), values[kept].tolist(), strict=True))

    def beside(self, other: "Frontier") -> "Frontier":
        least_ms = max(self.ms[0], other.ms[0])
        return Frontier((ms, self.value(ms) + other.value(ms)) for ms in self.ms + other.ms if ms >= least_ms)


NOTHING = Frontier([(0.0, 0.0)])


def in_series(stages: Sequence[Frontier]) -> Frontier:
    return reduce(Frontier.then, stages) if stages else NOTHING


def in_parallel(stages: Sequence[Frontier]) -> Frontier:
    return reduce(Frontier.beside, stages) if stages else NOTHING


def best_use(ms: float, beside: Frontier, after: Frontier, left_ms: float) -> tuple[float, float]:
    """For work of `ms`: the most that the stages beside and after it can earn, and how long its stage then lasts.

    The value is minus infinity if the work would leave the later stages less than their least.
    """
    best, best_ms = -math.inf, ms
    for beside_ms in beside.ms:
        stage_ms = max(ms, beside_ms)
        if stage_ms + after.ms[0] > left_ms + 1e-9:
            break
        if (value := beside.value(stage_ms) + after.value(left_ms - stage_ms)) > best:
            best, best_ms = value, stage_ms
    return best, best_ms


def grant(own: Frontier, beside: Frontier, after: Frontier, left_ms: float) -> float:
    """The part of `left_ms` for a stage that chooses its own tiers. What it leaves unused goes to those after it."""
    least_ms = max(own.ms[0], beside.ms[0])
    if left_ms < least_ms + after.ms[0]:
        return left_ms * least_ms / (least_ms + after.ms[0]) if left_ms > 0 else 0.0
    uses = [(value, best_use(ms, beside, after, left_ms)) for ms, value in own.points]
    _, stage_ms = max((value + others, stage_ms) for value, (others, stage_ms) in uses)
    spare_ms = left_ms - stage_ms - after.ms[after.place(left_ms - stage_ms)]
    # Frontiers are for a typical request. A heavier one needs the spare time, at every stage that has tiers.
    own_ms, later_ms = own.ms[-1] - own.ms[0] or own.ms[0], after.ms[-1] - after.ms[0]
    return stage_ms + spare_ms * (own_ms / (own_ms + later_ms) if later_ms else 1.0)


def split(stages: Sequence[Frontier], total_ms: float) -> list[float]:
    """The times that earn most from stages in series, stretched or squeezed so that they add up to `total_ms`."""
    afters = list(accumulate(reversed(stages[1:]), Frontier.then, initial=NOTHING))[::-1]
    times_ms, left_ms = [], total_ms
    for stage, after in zip(stages, afters, strict=True):
        worth = [value + best_use(ms, NOTHING, after, left_ms)[0] for ms, value in stage.points]
        times_ms.append(stage.ms[worth.index(max(worth))])
        left_ms -= times_ms[-1]
    planned_ms = sum(times_ms)
    return [total_ms * (ms / planned_ms if planned_ms else 1 / len(stages)) for ms in times_ms]
