"""Judging the replicas that run a new policy against the rest.

Replicas differ, and their requests are not independent, so the yardstick is how far the rest lie from one
another. The test is repeated as evidence comes in, which is why it asks for more than the usual two errors.
"""

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

LEAST_REQUESTS = 50
ERRORS = 3.5
MISSES = 0.01  # the share of requests that a policy may turn late, shed or failed
MAD_TO_DEVIATION = 1.4826


class Trial(NamedTuple):
    """One replica, over the step so far."""

    requests: float
    missed: float
    offered: float
    earned: float


class Gap(NamedTuple):
    """A share on both sides, of which less is better."""

    canary: float
    rest: float
    error: float
    allowed: float

    @property
    def within(self) -> bool:
        return self.canary - self.rest <= self.allowed

    @property
    def harmful(self) -> bool:
        return self.canary - self.rest > max(self.allowed, ERRORS * self.error)


class Verdict(NamedTuple):
    missed: Gap
    lost: Gap  # of the value offered

    @property
    def sound(self) -> bool:
        return self.missed.within and self.lost.within


def judge(canaries: Sequence[Trial], rest: Sequence[Trial], max_value_loss: float) -> Verdict | None:
    """None until both sides have served enough."""
    sides = [[each for each in side if each.requests] for side in (canaries, rest)]
    if any(sum(each.requests for each in side) < LEAST_REQUESTS for side in sides):
        return None
    return Verdict(
        _gap(*sides, share=lambda each: each.missed / each.requests, allowed=MISSES),
        _gap(*sides, share=_lost, allowed=max_value_loss),
    )


def _lost(trial: Trial) -> float:
    return min(max(1 - trial.earned / trial.offered, 0.0), 1.0) if trial.offered else 0.0


def _gap(*sides: list[Trial], share: Callable[[Trial], float], allowed: float) -> Gap:
    requests = [sum(each.requests for each in side) for side in sides]
    canary, pooled = (
        sum(each.requests * share(each) for each in side) / total for side, total in zip(sides, requests, strict=True)
    )
    shares = [share(each) for each in sides[1]]
    typical = median(shares)  # one sick replica among the rest must not excuse the canary
    between = MAD_TO_DEVIATION * median(abs(each - typical) for each in shares)
    by_replica = between**2 * sum(1 / len(side) for side in sides)
    both = (canary + pooled) / 2
    by_request = max(both * (1 - both), 0.0) * sum(1 / total for total in requests)
    return Gap(canary, typical, math.sqrt(max(by_replica, by_request)), allowed)
