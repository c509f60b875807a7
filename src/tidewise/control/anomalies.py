"""Noticing that a module's tiers have fallen abnormally, and saying what it looks like.

What a module can spend on a request is its capacity over its traffic, and what that buys depends on what
tiers cost. So in logarithms a fall splits into those three, beside a fourth for the services that it calls,
and the largest part names the cause. The daily tide is slow enough for the baseline to follow it.
"""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

Cause = Literal["traffic", "cost", "capacity", "dependency", "unknown"]

RECENT_S, USUAL_S = 3.0, 180.0
WARM_UP_S = 10.0
HOLD_S = 5.0  # a burst or a pause is over sooner
FALL = 0.12  # of a knob's whole range of tiers
DEVIATIONS = 4.0  # a module whose tiers always swing must fall further
CLEAR = 0.1  # a cause that changed by less than this, in logarithm, explains nothing
FAILURE_WEIGHT = 10.0  # one call in ten failing counts as much as calls 2.7 times as slow
LONGEST_S = 3600.0  # by then the new level is the normal one


class Vitals(NamedTuple):
    rate: float  # requests a second
    cost_ms: float  # the CPU time of a request at the top tiers
    capacity: float  # replicas, less the share of their time that others take
    wait_ms: float  # of a call to another service, at its top tier
    failures: float  # the share of those calls


class Anomaly(NamedTuple):
    cause: Cause
    knob: str
    usual_depth: float
    depth: float
    usual: Vitals
    seen: Vitals
    began_s: float


class Detector:
    def __init__(self) -> None:
        self.firing: dict[Cause, Anomaly] = {}
        self._recent, self._usual = Vitals(0, 0, 0, 0, 0), Vitals(0, 0, 0, 0, 0)
        self._recent_depths: dict[str, float] = {}
        self._usual_depths: dict[str, float] = {}
        self._swings: dict[str, float] = {}  # the variance of each knob's recent depth about its usual one
        self._seen_s = self._idle_s = self._learned_s = self._fallen_s = 0.0

    def expect_change(self) -> None:
        """Take whatever comes next as normal, as after a change of policy."""
        self._learned_s = self._fallen_s = 0.0

    def idle(self, elapsed_s: float) -> None:
        """No knob was used. If that lasts, nothing is being served at a low tier either."""
        self._idle_s += elapsed_s
        if self._idle_s > USUAL_S:
            self.firing.clear()

    def step(self, now_s: float, elapsed_s: float, depths: Mapping[str, float], vitals: Vitals) -> None:
        """`depths` are the mean tiers, from 0 to 1, of the knobs that were used."""
        if elapsed_s <= 0 or not math.isfinite(sum(vitals) + sum(depths.values())):
            return
        self._seen_s, self._idle_s = self._seen_s + elapsed_s, 0.0
        weight = max(elapsed_s / self._seen_s, -math.expm1(-elapsed_s / RECENT_S))
        self._recent = _toward(self._recent, vitals, weight)
        for knob, depth in depths.items():
            before = self._recent_depths.get(knob, depth)
            self._recent_depths[knob] = before + (depth - before) * weight
        self._resolve(now_s)

        falls = {knob: fall for knob in depths if (fall := self._fall(knob))}
        if not falls or self._learned_s < WARM_UP_S:
            self._fallen_s = 0.0
            self._learn(elapsed_s)
            return
        self._fallen_s += elapsed_s
        if self._fallen_s > HOLD_S:
            knob, cause = max(falls, key=falls.__getitem__), _cause(self._usual, self._recent)
            depths_then_now = self._usual_depths[knob], self._recent_depths[knob]
            self.firing.setdefault(cause, Anomaly(cause, knob, *depths_then_now, self._usual, self._recent, now_s))
            self.expect_change()  # so that a second fault on top of this one is seen too

    def _fall(self, knob: str) -> float:
        fall = self._usual_depths.get(knob, 0.0) - self._recent_depths[knob]
        return fall if fall > max(FALL, DEVIATIONS * math.sqrt(self._swings.get(knob, 0.0))) else 0.0

    def _learn(self, elapsed_s: float) -> None:
        self._learned_s += elapsed_s
        if self._learned_s <= WARM_UP_S:  # the recent level is still on its way to wherever it has gone
            self._usual, self._usual_depths = self._recent, dict(self._recent_depths)
            return
        weight = elapsed_s / min(self._learned_s, max(USUAL_S, elapsed_s))
        self._usual = _toward(self._usual, self._recent, weight)
        for knob, depth in self._recent_depths.items():
            gap = depth - self._usual_depths.setdefault(knob, depth)
            self._usual_depths[knob] += gap * weight
            swing = self._swings.get(knob, 0.0)
            self._swings[knob] = swing + (min(gap * gap, FALL * FALL) - swing) * min(1.0, elapsed_s / USUAL_S)

    def _resolve(self, now_s: float) -> None:
        for cause, anomaly in list(self.firing.items()):
            mended = self._recent_depths[anomaly.knob] > anomaly.usual_depth - FALL / 2
            if mended or now_s - anomaly.began_s > LONGEST_S:
                del self.firing[cause]
                self.expect_change()


def _toward(old: Vitals, new: Vitals, weight: float) -> Vitals:
    return Vitals(*(before + (after - before) * weight for before, after in zip(old, new, strict=True)))


def _cause(usual: Vitals, seen: Vitals) -> Cause:
    parts: dict[Cause, float] = {
        "unknown": CLEAR,
        "traffic": _rise(usual.rate, seen.rate),
        "cost": _rise(usual.cost_ms, seen.cost_ms),
        "capacity": _rise(seen.capacity, usual.capacity),
        "dependency": _rise(usual.wait_ms, seen.wait_ms) + FAILURE_WEIGHT * (seen.failures - usual.failures),
    }
    return max(parts, key=parts.__getitem__)


def _rise(before: float, after: float) -> float:
    return math.log(after / before) if before > 0 and after > 0 else 0.0
