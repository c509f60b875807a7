"""What has been measured of one knob: the cost of its tiers, its failures, and the blocks that are open now."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, get_args

from tidewise.control.back_end import BackEnd
from tidewise.control.costs import RUN, Costs
from tidewise.control.decision import Curve, Reason
from tidewise.control.groups import Group, Groups
from tidewise.control.health import Health
from tidewise.control.plan import Remainder
from tidewise.control.slow_start import SlowStart
from tidewise.control.streams import Streams
from tidewise.control.waits import Waits
from tidewise.control.work import Timing, WorkProfile

HOPELESS = 3.0  # in targets; a dependency need not be known to be any slower than this
CAUTION = 10.0  # while a block is overdue and none has come back since, the dependency counts as this much slower
STREAM_WEIGHT, OFTEN_STREAMS, SELDOM_STREAMS = 0.1, 0.25, 0.002  # as shares of replies

# The share of blocks that may fail, and for how long more may. A local block's errors are often its callers' doing.
REMOTE_TOLERANCE, LOCAL_TOLERANCE = (0.25, 0.0), (0.5, 1000.0)


@dataclass(slots=True, init=False, eq=False, repr=False)
class Block:
    """The record of one `with knob.choose(...)`, filled in as it goes."""

    value: Any  # this and the next four are the arguments of `choose`
    values: Any
    group: Any
    given_size: Any
    id: Any

    serial: int
    began_ms: float
    crowded: int  # how many other blocks were open when it began
    worth: float  # its value at its best tier
    gains: Curve
    stated_size: float
    size: float  # the stated size times its group's factor
    remainder: Remainder  # what its request usually does beside and after it

    top: int  # how many tiers the policy, the budget and earlier knobs leave it
    allowed: int  # how many the deadline and failures leave it too
    price: float
    tier: int
    reason: Reason
    probe: tuple[float, bool] | None  # the time within which it passes, and whether it is of the tier wanted


class KnobMeter:
    def __init__(self, prior_ms: Curve, stated_ms: Curve | None, remote: bool, concurrency: float = math.inf) -> None:
        self.remote, self._stated_ms, self._free = remote, stated_ms, (0.0,) * len(prior_ms)
        self.prior_ms, self._concurrency = prior_ms, concurrency
        self.streams: Streams | None = None
        """While its blocks last as long as a streamed reply."""
        self.stream_share, self.replies = 0.0, 0
        self.slow_start: SlowStart | None = None
        self._start_learning()
        self.reset()

    def _start_learning(self) -> None:
        prior_ms = self.prior_ms
        if self.remote and self.streams:  # a first chunk takes about as long at every tier that is sent
            prior_ms = [ms and self.prior_ms[-1] for ms in prior_ms]
        self.learned = None if self._stated_ms and not self.remote else Costs(prior_ms)
        self.groups = Groups(self.learned or Costs(self.prior_ms))
        lengths = self.streams.lengths if self.streams else None
        self.back_end = BackEnd(self.learned, self._concurrency, lengths) if self.remote and self.learned else None
        self.risk = 1.0
        self.work = WorkProfile()
        self.holds = self.learned is None
        """An open block of this knob is work under way, and not a wait."""
        self._copy_costs()

    def note_reply(self, streamed: bool) -> None:
        """Of a request whose last block was this knob's. When the kind of reply changes, so does what a block is."""
        weight = max(1 / self.replies, STREAM_WEIGHT)
        self.stream_share += (streamed - self.stream_share) * weight
        if self.stream_share < SELDOM_STREAMS:
            self.stream_share = 0.0
        if self.stream_share >= OFTEN_STREAMS if self.streams is None else not self.stream_share:
            self.streams = Streams(self.prior_ms) if self.stream_share else None
            self.untimed[:] = [0] * len(self._free)
            self._start_learning()

    def note_end(self, block: Block) -> None:
        """Of its request, during the slow start."""
        if start := self.slow_start:
            start.release(block)
            if self._measured and (self.streams or not start.streaming):
                self.slow_start = None

    @property
    def _measured(self) -> bool:
        return self.known and self.replies > 0 and (self.streams is None or self.streams.lengths.known)

    def reset(self) -> None:
        """Drop what belongs to one process. What tiers cost is as true after a fork."""
        self.open: dict[Block, float] = {}  # with the expected cost of each
        self.waits = Waits()
        self.slow_start = SlowStart(self._concurrency) if self.remote and not self._measured else None
        if self.back_end:
            self.back_end.reset()
        self.health = Health(len(self._free), *(REMOTE_TOLERANCE if self.remote else LOCAL_TOLERANCE))
        self.tail_ms = 0.0  # of the latest request to choose
        self._returned_ms = -math.inf  # when the latest remote block to have come back in good time began
        self._alarmed_ms = -math.inf  # when the latest that did not came back
        self.served, self.shadowed = [0] * len(self._free), [0] * len(self._free)  # blocks, by tier
        self.reasons: dict[Reason, int] = dict.fromkeys(get_args(Reason), 0)
        self.untimed: list[int] = [0] * len(self._free)  # how many more quick blocks of each tier may go untimed
        self.failed = self.retries = 0
        self.spent_ms = self.full_ms = 0.0  # what blocks took, and would have taken at the top tier

    def _copy_costs(self) -> None:
        learned_ms: Curve = self.learned.ms if self.learned else ()
        self.known = self.learned is None or self.learned.known
        if (back_end := self.back_end) and back_end.queued:
            learned_ms = back_end.service.ms
        self.cost_ms: Curve = self._stated_ms or (self._free if self.remote else learned_ms)
        """What each tier takes of the scarce resource."""
        self.time_ms: Curve = learned_ms or self.cost_ms
        """What each tier takes of the deadline."""
        if not self.remote and self.streams and (lead := self.streams.lead):
            self.time_ms = tuple([lead * ms for ms in self.time_ms])
        self.top_ms = (learned_ms or self.cost_ms)[-1]

    @property
    def queued(self) -> bool:
        """Its blocks wait in a back end's queue, so their times are not their tiers'."""
        return self.back_end is not None and self.back_end.queued

    def latest_cost_ms(self) -> Curve:
        """`cost_ms` as the next step will have it."""
        return self.learned.estimate() if self.learned and not self.remote else self.cost_ms

    def publish(self, now_ms: float, pace_ms: float) -> None:
        if learned := self.learned:
            caution = 1.0
            if self.back_end and not (self.back_end.queued or self.streams):
                alarm = learned.alarm if now_ms - self._alarmed_ms < pace_ms else 1.0
                caution = max(self._check_open(learned, now_ms, pace_ms), alarm)
                learned.uneasy = caution > 1
            learned.publish()
            self.risk = learned.risk * caution
            self._copy_costs()

    def _check_open(self, learned: Costs, now_ms: float, pace_ms: float) -> float:
        """A slowdown shows in the open blocks long before they come back. Returns a factor of caution."""
        unanswered = (b for b in tuple(self.open) if b.began_ms > self._returned_ms and not learned.trivial(b.tier))
        blocks = list(islice(unanswered, RUN)) if learned.known else []
        if not blocks or now_ms - blocks[-1].began_ms >= HOPELESS * pace_ms:
            return 1.0
        ratios = [(now_ms - block.began_ms) / block.size / learned.ms[block.tier] for block in blocks]
        far = math.exp(learned.far)
        if len(blocks) == RUN and min(ratios) > far:
            learned.slow_down(min(ratios), {block.tier for block in blocks})
        return CAUTION if max(ratios) > far else 1.0

    def note_return(self, block: Block, now_ms: float) -> None:
        if self.learned and not self.learned.trivial(block.tier):
            if self.learned.surprising(block.tier, (now_ms - block.began_ms) / block.size):
                self._alarmed_ms = now_ms
            else:
                self._returned_ms = max(self._returned_ms, block.began_ms)

    def learn(self, block: Block, group: Group | None, timing: Timing, wall_ms: float, sharers: int) -> float:
        """Returns the block's cost, as well as it is known."""
        assert self.learned is not None
        self.work.note(timing, wall_ms)
        if timing.alone or not self.work.hands_off:
            cost_ms = timing.all_ms if timing.alone else timing.own_ms
            self.groups.observe(group, block.tier, cost_ms / block.stated_size)
        else:  # whose work the other threads did cannot be told
            self.learned.observe_shared(block.tier, timing.all_ms / block.size)
            cost_ms = min(wall_ms, block.size * self.learned.ms[block.tier])
        self.holds = not self.remote and self.work.holds(cost_ms * sharers, wall_ms)
        self._copy_costs()
        return cost_ms
