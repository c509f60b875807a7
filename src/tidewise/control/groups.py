"""Learning how much heavier or lighter than the rest each group of requests is."""

import math
from collections import OrderedDict
from collections.abc import Hashable

from tidewise.control.costs import OUTLIER, WARM_UP, Costs

MAX_GROUPS = 256
IDLE = 16 * MAX_GROUPS  # choices without a sight of a group, before a new one may take its place
GROUP_WEIGHT, TYPICAL_WEIGHT = 0.1, 0.02
LEAST_RATIO, MOST_TYPICAL = 1e-3, 16.0  # how far one sample may pull a group down, and the typical factor up
BANDS = 2  # to each doubling of size
NEAR = (-1, 1, -2, 2, -3, 3)  # a new band starts from a neighbour's factor

Key = tuple[Hashable, int | None]
"""The caller's group, and the band of the caller's size."""


def band(size: float) -> int:
    return math.floor(BANDS * math.log2(size))


class Group:
    __slots__ = ("blocks", "factor", "samples", "seen", "tiers", "wall_ms")

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self.samples = self.seen = 0
        self.blocks = self.tiers = 0  # totals, for reports
        self.wall_ms = 0.0


class Groups:
    """A block costs its tier's cost times its size times its group's factor, which mends what size gets wrong."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._found = 0
        self.table: OrderedDict[Key, Group] = OrderedDict()
        self.typical = 1.0
        """The factor for a request with no group, or with one that there is no room for."""

    def find(self, key: Key) -> Group | None:
        self._found += 1
        table = self.table
        try:
            if (group := table.get(key)) is None:
                if len(table) >= MAX_GROUPS:
                    if next(iter(table.values())).seen > self._found - IDLE:
                        return None
                    table.popitem(last=False)
                name, place = key
                near = (table.get((name, place + step)) for step in NEAR) if place is not None else ()
                group = table[key] = Group(next((each.factor for each in near if each), self.typical))
            table.move_to_end(key)
        except (KeyError, RuntimeError):  # another thread changed the table meanwhile
            return None
        group.seen = self._found
        return group

    def observe(self, group: Group | None, tier: int, cost_ms: float) -> None:
        """`cost_ms` is per unit of size."""
        costs = self._costs
        if group is None:
            costs.observe(tier, cost_ms / self.typical)
            return
        factor = group.factor
        if costs.trivial(tier):  # it shows nothing of the group, whose factor must not hold it there for ever
            group.factor += (self.typical - factor) * TYPICAL_WEIGHT / 4
            costs.observe(tier, cost_ms / factor)
            return
        group.samples += 1
        if costs.known:
            ratio = max(cost_ms / factor / costs.ms[tier], LEAST_RATIO)
            if group.samples <= WARM_UP:  # the surprise is the group's, and says nothing of the tier
                group.factor = factor = factor * ratio ** (1 / group.samples)
            else:
                group.factor *= math.exp((min(ratio, OUTLIER) - 1) * GROUP_WEIGHT)
            if ratio == LEAST_RATIO:  # a wild size, or a block that did nothing
                return
        costs.observe(tier, cost_ms / factor)
        self.typical += (min(group.factor, MOST_TYPICAL * self.typical) - self.typical) * TYPICAL_WEIGHT
