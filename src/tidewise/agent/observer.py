"""Adding up what requests observe, into what the regulator needs at each step."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tidewise.agent.ledger import BIDS
from tidewise.control.demand import Bid, Demand
from tidewise.control.regulator import Observation
from tidewise.control.shares import Claim, Shares
from tidewise.control.waits import Waits

if TYPE_CHECKING:
    from tidewise.agent.lane import Lane
    from tidewise.agent.module import Module

# In targets:
PARALLELISM_WINDOW = 3.0
LONGEST_SAMPLE = 3.0  # one stream or stall must not outweigh a window of ordinary requests

FADE = 0.9  # per step, of the counts that say what share of requests use a knob
BUSY_CORES = 0.7  # one core is all that pure Python can use, so near that it may be queueing


class Observer:
    """Requests add to the public counts without a lock, and each observation empties them."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self.arrivals, self.queued_ms = 0, 0.0
        self.choosers = 0  # requests that made their first choice
        self.spent_ms = self.least_ms = self.most_ms = self.done_ms = self.optional_done_ms = 0.0
        self.protected_ms = 0.0  # spent above the lowest tiers, but under a floor
        self.replies = Waits()  # from a request's last block to its reply
        self.outside_ms = 0.0  # a running mean of requests' waits on other services; not emptied
        self._mean_queued_ms = self._cores = self._recent_choosers = self._recent_arrivals = self._recent_least_ms = 0.0
        self._then: tuple[float, float] | None = None  # (wall ms, CPU ms)
        self._window_ms = -math.inf

    def observe(self, now_ms: float) -> Observation:
        module = self._module
        self._measure_load(now_ms)
        if self.arrivals:
            self._mean_queued_ms = self.queued_ms / self.arrivals
        elif not module.behind:
            self._mean_queued_ms = 0.0
        sheddable = self.choosers > 0 or self.most_ms > 0 or module.relays
        waiting_ms = self._waiting_ms()
        self.queued_ms, self.arrivals = 0.0, 0
        inside_ms = unavoidable_ms = 0.0
        for ledger in module.ledgers:
            inside_ms = max(inside_ms, ledger.waits.backlog_ms(module.busy, bool(ledger.open)))
            unavoidable_ms = max(unavoidable_ms, ledger.waits.baseline_ms + ledger.tail_ms)
        if module.open_blocks() > 1:  # waits are known only once they are over, and work under way shows them ahead
            inside_ms = max(inside_ms, module.ahead_ms(None))
        inside_ms += self.replies.backlog_ms(module.busy, in_use=False)

        width = module.parallelism
        # Blocks may queue after they have chosen, so their work weighs on the backlog until it is done.
        optional_ms = max(self.spent_ms - self.least_ms - self.protected_ms, self.optional_done_ms) / width
        spent_ms, most_ms, protected = self.spent_ms / width, self.most_ms / width, self.protected_ms > 0
        self.spent_ms = self.least_ms = self.most_ms = self.protected_ms = self.optional_done_ms = 0.0
        backlog_ms = self._mean_queued_ms + inside_ms
        return Observation(
            backlog_ms,
            unavoidable_ms + self.outside_ms,
            spent_ms,
            most_ms,
            optional_ms,
            waiting_ms,
            protected,
            sheddable,
            any(each.holds and not each.habits.inline for each in module.ledgers),
        )

    def _measure_load(self, now_ms: float) -> None:
        module = self._module
        cpu_ms = module.cpu_clock_ms()
        (then_ms, then_cpu_ms), self._then = self._then or (now_ms, cpu_ms), (now_ms, cpu_ms)
        elapsed_ms = max(now_ms - then_ms, 1e-6)
        self._cores += ((cpu_ms - then_cpu_ms) / elapsed_ms - self._cores) * -math.expm1(-elapsed_ms / module.pace_ms)
        module.busy = self._cores >= BUSY_CORES or module.holding_blocks() > 1
        if now_ms - self._window_ms >= PARALLELISM_WINDOW * module.pace_ms:
            module.parallelism = max(1.0, 0.9 * module.parallelism, self.done_ms / (now_ms - self._window_ms))
            self._window_ms, self.done_ms = now_ms, 0.0

    def _waiting_ms(self) -> float:
        """What the requests at the turnstile will cost, once requests are down to their lowest tiers.

        Until then the least cost is not known: those tiers may be unmeasured, and sizes depend on other knobs.
        """
        module = self._module
        choosers, self.choosers = self.choosers, 0
        self._recent_choosers = FADE * self._recent_choosers + choosers
        self._recent_arrivals = FADE * self._recent_arrivals + self.arrivals
        self._recent_least_ms = FADE * self._recent_least_ms + self.least_ms
        above_lowest = self.spent_ms - self.protected_ms > self.least_ms * (1 + 1e-9)
        if not choosers or above_lowest or not any(each.holds for each in module.ledgers):
            return 0.0
        share = self._recent_choosers / max(self._recent_arrivals, self._recent_choosers)
        each_ms = min(self.least_ms / choosers, self._recent_least_ms / self._recent_choosers)
        return module.behind * share * each_ms / module.parallelism

    def shares(self, lanes: tuple[Lane, ...]) -> tuple[Shares, int]:
        """The scenarios' claims, and the number of bids behind them.

        Each knob's bids are weighed by how often it is chosen, which their number alone does not say.
        """
        module = self._module
        bids: dict[Lane, list[Bid]] = {lane: [] for lane in lanes}
        for ledger in module.ledgers:
            ledger.priced_ms = costs = ledger.cost_ms
            recent = tuple(ledger.bids)[-max(BIDS // 4, BIDS // len(module.ledgers)) :]
            weight, low = 1 / (1 + module.blocks - recent[0][3]) if recent else 0.0, ledger.low
            for worth, gains, size, _, lane, top in recent:
                if lane in bids and top > low:
                    bids[lane].append((worth * weight, gains[low:top], size * weight, costs[low:top]))
        claims = [Claim(Demand(bids[lane]), lane.share.weight, lane.share.floor) for lane in lanes]
        return Shares(claims), sum(map(len, bids.values()))
