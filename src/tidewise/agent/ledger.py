"""What the agent has learned and counted about one knob."""

from collections import deque
from collections.abc import Sequence

from tidewise.agent.stopwatch import Reading
from tidewise.control.costs import Costs
from tidewise.control.demand import Curve
from tidewise.control.waits import Waits

BIDS = 256  # enough to place a price within a few percent of spending, and to sort in under a millisecond
WEIGHT = 0.05  # of one sample, in the running means here
HOLDING = 0.5  # a lone block that computes for this share of its time is bound by the resource, not by I/O
SATURATING = 0.8  # failing a lone block: overlapping ones that between them keep a core this busy
OWN_WORK = 0.2  # blocks whose own threads do this share of the work around them do not hand theirs to others
TAILS = 31
INLINE_RUN = 32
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
        self._lone_ratio: float | None = None
        self._own_ms = self._shared_ms = 0.0
        self._inline_run = 0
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
        self.tail_ms = 0.0
        self.chosen = [0] * len(self.labels)

    def _copy_costs(self) -> None:
        learned_ms = self.learned.ms if self.learned else ()
        self.known = self.learned is None or self.learned.known
        self.cost_ms: Curve = self._stated_ms or (self._free if self.remote else learned_ms)
        """What each tier takes of the scarce resource."""
        self.time_ms: Curve = learned_ms or self.cost_ms
        """What each tier takes of the deadline."""

    @property
    def inline(self) -> bool:
        """Its blocks have long run without awaiting."""
        return self._inline_run > INLINE_RUN

    def note_awaited(self) -> None:
        self._inline_run = 0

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

    def learn(self, tier: int, size: float, reading: Reading, wall_ms: float, sharers: int) -> float:
        """Returns the block's cost, as well as it is known."""
        cost_ms = self._learn(tier, size, reading, wall_ms, sharers)
        self._copy_costs()
        return cost_ms

    def _learn(self, tier: int, size: float, reading: Reading, wall_ms: float, sharers: int) -> float:
        assert self.learned is not None
        cost_ms, shared_ms, inline = reading
        self._inline_run = self._inline_run + 1 if inline else 0
        if shared_ms is None:
            self.learned.observe(tier, cost_ms / size)
            if not self.remote and wall_ms > 0:
                ratio = cost_ms / wall_ms
                self._lone_ratio = ratio if self._lone_ratio is None else 0.8 * self._lone_ratio + 0.2 * ratio
                self.holds = self._lone_ratio >= HOLDING
            return cost_ms
        self._own_ms += (cost_ms - self._own_ms) * WEIGHT
        self._shared_ms += (shared_ms - self._shared_ms) * WEIGHT
        waits = self._lone_ratio is not None and not self.holds
        if self._own_ms >= OWN_WORK * self._shared_ms or (waits and cost_ms):
            self.learned.observe(tier, cost_ms / size)
        else:  # the work is done in other threads, and whose it is cannot be told
            self.learned.observe_shared(tier, shared_ms / size)
            cost_ms = min(wall_ms, size * self.learned.ms[tier])
        if self._lone_ratio is None:
            self.holds = cost_ms * sharers >= SATURATING * wall_ms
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
