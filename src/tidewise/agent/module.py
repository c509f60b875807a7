"""One service's live state, and the step that turns its load into prices.

Requests take the steps themselves, so a saturated event loop cannot starve control. None waits for
another: shared counts are updated without a lock, and a step that is under way is not joined.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from itertools import chain, zip_longest
from threading import Lock
from typing import Any

from tidewise.agent.knob_state import BIDS, KnobState
from tidewise.agent.measure.clocks import clock_ms
from tidewise.agent.measure.counts import RequestCounts
from tidewise.agent.measure.stopwatch import ProcessTime
from tidewise.agent.scenario import ScenarioState
from tidewise.contracts.scenario import MAX_SCENARIOS, Share
from tidewise.control.demand import Bid, Demand
from tidewise.control.floor import Floor
from tidewise.control.load import LoadMeter
from tidewise.control.regulator import Regulator
from tidewise.control.shares import Claim, Shares, Terms

# In targets:
STEP = 0.1
DEMAND_AGE, MOST_DEMAND_AGE = 2.5, 25.0  # sorting the bids is the dear part of a step, and they change slowly

logger = logging.getLogger("tidewise")


class Module:
    def __init__(
        self,
        name: str,
        target_ms: float,
        may_shed: bool = True,
        shadow: bool = False,
        scenarios: Mapping[str, Share] | None = None,
        trusting: bool = False,
        keep: float = 1.0,
    ) -> None:
        self.name, self.trusting = name, trusting
        self.declared, self.target_ms, self.shadow = (target_ms, may_shed, shadow), target_ms, shadow
        self.declared_keep = self.keep = keep
        self.pace_ms = target_ms
        """The latency that the queue is steered for: the tightest target, budget or usual deadline."""
        self.blind = self.uniform = False  # requests are treated alike whatever their value, and their size
        self.clock_ms: Callable[[], float] = clock_ms
        self.cpu_clock_ms: Callable[[], float] = lambda: 1000 * time.process_time()
        self.hooks: list[Callable[[Module], None]] = []
        """Called at the first step in each process, and every few targets from then on."""
        self.request: ContextVar[Any] = ContextVar("tidewise.request", default=None)
        self.remote_choice: ContextVar[Any] = ContextVar("tidewise.remote_choice", default=None)
        self.current_span: Callable[[], Any] | None = None
        self.knobs: tuple[KnobState, ...] = ()
        shares = {"": Share(), **(scenarios or {})}
        self.scenarios = {each: ScenarioState(each, share, target_ms) for each, share in shares.items()}
        self.common = self.scenarios[""]
        self.faults: Counter[str] = Counter()
        self.reset()

    def reset(self) -> None:
        """Start afresh, as a forked worker must: its parent's requests, locks and counts are not its own."""
        self.regulator = Regulator(self.pace_ms, self.declared[1])
        self.floor = Floor(self.keep) if self.keep < 1 else None
        self.load = LoadMeter(tuple(knob.meter for knob in self.knobs))
        self.next_step_ms = self._demand_ms = self._paced_ms = -math.inf
        self.steps = self.blocks = self._demand_blocks = 0
        self.counts, self.process_time = RequestCounts(), ProcessTime()
        self.faults.clear()
        self._stepping = Lock()
        for knob in self.knobs:
            knob.meter.reset()
            knob.bids.clear()
        for scenario in self.scenarios.values():
            scenario.reset()

    def add_knob(self, knob: KnobState) -> None:
        self.knobs += (knob,)
        self.load.knobs += (knob.meter,)

    def set_keep(self, keep: float) -> None:
        if keep != self.keep:
            self.keep, self.floor = keep, Floor(keep) if keep < 1 else None

    @property
    def floor_price(self) -> float:
        return floor.price if (floor := self.floor) else 0.0

    @property
    def relays(self) -> bool:
        """It has no knob, and only calls other modules."""
        return not self.knobs and any(scenario.callees for scenario in self.scenarios.values())

    def scenario(self, name: str) -> ScenarioState:
        """One that was not declared has no floor, and the module's target."""
        if (scenario := self.scenarios.get(name)) is None:
            if len(self.scenarios) > MAX_SCENARIOS:
                self.faults["unknown_scenario"] += 1
                return self.common
            scenario = ScenarioState(name, Share(), self.target_ms)
            scenario.price = self.regulator.price
            self.scenarios = {**self.scenarios, name: scenario}  # a new dict, since a step may be reading the old
        return scenario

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
        if self._stepping.acquire(blocking=False):
            try:
                self.next_step_ms = now_ms + STEP * self.pace_ms
                self.steps += 1
                self._step(now_ms)
            finally:
                self._stepping.release()

    def _step(self, now_ms: float) -> None:
        regulator = self.regulator
        if now_ms - self._paced_ms >= DEMAND_AGE * self.pace_ms:
            self._paced_ms = now_ms
            used = [each for each in self.scenarios.values() if each.sums.requests] or list(self.scenarios.values())
            self.pace_ms = min(each.pace_ms() for each in used)
            regulator.retarget(self.pace_ms, min(each.deadline_ms for each in used))
            for hook in self.hooks:
                hook(self)
        seen = self.load.observe(now_ms, self.cpu_clock_ms(), self.pace_ms, self.relays)
        for knob in self.knobs:
            knob.meter.publish(now_ms, self.pace_ms)
        age = (now_ms - self._demand_ms) / self.pace_ms
        stale = age >= MOST_DEMAND_AGE or (age >= DEMAND_AGE and self.blocks - self._demand_blocks >= BIDS // 8)
        if stale and not regulator.at_rest(seen.backlog_ms):
            self.read_demand(now_ms)
        regulator.step(now_ms, seen)
        # Scenarios keep their order, and those that are newer than the terms come last.
        common, spent_ms = Terms(regulator.price, regulator.admitted), seen.spent_ms * self.load.parallelism
        for scenario, terms in zip_longest(self.scenarios.values(), regulator.terms):
            scenario.set_terms(terms or common, spent_ms, self.pace_ms)

    def read_demand(self, now_ms: float) -> None:
        scenarios = self.scenarios
        bids = self._recent_bids(scenarios)
        claims = [Claim(Demand(bids[name]), each.share.weight, each.share.floor) for name, each in scenarios.items()]
        self.regulator.shares, self._demand_blocks = Shares(claims), self.blocks
        self._demand_ms = now_ms if sum(map(len, bids.values())) >= BIDS // 8 else -math.inf

    def renew_floor(self, floor: Floor) -> None:
        """It goes by the number of choices and not by the clock, since a calm may have very few."""
        if self._stepping.acquire(blocking=False):
            try:
                floor.demand = Demand(chain.from_iterable(self._recent_bids(self.scenarios).values()))
                floor.settle()
            finally:
                self._stepping.release()

    def _recent_bids(self, scenarios: Iterable[str]) -> dict[str, list[Bid]]:
        """Each knob's bids are weighed by how often it is chosen, which their number alone does not say."""
        bids: dict[str, list[Bid]] = {name: [] for name in scenarios}
        for knob in self.knobs:
            knob.priced_ms = costs = knob.meter.latest_cost_ms()
            recent = knob.recent_bids(max(BIDS // 4, BIDS // len(self.knobs)))
            weight, low = 1 / (1 + self.blocks - recent[0][3]) if recent else 0.0, knob.low
            for worth, gains, size, _, name, top in recent:
                if name in bids and top > low:
                    bids[name].append((worth * weight, gains[low:top], size * weight, costs[low:top]))
        return bids
