"""What the agent has learned and counted about one knob."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

from tidewise.agent.habits import Habits
from tidewise.agent.stopwatch import Reading
from tidewise.control.budget import Budget
from tidewise.control.costs import RUN, Costs
from tidewise.control.demand import Curve
from tidewise.control.groups import Group, Groups
from tidewise.control.health import Health
from tidewise.control.waits import Waits

BIDS = 256  # enough to place a price within a few percent of spending, and to sort in under a millisecond
USUAL = 32  # bids that stand for a typical request
HOPELESS = 3.0  # in targets; a dependency need not be known to be any slower than this
CAUTION = 10.0  # while a block is overdue and none has come back since, the dependency counts as this much slower

# The share of blocks that may fail, and for how long more may. A local block's errors are often its callers' doing.
REMOTE_TOLERANCE, LOCAL_TOLERANCE = (0.25, 0.0), (0.5, 1000.0)


class Ledger:
    def __init__(
        self, name: str, labels: Sequence[str], default: int, prior_ms: Curve, stated_ms: Curve | None, remote: bool
    ) -> None:
        self.name, self.labels, self.default, self.remote = name, labels, default, remote
        self.prior_ms, self._stated_ms = prior_ms, stated_ms
        self.learned = None if stated_ms and not remote else Costs(prior_ms)
        self.groups = Groups(self.learned or Costs(prior_ms))
        self._free = (0.0,) * len(labels)
        self._copy_costs()
        self.priced_ms = self.cost_ms
        """The costs that the current price was worked out for."""
        self.risk = 1.0
        self.habits = Habits()
        self.holds = self.learned is None
        """An open block of this knob is work under way, and not a wait."""
        self.low, self.high = 0, len(labels)
        """A policy's bounds, as a slice of the tiers."""
        self.budget: Budget | None = None
        self.declared_budget: Budget | None = None
        self.mean_worth: float | None = None
        self.mean_size = 1.0
        self._worths = self._sizes = 0
        self.reset()

    def reset(self) -> None:
        """Drop what belongs to one process. What tiers cost is as true after a fork."""
        self.open: dict[Any, float] = {}  # block -> its expected cost
        self.bids: deque[tuple[float, Curve, float, int, Any, int]] = deque(maxlen=BIDS)
        """Worth, gains, size, serial, lane, and how many tiers it could choose from."""
        self.waits = Waits()
        self.health = Health(len(self.labels), *(REMOTE_TOLERANCE if self.remote else LOCAL_TOLERANCE))
        self.tail_ms = 0.0  # of the latest request to choose
        self._returned_ms = -math.inf  # when the latest remote block to have come back in good time began
        self._alarmed_ms = -math.inf  # when the latest that did not came back
        self.chosen = [0] * len(self.labels)
        self.failed = self.retries = 0
        self.spent_ms = self.full_ms = 0.0  # what blocks took, and would have taken at the top tier
        self._usual: tuple[int, float, float, Curve] = (-BIDS, 1.0, 1.0, self._free)

    def _copy_costs(self) -> None:
        learned_ms = self.learned.ms if self.learned else ()
        self.known = self.learned is None or self.learned.known
        self.cost_ms: Curve = self._stated_ms or (self._free if self.remote else learned_ms)
        """What each tier takes of the scarce resource."""
        self.time_ms: Curve = learned_ms or self.cost_ms
        """What each tier takes of the deadline."""

    def note_worth(self, worth: float) -> None:
        self._worths += 1
        mean = self.mean_worth or 0.0
        self.mean_worth = mean + (worth - mean) / (self._worths if self._worths < BIDS else BIDS)

    def note_size(self, size: float) -> None:
        self._sizes += 1
        self.mean_size += (size - self.mean_size) / min(self._sizes, BIDS)

    def publish(self, now_ms: float, pace_ms: float) -> None:
        if learned := self.learned:
            caution = 1.0
            if self.remote:
                alarm = learned.alarm if now_ms - self._alarmed_ms < pace_ms else 1.0
                caution = max(self._check_open(learned, now_ms, pace_ms), alarm)
                learned.uneasy = caution > 1
            learned.publish()
            self.risk = learned.risk * caution
            self._copy_costs()

    def _check_open(self, learned: Costs, now_ms: float, pace_ms: float) -> float:
        """A slowdown shows in the open blocks long before they come back. Returns a factor of caution."""
        unanswered = (
            block
            for block in tuple(self.open)
            if block.began_ms > self._returned_ms and not learned.trivial(block.tier)
        )
        blocks = list(islice(unanswered, RUN)) if learned.known else []
        ratios = [(now_ms - block.began_ms) / block.size / learned.ms[block.tier] for block in blocks]
        far = math.exp(learned.far)
        if len(blocks) == RUN and min(ratios) > far and now_ms - blocks[-1].began_ms < HOPELESS * pace_ms:
            learned.slow_down(min(ratios), {block.tier for block in blocks})
        return CAUTION if blocks and max(ratios) > far and now_ms - blocks[-1].began_ms < HOPELESS * pace_ms else 1.0

    def note_return(self, tier: int, size: float, began_ms: float, now_ms: float) -> None:
        if self.learned and not self.learned.trivial(tier):
            if self.learned.surprising(tier, (now_ms - began_ms) / size):
                self._alarmed_ms = now_ms
            else:
                self._returned_ms = max(self._returned_ms, began_ms)

    def learn(
        self, tier: int, size: float, group: Group | None, reading: Reading, wall_ms: float, sharers: int
    ) -> float:
        """Returns the block's cost, as well as it is known. `size` is as the caller stated it."""
        assert self.learned is not None
        self.habits.note(reading, wall_ms)
        if reading.alone or not self.habits.hands_off:
            cost_ms = reading.all_ms if reading.alone else reading.own_ms
            self.groups.observe(group, tier, cost_ms / size)
        else:  # whose work the other threads did cannot be told
            size *= group.factor if group else self.groups.typical
            self.learned.observe_shared(tier, reading.all_ms / size)
            cost_ms = min(wall_ms, size * self.learned.ms[tier])
        self.holds = not self.remote and self.habits.holds(cost_ms * sharers, wall_ms)
        self._copy_costs()
        return cost_ms

    def usual(self) -> tuple[float, float, Curve]:
        """A typical request's worth, size, and value at each tier."""
        count = sum(self.chosen)
        if self.bids and count - self._usual[0] >= min(count / 2, USUAL):
            bids = tuple(self.bids)[-4 * USUAL :]
            worth, size = (sum(bid[place] for bid in bids) / len(bids) for place in (0, 2))  # type: ignore[misc]
            shapes = [bid[1] for bid in bids[-USUAL:]]
            self._usual = count, worth, size, [worth * sum(gains) / len(shapes) for gains in zip(*shapes, strict=True)]
        return self._usual[1:]

    def usual_gains(self) -> Curve:
        worth, _, values = self.usual()
        return [value / worth for value in values] if worth else values
