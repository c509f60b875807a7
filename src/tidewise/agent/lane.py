"""One scenario's part in one module: its terms, its usual course, and its totals."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

from tidewise.agent import wire
from tidewise.agent.callee import Callee
from tidewise.agent.itinerary import Itinerary, covered_ms
from tidewise.agent.knob_stage import KnobStage
from tidewise.agent.ledger import BIDS, Ledger
from tidewise.agent.request import Request
from tidewise.contracts.scenario import MAX_MODULES, Share
from tidewise.control.chain import Budgets, Tally, Trim
from tidewise.control.deadline import MARGIN
from tidewise.control.shares import Credit, Terms
from tidewise.control.stages import NOTHING, Frontier

LATENCY_BINS = 8  # to each doubling
VALUE_WEIGHT = 0.02
LIMITS = 63
LEAST_PACE = 0.05  # of the deadline


@dataclass
class Totals(Tally):
    earned: float = 0.0  # the value served, of requests that were on time
    latencies: Counter[int] = field(default_factory=Counter)  # by int(LATENCY_BINS * log2(1 + ms))


class Lane:
    def __init__(self, name: str, share: Share, target_ms: float) -> None:
        """The lane named "" is for requests of no scenario."""
        self.name, self.declared = name, share
        self._trim = Trim()
        self.assign(share, target_ms)
        self.reset()

    def assign(self, share: Share, target_ms: float, budgets: Budgets | None = None, module: str = "") -> None:
        """`target_ms` is the module's, for a scenario that states none."""
        self.share, self.target_ms = share, share.target_ms or target_ms
        self._budgets = budgets = budgets or Budgets(self.target_ms, {})
        self._budget_ms = budgets.modules_ms.get(module)
        self.deadline_ms = budgets.deadline_ms * (self._trim.factor if budgets.for_mean else 1.0)
        """Requests aim for the deadline, which the scenario's feedback may move off the target."""

    def reset(self) -> None:
        self.price, self.admitted, self.protected = Terms()
        self.spent_ms, self._credit = 0.0, Credit()
        self.least_stake = 0.0
        """While shedding, a request worth less than this is turned away."""
        self.stakes: deque[float] = deque(maxlen=BIDS)
        self.limits_ms: deque[float] = deque(maxlen=LIMITS)  # the deadlines that trusted callers gave
        self.itinerary = Itinerary()
        self.stages: dict[Ledger, KnobStage] = {}
        self.callees: dict[str, Callee] = {}
        self.totals = Totals()
        self._usual_value = 0.0
        self._offer, self._offered_ms = "", -math.inf

    def agree(self, terms: Terms, all_spent_ms: float, pace_ms: float) -> None:
        """`all_spent_ms` is what all scenarios spent since the last terms."""
        if self.share.floor:
            terms = self._credit.settle(terms, self.share.floor * all_spent_ms, self.spent_ms, pace_ms)
        self.spent_ms = 0.0
        self.price, self.admitted, self.protected = terms
        stakes = sorted(self.stakes) if self.admitted < 1 else None
        self.least_stake = stakes[min(int((1 - self.admitted) * len(stakes)), len(stakes) - 1)] if stakes else 0.0

    def pace_ms(self) -> float:
        """The time that its requests usually have here."""
        limits_ms = sorted(self.limits_ms)
        if limits_ms and (usual_ms := limits_ms[len(limits_ms) // 2]) < self.deadline_ms:
            return max(usual_ms, LEAST_PACE * self.deadline_ms)
        return min(self._budget_ms or math.inf, self.deadline_ms)

    def budget_of(self, module: str) -> float | None:
        return self._budgets.modules_ms.get(module)

    def callee(self, name: str) -> Callee:
        if name not in self.callees and len(self.callees) >= MAX_MODULES:
            name = ""
        return self.callees.get(name) or self.callees.setdefault(name, Callee(partial(self.budget_of, name)))

    def close(self, request: Request, now_ms: float, latency_ms: float) -> str:
        """Count a request that is being answered. Returns its outcome."""
        totals = self.totals
        if request.shed:
            totals.shed += 1
            totals.offered += self._usual_value if request.worth is None else request.worth
            return "shed"
        self._usual_value += (request.offered - self._usual_value) * VALUE_WEIGHT
        calls = [span for span in request.spans if isinstance(span[2], Callee)] if self.callees else []
        calls_ms = covered_ms(calls) if calls else 0.0
        totals.requests += 1
        totals.latency_ms += latency_ms
        totals.calls_ms += calls_ms
        totals.work_ms += covered_ms(request.spans) - calls_ms
        totals.latencies[int(LATENCY_BINS * math.log2(1 + max(latency_ms, 0.0)))] += 1
        totals.offered += request.offered
        totals.served += request.served
        totals.late += latency_ms > self.target_ms
        if request.failed:
            totals.failed += 1
            return "failed"
        if self._budgets.for_mean:
            self.deadline_ms = self._budgets.deadline_ms * self._trim.step(now_ms, latency_ms, self.target_ms)
        if request.spans:
            self.itinerary.record(request, now_ms)
        if latency_ms > self.target_ms:
            return "late"
        totals.earned += request.served
        return "on_time"

    def frontier(self, step: int) -> Frontier:
        """Of the module's own knobs, as this scenario's requests go through them."""
        whole = self.itinerary.whole
        whole.refresh(step)
        return whole.frontiers("own", lambda stage: NOTHING if isinstance(stage, Callee) else stage.frontier())[1]

    def offer(self, now_ms: float, step: int, pace_ms: float) -> str:
        """Tells a caller what each deadline would earn here and in the modules that this one calls."""
        if now_ms - self._offered_ms >= pace_ms and (whole := self.itinerary.whole).count:
            whole.refresh(step)
            fixed_ms = whole.tail_ms + whole.spread_ms + MARGIN * pace_ms
            self._offer = wire.write_offer([(ms + fixed_ms, value) for ms, value in whole.frontiers()[1].points])
            self._offered_ms = now_ms
        return self._offer
