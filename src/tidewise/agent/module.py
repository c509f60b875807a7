"""One service's live state: gathers what requests observe, and steps the regulator with it.

Requests take the steps themselves, so a saturated event loop cannot starve control. None waits for
another: shared counts are updated without a lock, and a step that is under way is not joined.
"""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from contextvars import ContextVar
from threading import Lock

from tidewise.agent.backlog import clock_ms
from tidewise.agent.decisions import DecisionLog
from tidewise.agent.ledger import BIDS, Ledger
from tidewise.agent.request import Request
from tidewise.agent.stopwatch import Meter
from tidewise.control.deadline import HANDLING_MS
from tidewise.control.demand import Demand
from tidewise.control.regulator import Observation, Regulator
from tidewise.control.waits import Waits

# In targets:
STEP = 0.1
DEMAND_AGE = 2.5  # sorting the bids is the dear part of a step, and they change slowly
PARALLELISM_WINDOW = 3.0
LONGEST_SAMPLE = 3.0  # one stream or stall must not outweigh a window of ordinary requests

CROWDING = 1.3  # work under way shares the CPU with requests that come later, and ends that much later
FADE = 0.9  # per step, of the counts that say what share of requests use a knob
BUSY_CORES = 0.7  # one core is all that pure Python can use, so near that it may be queueing

logger = logging.getLogger("tidewise")


