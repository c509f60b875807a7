"""A knob's own latency budget: for each group, the highest tier at which its mean, or a percentile, meets it."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

from tidewise.control.costs import WARM_UP, Costs
from tidewise.control.groups import MAX_GROUPS, Group, Groups, Key
from tidewise.control.health import SELDOM

OVER, MOST_KEPT = 10, 1000  # a group keeps samples enough for this many to lie over its percentile
SORT_EVERY = 16


class _Record:
    def __init__(self, kept: int) -> None:
        self.credit = 0.0
        self.ratios: deque[float] = deque(maxlen=kept)  # of latency to its prediction
        self.count = 0
        self.margin = 1.0


class Budget:
    def __init__(self, budget_ms: float, percentile: float | None, prior_ms: Sequence[float]) -> None:
        """`percentile` is None for the mean. Latency is learned apart from cost, since it includes waits."""
        self.budget_ms, self.percentile = budget_ms, percentile
        self._over = None if percentile is None else 1 - percentile / 100
        self._kept = min(MOST_KEPT, math.ceil(OVER / self._over)) if self._over else 0
        self._costs = Costs(prior_ms)
        self._groups = Groups(self._costs)
        self._records: dict[Group | None, _Record] = {}

    def allow(self, key: Key | None, size: float) -> tuple[int, Group | None]:
        """How many tiers this block may choose from, and the group to give to `observe`."""
        group = self._groups.find(key) if key else None
        times_ms, record = self._costs.ms, self._record(group)
        most_ms = self.budget_ms / size / (group.factor if group else self._groups.typical) / record.margin
        count = bisect_right(times_ms, most_ms) if self._costs.known else len(times_ms)
        if count == len(times_ms):
            return count, group
        if count and not self._over:  # take the next tier just often enough to bring the mean up to the budget
            record.credit += (most_ms - times_ms[count - 1]) / (times_ms[count] - times_ms[count - 1])
        elif count and self._over:  # probe the next tier, whose estimate would otherwise never mend
            record.credit += self._over / 4 * (1 if self._costs.in_doubt(count, changeable=True) else SELDOM)
        if record.credit >= 1:
            record.credit -= 1
            count += 1
        return max(count, 1), group

    def observe(self, group: Group | None, size: float, tier: int, wall_ms: float) -> None:
        costs, record = self._costs, self._record(group)
        if self._over and costs.samples[tier] and (group is None or group.samples >= WARM_UP):
            record.ratios.append(wall_ms / size / (group.factor if group else self._groups.typical) / costs.ms[tier])
            record.count += 1
            if record.count < SORT_EVERY or not record.count % SORT_EVERY:
                ratios = sorted(record.ratios)
                record.margin = max(ratios[-max(1, int(self._over * len(ratios)))], 0.1)
        self._groups.observe(group, tier, wall_ms / size)
        costs.publish()

    def _record(self, group: Group | None) -> _Record:
        if (record := self._records.get(group)) is None:
            if len(self._records) > 2 * MAX_GROUPS:
                self._records.clear()
            record = self._records[group] = _Record(self._kept)
        return record
