"""One `with knob.choose(...)` block: picks a tier on the way in, and learns from it on the way out."""

from __future__ import annotations

from bisect import bisect_right
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tidewise.agent.module import LONGEST_SAMPLE
from tidewise.agent.request import Request, Shed
from tidewise.agent.stopwatch import Reading, Stopwatch
from tidewise.control.deadline import cap_ms
from tidewise.control.demand import best_tier

if TYPE_CHECKING:
    from tidewise.agent.knob import Knob

Tier = TypeVar("Tier")

# Equal requests would all change tier at one price, and spending could only jump. Spread evenly by a few
# percent, they part. The golden ratio keeps any run of them even.
SPREAD = tuple(0.95 + 0.1 * (i * 0.6180339887 % 1) for i in range(251))
CHEAP_MS, CHEAP_EVERY = (
    0.2,
    31,
)  # reading the CPU clocks takes some 5 microseconds, so cheap blocks are sampled
MOST_STRETCH = 4.0  # blocks that share a core slow each other down, though a pool of threads bounds that
ADMISSION_MARGIN = 0.15  # in targets; while shedding, a near miss should make way for a sure thing
CALM = 0.1  # in targets: the backlog under which a tier that seemed too slow may be tried again


class Choice(Generic[Tier]):
    __slots__ = (
        "_asked", "_began_ms", "_blocks", "_cost_ms", "_knob", "_others", "_record", "_request", "_retry_ms",
        "_size", "_stopwatch", "_tier",
    )  # fmt: skip

    def __init__(self, knob: Knob[Tier], asked: tuple[Any, Any, Any, Any, Any]) -> None:
        self._knob, self._asked = knob, asked
        self._tier: int | None = None

    def __enter__(self) -> Tier:
        knob = self._knob
        try:
            return knob.tiers[self._enter()]
        except Exception:
            self._tier = None
            knob._module.fault()
            return knob.tiers[knob._default]

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        try:
            self._knob._ledger.open.pop(self, None)
            if self._tier is not None:
                self._exit(self._tier, finished=raised is None)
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
        self._blocks = blocks = module.blocks = module.blocks + 1
        spread = SPREAD[blocks % len(SPREAD)]
        bid = worth * spread

        # What stands between this request and its deadline.
        self._others = others = module.open_blocks()
        backlog_ms = module.ahead_ms(request) if others else 0.0
        left_ms = module.target_ms - backlog_ms
        times_ms = ledger.time_ms
        price = module.regulator.price
        if request is not None:
            inside_ms = now_ms - request.started_ms
            waited_ms = inside_ms - request.spent_ms
            left_ms -= request.queued_ms + inside_ms + ledger.tail_ms
            backlog_ms += request.queued_ms
            if module.busy:
                backlog_ms += max(0.0, waited_ms - ledger.waits.baseline_ms)
            if not request.chosen:
                request.chosen, request.price = True, price
                self._admit(
                    request, bid * max(gains) + spread * 1e-300, backlog_ms, left_ms - size * times_ms[0]
                )
            price = request.price
        ledger.bids.append((bid, gains, size, blocks))

        count = len(times_ms)
        tier = best_tier(bid, gains, price * size, ledger.priced_ms, count)
        known = ledger.learned is None or ledger.learned.known
        behind = module.behind if known and not ledger.remote else 0
        most_ms = cap_ms(module.target_ms, left_ms, backlog_ms, behind, size * times_ms[0])
        if others and ledger.holds:
            most_ms /= min(1 + module.in_parallel(request), MOST_STRETCH)
        self._retry_ms = 0.0
        if size * times_ms[-1] > most_ms and (known or backlog_ms > CALM * module.target_ms):
            count = max(1, bisect_right(times_ms, most_ms / size))
        if tier < count:
            ledger.note_fitted()
        elif (
            not price
            and not behind
            and backlog_ms < CALM * module.target_ms
            and ledger.worth_retrying(tier, size, module.target_ms)
        ):
            self._retry_ms = most_ms
        else:
            tier = best_tier(bid, gains, price * size, ledger.priced_ms, count)

        served = knob._default if module.shadow else tier
        self._record = None
        if module.log:
            served, self._record = module.log.decide(
                request, request_id, ledger, served, count, group, worth * max(gains), price, tier
            )
        ledger.chosen[tier if module.shadow else served] += 1
        costs_ms = ledger.cost_ms
        self._cost_ms = cost_ms = size * costs_ms[served]
        module.spent_ms += cost_ms
        module.least_ms += size * costs_ms[0]
        module.most_ms += size * costs_ms[-1]

        self._request, self._size, self._began_ms, self._tier = request, size, now_ms, served
        learned = ledger.learned
        timed = learned and (cost_ms >= CHEAP_MS or not blocks % CHEAP_EVERY or learned.samples[served] < 4)
        self._stopwatch = (
            Stopwatch(module.meter, request, now_ms, not others) if timed and not ledger.remote else None
        )
        ledger.open[self] = cost_ms
        if request is not None and ledger.holds:
            request.open[self] = cost_ms
        return served

    def _admit(self, request: Request, stake: float, backlog_ms: float, spare_ms: float) -> None:
        """Raise `Shed` if the request is among the least valuable, or if the backlog has made it late already."""
        module = self._knob._module
        module.stakes.append(stake)
        if not module.regulator.shedding or module.shadow:
            return
        if (
            stake < module.least_stake
            or spare_ms < ADMISSION_MARGIN * module.target_ms < spare_ms + backlog_ms
        ):
            request.shed = True
            raise Shed

    def _exit(self, tier: int, finished: bool) -> None:
        module, ledger, request = self._knob._module, self._knob._ledger, self._request
        now_ms = module.clock_ms()
        wall_ms, cost_ms = now_ms - self._began_ms, self._cost_ms
        if request is not None:
            request.open.pop(self, None)
        if finished and (
            self._stopwatch or ledger.remote
        ):  # a block that was cut short says nothing of its cost
            alone = not self._others and module.blocks == self._blocks
            reading = self._stopwatch.read(now_ms, wall_ms, alone) if self._stopwatch else Reading(wall_ms)
            if reading.own_ms < self._retry_ms and not module.shadow:
                ledger.note_retry_fitted(tier)
            measured_ms = ledger.learn(tier, self._size, reading, wall_ms, 1 + module.open_blocks())
            cost_ms = cost_ms if ledger.remote else measured_ms
        module.done_ms += cost_ms
        own_ms = wall_ms if ledger.remote else cost_ms
        if request is None:
            waited_ms = wall_ms - own_ms
        else:
            request.spent_ms += own_ms
            request.tails[ledger] = now_ms
            waited_ms = now_ms - request.started_ms - request.spent_ms
        if finished:
            ledger.waits.add(min(max(waited_ms, 0.0), LONGEST_SAMPLE * module.target_ms))
        if self._record is not None and module.log:
            module.log.append(self._record, cost_ms)
