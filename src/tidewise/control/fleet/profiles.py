"""What the fleet learns from its past: each node's daily pattern of spare cores, and each pool's survival curve."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tidewise.allocate.problem import Floats, Ints
from tidewise.control.fleet.capacity import DAY_S, HOUR_S, Nodes, Pool

DAY_WEIGHT = 0.3  # of the latest day in an hour's figure
AHEAD_HOURS = 3  # a job is given only the cores that should stay spare for this long
SMOOTH_S = 1800.0
STALE_S = 600.0  # without a reading, after which the pattern stands in for the last one

AGES_S = HOUR_S * np.array([0, 1 / 6, 0.5, 1.5, 4, 12, 36, math.inf])  # a curve has one hazard between each two
HORIZON_S = 2.0 * HOUR_S
MEMORY_S = 7.0 * DAY_S
PRIOR_S = 1.0 * HOUR_S  # what is assumed counts as much as this much watching
PRIOR_LIFE_S = {"preemptible": 6.0 * HOUR_S, "tidal": 7.0 * DAY_S, "idle": 30.0 * DAY_S, "dedicated": 60.0 * DAY_S}
LONGEST_STEP_S = 900.0  # a longer gap was not watched
# The share of the horizon that a node of each age will spend at each age.
_AHEAD = np.diff(np.clip(AGES_S - AGES_S[:-1, None], 0, HORIZON_S)) / HORIZON_S


class DailyPattern:
    """Of several series at once. NaN is a missing reading, or an hour that has never been seen."""

    def __init__(self, count: int = 0) -> None:
        self.hours = np.full((count, 24), np.nan)
        self._totals, self._counts, self._hour = np.zeros(count), np.zeros(count), 0

    def grow(self, count: int) -> None:
        more = count - len(self.hours)
        self.hours = np.vstack([self.hours, np.full((more, 24), np.nan)])
        self._totals, self._counts = np.pad(self._totals, (0, more)), np.pad(self._counts, (0, more))

    def observe(self, now_s: float, values: Floats) -> None:
        if (hour := int(now_s // HOUR_S)) != self._hour:
            seen, column = self._counts > 0, self.hours[:, self._hour % 24]
            mean, old = self._totals[seen] / self._counts[seen], column[seen]
            column[seen] = np.where(np.isnan(old), mean, old + DAY_WEIGHT * (mean - old))
            self._totals[:], self._counts[:], self._hour = 0, 0, hour
        known = np.isfinite(values)
        self._totals += np.where(known, values, 0)
        self._counts += known

    def at(self, time_s: float) -> Floats:
        return self.hours[:, int(time_s // HOUR_S) % 24]


class Survival:
    """A hazard that depends on a node's age, for each pool. A pool counts as one node, as its nodes may go as one."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._prior = np.array([1 / PRIOR_LIFE_S[pool.kind] for pool in pools])
        self.watched_s, self.losses = np.zeros((2, len(pools), len(AGES_S) - 1))
        self.together = np.full(len(pools), 0.5)  # the share of a pool that goes when any of it does

    def observe(self, elapsed_s: float, pools: Ints, ages: Ints, lost: NDArray[np.bool_]) -> None:
        """For each node that was up at the start of the step."""
        shape, kept = self.losses.shape, math.exp(-elapsed_s / MEMORY_S)
        cells = pools * shape[1] + ages
        watched, gone = (np.bincount(each, minlength=self.losses.size).reshape(shape) for each in (cells, cells[lost]))
        sizes = np.maximum(watched.sum(1, keepdims=True), 1)
        self.watched_s = kept * self.watched_s + elapsed_s * watched / sizes
        self.losses = kept * self.losses + gone / sizes
        share = (gone / sizes).sum(1)
        self.together += np.where(share > 0, 0.2 * (share - self.together), 0)

    def overall(self) -> Floats:
        """Losses a second, by pool."""
        rates: Floats = (self.losses.sum(1) + PRIOR_S * self._prior) / (self.watched_s.sum(1) + PRIOR_S)
        return rates

    def ahead(self) -> Floats:
        """Losses a second over the horizon, by pool and age. An age that was seldom seen takes the pool's rate."""
        hazards = (self.losses + PRIOR_S * self.overall()[:, None]) / (self.watched_s + PRIOR_S)
        rates: Floats = hazards @ _AHEAD.T
        return rates


class Profiles:
    """`observe` the nodes at each step, and then read the columns."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.pattern, self.survival = DailyPattern(), Survival(nodes.pools)
        self.spare = np.zeros(0)  # with missing readings filled in
        self.firm = np.zeros(0)  # the cores that should stay spare
        self.loss_rate = np.zeros(0)  # a second
        self.smooth = np.zeros(0)
        self._read_s, self._since_s = np.zeros((2, 0))
        self._up, self._ages = np.zeros(0, bool), np.zeros(0, np.intp)
        self._then_s: float | None = None

    def grow(self) -> None:
        if more := len(self._nodes) - len(self.spare):
            self.pattern.grow(len(self._nodes))
            self.spare, self.smooth, self._read_s, self._since_s = (
                np.append(each, np.full(more, np.nan))
                for each in (self.spare, self.smooth, self._read_s, self._since_s)
            )
            self._up, self._ages = np.pad(self._up, (0, more)), np.pad(self._ages, (0, more))

    def observe(self, now_s: float) -> None:
        self.grow()
        elapsed_s = 0.0 if self._then_s is None else min(max(now_s - self._then_s, 0.0), LONGEST_STEP_S)
        self._then_s = now_s
        self._observe_lives(now_s, elapsed_s)
        self._observe_spare(now_s, elapsed_s)

    def _observe_lives(self, now_s: float, elapsed_s: float) -> None:
        nodes = self._nodes
        is_open = np.array([pool.open_for_s(now_s) > 0 for pool in nodes.pools])  # a closing is no surprise
        watched, lost = self._up & is_open[nodes.pool], ~nodes.up | (nodes.since_s != self._since_s)
        self.survival.observe(elapsed_s, nodes.pool[watched], self._ages[watched], lost[watched])
        self._up, self._since_s = nodes.up.copy(), nodes.since_s.copy()
        self._ages = np.searchsorted(AGES_S[1:], now_s - nodes.since_s, "right")
        self.loss_rate = self.survival.ahead()[nodes.pool, self._ages]

    def _observe_spare(self, now_s: float, elapsed_s: float) -> None:
        readings, usual = self._nodes.spare, self.pattern.at(now_s)
        self.pattern.observe(now_s, readings)
        read = np.isfinite(readings)
        self._read_s[read] = now_s
        held = np.where((now_s - self._read_s <= STALE_S) | np.isnan(usual), self.spare, usual)
        spare = np.where(read, readings, held)
        smooth = self.smooth + (spare - self.smooth) * -math.expm1(-elapsed_s / SMOOTH_S)
        self.smooth, self.spare = np.where(np.isnan(smooth), spare, smooth), spare
        lowest = usual
        for hours in range(1, AHEAD_HOURS + 1):
            lowest = np.fmin(lowest, self.pattern.at(now_s + hours * HOUR_S))
        # NaN, for a node that has never been read, becomes no cores.
        self.firm = np.fmax(np.minimum(spare, self.smooth + np.fmin(lowest - usual, 0)), 0)
