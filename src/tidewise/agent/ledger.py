"""What the agent has learned and counted about one knob."""

from collections import deque
from collections.abc import Sequence

from tidewise.agent.habits import Habits
from tidewise.agent.stopwatch import Reading
from tidewise.control.costs import Costs
from tidewise.control.demand import Curve
from tidewise.control.waits import Waits

BIDS = 256  # enough to place a price within a few percent of spending, and to sort in under a millisecond
TAILS = 31
PATIENCE, MOST_PATIENCE = 32, 512  # requests, before a tier that seemed too slow is tried again


class Ledger:
    def __init__(
        self, name: str, labels: Sequence[str], prior_ms: Curve, stated_ms: Curve | None, remote: bool
    ) -> None:
        self.name, self.labels, self.remote = name, labels, remote
        self._stated_ms = stated_ms
        self.learned = None if stated_ms and not remote else Costs(prior_ms)
        self._free = (0.0,) * len(labels)
        self._copy_costs()
        self.priced_ms = self.cost_ms
        """The costs that the current price was worked out for."""
        self.habits = Habits()
        self.holds = self.learned is None
        """An open block of this knob is work under way, and not a wait."""
        self.mean_worth: float | None = None
        self.mean_size = 1.0
        self._worths = self._sizes = 0
        self.refusals, self._patience = 0, PATIENCE
        self.reset()

    def reset(self) -> None:
        """Drop what belongs to one process. What tiers cost is as true after a fork."""
        self.open: dict[object, float] = {}  # block -> its expected cost
        self.bids: deque[tuple[float, Curve, float, int]] = deque(maxlen=BIDS)  # worth, gains, size, serial
        self.waits = Waits()
        self.tails_ms: deque[float] = deque(maxlen=TAILS)  # from the end of a block to the reply
        self.tail_ms = self.tail_spread_ms = 0.0
        self.chosen = [0] * len(self.labels)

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

    def publish(self) -> None:
        if self.learned:
            self.learned.publish()
            self._copy_costs()
        if tails_ms := sorted(self.tails_ms):  # the median, since a few long polls would sway a mean
            self.tail_ms = tails_ms[(len(tails_ms) - 1) // 2]
            self.tail_spread_ms = tails_ms[(len(tails_ms) - 1) * 9 // 10] - self.tail_ms

    def learn(self, tier: int, size: float, reading: Reading, wall_ms: float, sharers: int) -> float:
        """Returns the block's cost, as well as it is known."""
        assert self.learned is not None
        self.habits.note(reading, wall_ms)
        if reading.alone or not self.habits.hands_off:
            cost_ms = reading.all_ms if reading.alone else reading.own_ms
            self.learned.observe(tier, cost_ms / size)
        else:  # whose work the other threads did cannot be told
            self.learned.observe_shared(tier, reading.all_ms / size)
            cost_ms = min(wall_ms, size * self.learned.ms[tier])
        self.holds = not self.remote and self.habits.holds(cost_ms * sharers, wall_ms)
        self._copy_costs()
        return cost_ms

    def worth_retrying(self, tier: int, size: float, target_ms: float) -> bool:
        """A tier that seems too slow is never served, so its estimate would never mend. Ask on each refusal."""
        if self.learned is None:
            return False
        if self.learned.samples[tier] == 1 and size * self.learned.ms[tier] > target_ms / 2:
            return True  # its one sample may have been a cold cache
        self.refusals += 1
        if self.refusals < self._patience:
            return False
        self.refusals, self._patience = 0, min(4 * self._patience, MOST_PATIENCE)
        return True

    def note_retry_fitted(self, tier: int) -> None:
        if self.learned:
            self.learned.forget(tier)
            self._patience = PATIENCE
