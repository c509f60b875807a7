"""One `with knob.choose(...)` block: picks a tier on the way in, and learns from it on the way out.

This runs for every request, so it prefers a comparison to a call.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tidewise.agent.module import LONGEST_SAMPLE
from tidewise.agent.request import Request, Shed
from tidewise.agent.stopwatch import Reading, Stopwatch
from tidewise.control.costs import WARM_UP
from tidewise.control.deadline import cap_ms
from tidewise.control.demand import Curve, best_tier

if TYPE_CHECKING:
    from tidewise.agent.knob import Knob

Tier = TypeVar("Tier")

# Equal requests would all change tier at one price, and spending could only jump. Spread evenly by a few
# percent, they part. The golden ratio keeps any run of them even.
SPREADS = 251
SPREAD = tuple(0.95 + 0.1 * (place * 0.6180339887 % 1) for place in range(SPREADS))
CHEAP_MS, CHEAP_EVERY = 0.2, 61  # reading the CPU clocks takes some 5 microseconds, so cheap blocks are sampled
MOST_STRETCH = 4.0  # blocks that share a core slow each other down, though a pool of threads bounds that

# In targets:
ADMISSION_MARGIN = 0.15  # while shedding, a near miss should make way for a sure thing
MOST_SPREAD = 0.25  # kept in hand because busy threads hand their replies back at uneven times
CALM = 0.1  # the backlog under which a tier that seemed too slow may be tried again


class Choice(Generic[Tier]):
    __slots__ = (
        "_asked", "_began_ms", "_cost_ms", "_knob", "_others", "_record", "_request", "_retry_ms", "_serial", "_size",
        "_stopwatch", "_tier",
    )  # fmt: skip

    def __init__(self, knob: Knob[Tier], asked: tuple[Any, Any, Any, Any, Any]) -> None:
        self._knob, self._asked = knob, asked

    def __enter__(self) -> Tier:
        knob = self._knob
        try:
            self._tier: int | None = self._enter()
            return knob.tiers[self._tier]
        except Exception:
            self._tier = None
            knob._module.fault()
            return knob.tiers[knob._default]

    def __exit__(self, raised: type[BaseException] | None, error: object, traceback: object) -> None:
        try:
            self._knob._ledger.open.pop(self, None)
            if self._tier is not None:
                self._exit(self._tier, raised is None)
        except Exception:
            self._knob._module.fault()

    def _enter(self) -> int:
        knob = self._knob
        module, ledger = knob._module, knob._ledger
        now_ms = module.clock_ms()
        if now_ms >= module.next_step_ms:
            module.step(now_ms)
            now_ms = module.clock_ms()
        request = module.request.get()
        if request is not None and request.answered:  # a stream or a background task: it has no deadline
            request = None
        value, values, group, size, request_id = self._asked
        worth, gains, size = knob._valuer.bid(value, values, group, size, request)
        self._serial = serial = module.blocks = module.blocks + 1
        self._request, self._size, self._began_ms, self._retry_ms, self._record = request, size, now_ms, 0.0, None
        self._others = others = module.open_blocks()
        bid = worth * SPREAD[serial % SPREADS]

        backlog_ms = module.ahead_ms(request) if others else 0.0
        left_ms, price = module.target_ms - backlog_ms, module.regulator.price
        if request is not None:
            inside_ms = now_ms - request.started_ms
            left_ms -= request.queued_ms + inside_ms + ledger.tail_ms
            backlog_ms += request.queued_ms
            if module.busy:
                backlog_ms += max(0.0, inside_ms - request.spent_ms - ledger.waits.baseline_ms)
                left_ms -= min(ledger.tail_spread_ms, MOST_SPREAD * module.target_ms)
            if not request.chosen:
                request.chosen, request.price = True, price
                self._admit(request, bid * max(gains), backlog_ms, left_ms - size * ledger.time_ms[0])
            price = request.price
        ledger.bids.append((bid, gains, size, serial))
        tier, allowed = self._pick(bid, gains, price * size, backlog_ms, left_ms)

        served = knob._default if module.shadow else tier
        if module.log:
            served, self._record = module.log.decide(
                request, request_id, ledger, served, allowed, group, worth * max(gains), price, tier
            )
        ledger.chosen[tier if module.shadow else served] += 1
        costs_ms, learned = ledger.cost_ms, ledger.learned
        self._cost_ms = ledger.open[self] = cost_ms = size * costs_ms[served]
        module.spent_ms += cost_ms
        module.least_ms += size * costs_ms[0]
        module.most_ms += size * costs_ms[-1]
        if request is not None and ledger.holds:
            request.open[self] = cost_ms
        self._stopwatch = None
        if learned and (cost_ms >= CHEAP_MS or not serial % CHEAP_EVERY or learned.samples[served] <= WARM_UP):
            self._stopwatch = (
                None if ledger.remote else Stopwatch(module.meter, request, now_ms, not others, ledger.habits.inline)
            )
        return served

    def _admit(self, request: Request, stake: float, backlog_ms: float, spare_ms: float) -> None:
        """Raise `Shed` if the request is among the least valuable, or if the backlog has made it late already."""
        module = self._knob._module
        stake += 1e-300 * SPREAD[self._serial % SPREADS]  # parts requests that are all worth nothing
        module.stakes.append(stake)
        module.choosers += 1
        if not module.regulator.shedding or module.shadow:
            return
        if stake < module.least_stake or spare_ms < ADMISSION_MARGIN * module.target_ms < spare_ms + backlog_ms:
            request.shed = True
            raise Shed

    def _pick(self, bid: float, gains: Curve, price: float, backlog_ms: float, left_ms: float) -> tuple[int, int]:
        """The best tier at the price among those that fit the deadline, and how many fit."""
        module, ledger, size = self._knob._module, self._knob._ledger, self._size
        times_ms, allowed = ledger.time_ms, len(gains)
        tier = best_tier(bid, gains, price, ledger.priced_ms, allowed)
        behind = module.behind if ledger.known and not ledger.remote else 0
        most_ms = cap_ms(module.target_ms, left_ms, backlog_ms, behind, size * times_ms[0])
        if self._others and ledger.holds:
            most_ms /= min(1 + module.in_parallel(self._request), MOST_STRETCH)
        if size * times_ms[-1] > most_ms:
            calm = backlog_ms < CALM * module.target_ms
            if ledger.known or not calm:  # a mere guess at the cost takes nothing away in a calm
                allowed = max(1, bisect_right(times_ms, most_ms / size))
            if tier >= allowed:
                if calm and not price and not behind and ledger.worth_retrying(tier, size, module.target_ms):
                    self._retry_ms = most_ms
                    return tier, allowed
                return best_tier(bid, gains, price, ledger.priced_ms, allowed), allowed
        ledger.refusals = 0
        return tier, allowed

    def _exit(self, tier: int, finished: bool) -> None:
        module, ledger, request = self._knob._module, self._knob._ledger, self._request
        now_ms = module.clock_ms()
        wall_ms, cost_ms = now_ms - self._began_ms, self._cost_ms
        if finished and (self._stopwatch or ledger.remote):  # a block that was cut short says nothing of its cost
            cost_ms = self._learn(tier, now_ms, wall_ms)
        module.done_ms += cost_ms
        if tier:
            module.optional_done_ms += self._size * (ledger.cost_ms[tier] - ledger.cost_ms[0])
        own_ms = wall_ms if ledger.remote else cost_ms
        if request is None:
            waited_ms = wall_ms - own_ms
        else:
            request.open.pop(self, None)
            request.spent_ms += own_ms
            request.tails[ledger] = now_ms
            waited_ms = now_ms - request.started_ms - request.spent_ms
        if finished:
            longest_ms = LONGEST_SAMPLE * module.target_ms
            ledger.waits.add(0.0 if waited_ms < 0 else waited_ms if waited_ms < longest_ms else longest_ms)
        if self._record is not None and module.log:
            module.log.append(self._record, cost_ms)

    def _learn(self, tier: int, now_ms: float, wall_ms: float) -> float:
        """Returns the block's cost, as well as it is known."""
        module, ledger = self._knob._module, self._knob._ledger
        alone = not self._others and module.blocks == self._serial
        reading = self._stopwatch.read(now_ms, wall_ms, alone) if self._stopwatch else Reading(wall_ms, wall_ms)
        if reading is None:
            ledger.habits.note_awaited()
            return self._cost_ms
        if reading.inline:
            module.inline_ms += wall_ms
        if reading.all_ms < self._retry_ms and not module.shadow:
            ledger.note_retry_fitted(tier)
        measured_ms = ledger.learn(tier, self._size, reading, wall_ms, 1 + module.open_blocks())
        return self._cost_ms if ledger.remote else measured_ms
