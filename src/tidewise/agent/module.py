"""One service's live state, and the step that turns what its requests observed into their terms.

Requests take the steps themselves, so a saturated event loop cannot starve control. None waits for
another: shared counts are updated without a lock, and a step that is under way is not joined.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from itertools import zip_longest
from threading import Lock
from typing import Any

from tidewise.agent import tracing
from tidewise.agent.backlog import clock_ms
from tidewise.agent.decisions import DecisionLog
from tidewise.agent.lane import Lane
from tidewise.agent.ledger import BIDS, Ledger
from tidewise.agent.observer import LONGEST_SAMPLE, Observer
from tidewise.agent.request import Request
from tidewise.agent.stopwatch import Meter
from tidewise.contracts.scenario import MAX_SCENARIOS, Share
from tidewise.control.deadline import HANDLING_MS
from tidewise.control.regulator import Regulator
from tidewise.control.shares import Terms

# In targets:
STEP = 0.1
DEMAND_AGE, MOST_DEMAND_AGE = 2.5, 25.0  # sorting the bids is the dear part of a step, and they change slowly

OUTSIDE_WEIGHT = 0.05

logger = logging.getLogger("tidewise")


class Module:
    def __init__(
        self,
        name: str,
        target_ms: float,
        may_shed: bool = True,
        shadow: bool = False,
        log: DecisionLog | None = None,
        scenarios: Mapping[str, Share] | None = None,
        trusting: bool = False,
    ) -> None:
        self.name, self.log, self.trusting = name, log, trusting
        self.declared = self.target_ms, self.may_shed, self.shadow = target_ms, may_shed, shadow
        self.pace_ms = target_ms
        """The latency that the queue is steered for: the tightest target, budget or usual deadline."""
        self.blind = self.uniform = False  # requests are treated alike whatever their value, and their size
        self.clock_ms: Callable[[], float] = clock_ms
        self.cpu_clock_ms: Callable[[], float] = lambda: 1000 * time.process_time()
        self.on_first_step: list[Callable[[Module], None]] = []
        self.request: ContextVar[Request | None] = ContextVar("tidewise.request", default=None)
        self.remote_block: ContextVar[Any] = ContextVar("tidewise.remote_block", default=None)
        self.ledgers: tuple[Ledger, ...] = ()
        self.lanes = {each: Lane(each, share, target_ms) for each, share in {"": Share(), **(scenarios or {})}.items()}
        self.common = self.lanes[""]
        self.reset()

    def reset(self) -> None:
        """Start afresh, as a forked worker must: its parent's requests, locks and counts are not its own."""
        self.regulator = Regulator(self.pace_ms, self.may_shed)
        self.observer = Observer(self)
        self.next_step_ms = self.vacated_ms = self._demand_ms = self._paced_ms = -math.inf
        self.steps = self.blocks = self._demand_blocks = 0
        self.busy = False
        self._let_in = 0.0
        self.parallelism = 1.0
        self.in_flight: set[Request] = set()
        self.behind = 0  # requests waiting at the turnstile
        self.inline_ms = 0.0  # all the time for which blocks have held the event loop
        self.meter = Meter()
        self.current_span: Callable[[], Any] | None = None
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._stepping = Lock()
        for ledger in self.ledgers:
            ledger.reset()
        for lane in self.lanes.values():
            lane.reset()
        if self.log:
            self.log.reset()

    @property
    def relays(self) -> bool:
        """It has no knob, and only calls other modules."""
        return not self.ledgers and any(lane.callees for lane in self.lanes.values())

    def lane(self, scenario: str) -> Lane:
        """A scenario that was not declared has no floor, and the module's target."""
        if (lane := self.lanes.get(scenario)) is None:
            if len(self.lanes) > MAX_SCENARIOS:
                self.faults["unknown_scenario"] += 1
                return self.common
            lane = Lane(scenario, Share(), self.target_ms)
            lane.price = self.regulator.price
            self.lanes = {**self.lanes, scenario: lane}  # a new dict, since a step may be reading the old
        return lane

    def begin(self, queued_ms: float, exclusive: bool = False) -> Request:
        now_ms = self.clock_ms()
        request = Request(self.common, now_ms, queued_ms, exclusive)
        self.observer.queued_ms += queued_ms
        self.observer.arrivals += 1
        if now_ms >= self.next_step_ms:
            self.step(now_ms)
        if self.regulator.shedding and not self.shadow:
            request.shed = all(queued_ms > lane.deadline_ms for lane in self.lanes.values())
            if self.relays:  # no choice will tell what it is worth
                self._let_in = self._let_in % 1 + self.regulator.admitted
                request.shed = request.shed or self._let_in < 1
        self.in_flight.add(request)
        return request

    def answer(self, request: Request) -> float:
        """The reply begins, and with it the request's deadline ends. Returns its latency in ms."""
        now_ms, observer = self.clock_ms(), self.observer
        request.answered = True
        latency_ms = request.queued_ms + now_ms - request.started_ms
        self.outcomes[request.lane.close(request, now_ms, latency_ms)] += 1
        if request.last_ms is not None:
            longest_ms = LONGEST_SAMPLE * self.pace_ms
            observer.replies.add(min(now_ms - request.last_ms, longest_ms))
            observer.outside_ms += (min(request.outside_ms, longest_ms) - observer.outside_ms) * OUTSIDE_WEIGHT
        return latency_ms

    def believe(self, request: Request, worth: float | None, scenario: str, limit_ms: float | None) -> None:
        """Take a trusted caller at its word. `limit_ms` is None if it only passes on a stranger's deadline."""
        request.worth, request.lane = worth, self.lane(scenario)
        if limit_ms is not None:
            request.limit_ms, request.believed = limit_ms, True
            request.lane.limits_ms.append(limit_ms)

    def offer(self, request: Request, latency_ms: float) -> str | None:
        """The reply's header for a caller that is an agent."""
        if not request.wants_offer:
            return None
        return f"{latency_ms:.2f};{request.lane.offer(self.clock_ms(), self.steps, self.pace_ms)}"

    def current(self) -> Request | None:
        """The request being served, unless its reply has begun: a stream or a background task has no deadline."""
        request = self.request.get()
        return None if request is None or request.answered else request

    def open_blocks(self) -> int:
        count = 0
        for ledger in self.ledgers:
            if not ledger.remote:
                count += len(ledger.open)
        return count

    def holding_blocks(self) -> int:
        return sum([len(each.open) for each in self.ledgers if each.holds])

    def ahead_ms(self, request: Request | None) -> float:
        """How long the work that other requests have under way will take."""
        work_ms = sum(sum(each.open.values()) + HANDLING_MS * len(each.open) for each in self.ledgers if each.holds)
        return max(0.0, work_ms - (sum(request.open.values()) if request else 0.0)) / self.parallelism

    def in_parallel(self, request: Request | None) -> float:
        """How many blocks of other requests are under way, for each that can run at once."""
        return max(0, self.holding_blocks() - (len(request.open) if request else 0)) / self.parallelism

    def fault(self) -> None:
        """Count the exception being handled, which is the agent's own. Only the first few are logged."""
        self.faults["internal"] += 1
        if self.faults["internal"] <= 3:
            logger.exception("The agent of %r failed; the request goes on at its default tier", self.name)

    def catch_up(self) -> None:
        """Take the step that no request has come to take, so that an idle module's price falls."""
        now_ms = self.clock_ms()
        if self.steps and now_ms >= self.next_step_ms + self.pace_ms:
            self.step(now_ms)

    def step(self, now_ms: float) -> None:
        if not self._stepping.acquire(blocking=False):
            return
        try:
            self.next_step_ms = now_ms + STEP * self.pace_ms
            self.steps += 1
            for start in self.on_first_step if self.steps == 1 else ():
                start(self)
            self._step(now_ms)
        finally:
            self._stepping.release()

    def _step(self, now_ms: float) -> None:
        if now_ms - self._paced_ms >= DEMAND_AGE * self.pace_ms:
            self._paced_ms, self.current_span = now_ms, tracing.find()
            self._set_pace()
        seen, regulator = self.observer.observe(now_ms), self.regulator
        for ledger in self.ledgers:
            ledger.publish(now_ms, self.pace_ms)
        age = (now_ms - self._demand_ms) / self.pace_ms
        stale = age >= MOST_DEMAND_AGE or (age >= DEMAND_AGE and self.blocks - self._demand_blocks >= BIDS // 8)
        if stale and not regulator.at_rest(seen.backlog_ms):
            self.read_demand(now_ms)
        regulator.step(now_ms, seen)
        # Lanes keep their order, and those that are newer than the terms come last.
        for lane, terms in zip_longest(self.lanes.values(), regulator.terms):
            lane.agree(
                terms or Terms(regulator.price, regulator.admitted), seen.spent_ms * self.parallelism, self.pace_ms
            )

    def read_demand(self, now_ms: float) -> None:
        self.regulator.shares, bids = self.observer.shares(tuple(self.lanes.values()))
        self._demand_blocks = self.blocks
        self._demand_ms = now_ms if bids >= BIDS // 8 else -math.inf

    def _set_pace(self) -> None:
        lanes = [lane for lane in self.lanes.values() if lane.totals.requests] or list(self.lanes.values())
        self.pace_ms = min(lane.pace_ms() for lane in lanes)
        self.regulator.retarget(self.pace_ms, min(lane.deadline_ms for lane in lanes))