class Module:
    def __init__(self, name: str, target_ms: float, may_shed: bool, shadow: bool, log: DecisionLog | None) -> None:
        self.name, self.target_ms, self.shadow, self.log = name, target_ms, shadow, log
        self._may_shed = may_shed
        self.clock_ms: Callable[[], float] = clock_ms
        self.on_first_step: Callable[[Module], None] | None = None
        self.request: ContextVar[Request | None] = ContextVar("tidewise.request", default=None)
        self.ledgers: tuple[Ledger, ...] = ()
        self.reset()

    def reset(self) -> None:
        """Start afresh, as a forked worker must: its parent's requests, locks and counts are not its own."""
        self.regulator = Regulator(self.target_ms, self._may_shed)
        self.next_step_ms = -math.inf
        self.least_stake = 0.0
        """While shedding, a request worth less than this is turned away."""
        self.stakes: deque[float] = deque(maxlen=BIDS)
        self.busy = False
        self.parallelism = 1.0
        self.in_flight: set[Request] = set()
        self.behind = 0  # requests waiting at the turnstile
        self.blocks = 0
        self.choosers = 0  # requests that made their first choice since the last step
        self.inline_ms = 0.0  # all the time for which blocks have held the event loop
        self.meter = Meter()
        self.spent_ms = self.least_ms = self.most_ms = self.done_ms = self.optional_done_ms = 0.0
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._stepping = Lock()
        self._replies = Waits()  # from a request's last block to its reply
        self._queued_ms, self._arrivals, self._mean_queued_ms = 0.0, 0, 0.0
        self._stepped: tuple[float, float] | None = None  # (wall ms, CPU ms)
        self._cores = self._recent_choosers = self._recent_arrivals = 0.0
        self._demand_ms = self._window_ms = -math.inf
        for ledger in self.ledgers:
            ledger.reset()
        if self.log:
            self.log.reset()

    def begin(self, queued_ms: float, exclusive: bool = False) -> Request:
        now_ms = self.clock_ms()
        request = Request(now_ms, queued_ms, exclusive)
        self._queued_ms += queued_ms
        self._arrivals += 1
        if now_ms >= self.next_step_ms:
            self.step(now_ms)
        request.shed = self.regulator.shedding and not self.shadow and queued_ms > self.target_ms
        self.in_flight.add(request)
        return request

    def answer(self, request: Request) -> float:
        """The reply begins, and with it the request's deadline ends. Returns its latency in ms."""
        now_ms = self.clock_ms()
        request.answered = True
        latency_ms = request.queued_ms + now_ms - request.started_ms
        self.outcomes["shed" if request.shed else "on_time" if latency_ms <= self.target_ms else "late"] += 1
        for ledger in self.ledgers:
            if ledger in request.tails:
                ledger.tails_ms.append(now_ms - request.tails[ledger])
        if request.tails:
            self._replies.add(min(now_ms - max(request.tails.values()), LONGEST_SAMPLE * self.target_ms))
        return latency_ms

    def open_blocks(self) -> int:
        count = 0
        for ledger in self.ledgers:
            if not ledger.remote:
                count += len(ledger.open)
        return count

    def ahead_ms(self, request: Request | None) -> float:
        """How long the work that other requests have under way will take."""
        work_ms = sum(sum(each.open.values()) + HANDLING_MS * len(each.open) for each in self.ledgers if each.holds)
        return CROWDING * max(0.0, work_ms - (sum(request.open.values()) if request else 0.0)) / self.parallelism

    def in_parallel(self, request: Request | None) -> float:
        """How many blocks of other requests are under way, for each that can run at once."""
        return max(0, self._holding_blocks() - (len(request.open) if request else 0)) / self.parallelism

    def _holding_blocks(self) -> int:
        return sum(len(each.open) for each in self.ledgers if each.holds)

    def fault(self) -> None:
        """Count the exception being handled, which is the agent's own. Only the first few are logged."""
        self.faults["internal"] += 1
        if self.faults["internal"] <= 3:
            logger.exception("The agent of %r failed; the request goes on at its default tier", self.name)

    def catch_up(self) -> None:
        """Take the step that no request has come to take, so that an idle module's price falls."""
        now_ms = self.clock_ms()
        if self._stepped and now_ms >= self.next_step_ms + self.target_ms:
            self.step(now_ms)

    def step(self, now_ms: float) -> None:
        if not self._stepping.acquire(blocking=False):
            return
        try:
            self.next_step_ms = now_ms + STEP * self.target_ms
            self._step(now_ms)
        finally:
            self._stepping.release()

    def _step(self, now_ms: float) -> None:
        seen = self._observe(now_ms)
        for ledger in self.ledgers:
            ledger.publish()
        regulator = self.regulator
        if not regulator.at_rest(seen.backlog_ms) and now_ms - self._demand_ms >= DEMAND_AGE * self.target_ms:
            self._read_demand(now_ms)
        regulator.step(now_ms, seen)
        if regulator.admitted < 1 and (stakes := sorted(self.stakes)):
            self.least_stake = stakes[int((1 - regulator.admitted) * len(stakes))]
        else:
            self.least_stake = 0.0

    def _observe(self, now_ms: float) -> Observation:
        cpu_ms = 1000 * time.process_time()
        first, self._stepped = self._stepped, (now_ms, cpu_ms)
        if first is None and self.on_first_step:
            self.on_first_step(self)
        then_ms, then_cpu_ms = first or self._stepped
        elapsed = max(now_ms - then_ms, 1e-6) / self.target_ms
        self._cores += ((cpu_ms - then_cpu_ms) / self.target_ms / elapsed - self._cores) * -math.expm1(-elapsed)
        self.busy = self._cores >= BUSY_CORES or self._holding_blocks() > 1
        if now_ms - self._window_ms >= PARALLELISM_WINDOW * self.target_ms:
            self.parallelism = max(1.0, 0.9 * self.parallelism, self.done_ms / (now_ms - self._window_ms))
            self._window_ms, self.done_ms = now_ms, 0.0

        if self._arrivals:
            self._mean_queued_ms = self._queued_ms / self._arrivals
        elif not self.behind:
            self._mean_queued_ms = 0.0
        waiting_ms = self._waiting_ms()
        self._queued_ms, self._arrivals = 0.0, 0
        inside_ms = max((each.waits.backlog_ms(self.busy, bool(each.open)) for each in self.ledgers), default=0.0)
        if self.open_blocks() > 1:  # waits are known only once they are over, and work under way shows them ahead
            inside_ms = max(inside_ms, self.ahead_ms(None) / CROWDING)
        inside_ms += self._replies.backlog_ms(self.busy, in_use=False)

        unavoidable_ms = max((each.waits.baseline_ms + each.tail_ms for each in self.ledgers), default=0.0)
        spent_ms, least_ms, most_ms = (ms / self.parallelism for ms in (self.spent_ms, self.least_ms, self.most_ms))
        # Blocks may queue after they have chosen, so their work weighs on the backlog until it is done.
        optional_ms = max(spent_ms - least_ms, self.optional_done_ms / self.parallelism)
        self.spent_ms = self.least_ms = self.most_ms = self.optional_done_ms = 0.0
        return Observation(self._mean_queued_ms + inside_ms, unavoidable_ms, spent_ms, most_ms, optional_ms, waiting_ms)

    def _waiting_ms(self) -> float:
        """What the requests at the turnstile will cost, once requests are down to their lowest tiers.

        Until then the least cost is not known: those tiers may be unmeasured, and sizes depend on other knobs.
        """
        choosers, self.choosers = self.choosers, 0
        self._recent_choosers = FADE * self._recent_choosers + choosers
        self._recent_arrivals = FADE * self._recent_arrivals + self._arrivals
        if not choosers or self.spent_ms > self.least_ms or not any(each.holds for each in self.ledgers):
            return 0.0
        share = self._recent_choosers / max(self._recent_arrivals, self._recent_choosers)
        return self.behind * share * self.least_ms / choosers / self.parallelism

    def _read_demand(self, now_ms: float) -> None:
        """Each knob's bids are weighed by how often it is chosen, which their number alone does not say."""
        bids = []
        for ledger in self.ledgers:
            ledger.priced_ms = costs = ledger.cost_ms
            recent = tuple(ledger.bids)[-max(BIDS // 4, BIDS // len(self.ledgers)) :]
            if recent:
                weight = 1 / (1 + self.blocks - recent[0][3])
                bids += [(worth * weight, gains, size * weight, costs) for worth, gains, size, _ in recent]
        self.regulator.demand = Demand(bids)
        self._demand_ms = now_ms if len(bids) >= BIDS // 8 else -math.inf
