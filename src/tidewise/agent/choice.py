"""One `with knob.choose(...)` block: takes a tier on the way in, and learns from it on the way out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tidewise.agent import tracing
from tidewise.agent.itinerary import MAX_SPANS
from tidewise.agent.observer import LONGEST_SAMPLE
from tidewise.agent.pick import Pick
from tidewise.agent.request import Request
from tidewise.agent.stopwatch import Reading, Stopwatch
from tidewise.control.costs import WARM_UP
from tidewise.control.stages import Frontier

if TYPE_CHECKING:
    from tidewise.agent.knob import Knob

Tier = TypeVar("Tier")

CHEAP_MS, CHEAP_EVERY = 0.2, 61  # reading the CPU clocks takes some 5 microseconds, so cheap blocks are sampled
TIMED_OUT = 0.9  # a remote block that is cancelled after this much of its expected time was given up on


class Choice(Pick, Generic[Tier]):
    __slots__ = (
        "_budgeted", "_cost_ms", "_group", "_outer", "_record", "_stated", "_stopwatch", "failed", "tier",
    )  # fmt: skip

    def __init__(self, knob: Knob[Tier], asked: tuple[Any, Any, Any, Any, Any]) -> None:
        self._knob, self._asked = knob, asked

    def __enter__(self) -> Tier:
        knob: Knob[Tier] = self._knob
        try:
            return knob.tiers[self._enter()]
        except Exception:
            self.tier = -1
            knob._module.fault()
            return knob.tiers[knob._ledger.default]

    def __exit__(self, raised: type[BaseException] | None, error: object, traceback: object) -> None:
        try:
            self._knob._ledger.open.pop(self, None)
            if self.tier >= 0:
                self._exit(self.tier, raised)
        except Exception:
            self._knob._module.fault()

    def serves(self, request: Request) -> bool:
        """Is it still open, for this request? A task that was started inside it may outlive it."""
        return self._request is request and self in self._knob._ledger.open

    def frontier(self) -> Frontier:
        """For a call inside the block: its tier is chosen, so more time earns nothing."""
        return Frontier([(self.size * self._knob._ledger.risk * self._knob._ledger.time_ms[self.tier], 0.0)])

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
        worth, gains, size, key = knob._valuer.bid(value, values, group, size, request)
        self._serial = serial = module.blocks = module.blocks + 1
        self._request, self._stated, self.began_ms = request, size, now_ms
        self._probe = self._record = self._stopwatch = self._budgeted = None
        self.failed = False
        self._group = found = ledger.groups.find(key) if key else None
        top, within = ledger.high, len(gains)
        if ledger.budget:
            count, budget_group = ledger.budget.allow(key, size)
            top, self._budgeted = min(top, count), (ledger.budget, budget_group)
        if knob._coupling:
            within = knob._coupling.top(request)
            top = min(top, within)
        self.size = size = size * (found.factor if found else ledger.groups.typical)
        self._others = module.open_blocks()

        tier, allowed, booked, price = self._choose(worth, gains, top)
        if tier < ledger.low:
            tier = booked = min(ledger.low, within - 1)
        served = min(ledger.default, within - 1) if module.shadow else tier
        if module.log:
            open_to = ledger.low, allowed
            served, self._record = module.log.decide(
                request, request_id, ledger, served, open_to, group, worth * max(gains), price, tier
            )
            if self._record is not None:  # what `tidewise capacity` needs, to say what other prices would do
                self._record["tier_values"] = [float(f"{worth * gain:.4g}") for gain in gains]
                self._record["tier_costs"] = [float(f"{size * ms:.4g}") for ms in ledger.cost_ms]
        self.tier = served
        ledger.chosen[tier if module.shadow else served] += 1

        costs_ms, observer = ledger.cost_ms, module.observer
        self._cost_ms = ledger.open[self] = cost_ms = size * costs_ms[served]
        booked_ms = size * costs_ms[booked] if booked > served else cost_ms
        observer.spent_ms += booked_ms
        observer.most_ms += size * costs_ms[top - 1]
        observer.least_ms += size * costs_ms[ledger.low]
        if request is not None:
            request.lane.spent_ms += booked_ms
            if request.lane.protected:
                observer.protected_ms += booked_ms - size * costs_ms[ledger.low]
            request.offered += worth * max(gains)
            request.served += worth * gains[served]
            if ledger.holds:
                request.open[self] = cost_ms
        if knob._coupling:
            knob._coupling.note(request, served)
        if module.current_span:
            tracing.annotate(module.current_span(), ledger.name, ledger.labels[served], price)
        if ledger.remote:
            self._outer = module.remote_block.get()
            module.remote_block.set(self)
        elif (learned := ledger.learned) and (
            cost_ms >= CHEAP_MS or not serial % CHEAP_EVERY or learned.samples[served] <= WARM_UP or self._probe
        ):
            self._stopwatch = Stopwatch(module.meter, request, now_ms, not self._others, ledger.habits.inline)
        return served

    def _exit(self, tier: int, raised: type[BaseException] | None) -> None:
        module, ledger, request = self._knob._module, self._knob._ledger, self._request
        now_ms, observer = module.clock_ms(), module.observer
        wall_ms, cost_ms = now_ms - self.began_ms, self._cost_ms
        if raised is not None or self.failed:  # a block that was cut short says little of its cost
            self._note_failure(tier, raised, now_ms, wall_ms)
        else:
            if ledger.health.failing:
                ledger.health.note(now_ms, tier, False)
            if self._stopwatch or ledger.remote or self._probe:
                cost_ms = self._learn(tier, now_ms, wall_ms)
            if self._budgeted:
                self._budgeted[0].observe(self._budgeted[1], self._stated, tier, wall_ms)
        observer.done_ms += cost_ms
        if tier and (request is None or not request.lane.protected):
            observer.optional_done_ms += self.size * (ledger.cost_ms[tier] - ledger.cost_ms[ledger.low])
        own_ms = wall_ms if ledger.remote else cost_ms
        ledger.spent_ms += own_ms
        ledger.full_ms += self.size * ledger.time_ms[-1]
        if group := self._group:
            group.blocks, group.tiers, group.wall_ms = group.blocks + 1, group.tiers + tier, group.wall_ms + wall_ms
        if ledger.remote:
            module.remote_block.set(self._outer)
        if request is None:
            waited_ms = wall_ms - own_ms
        else:
            request.open.pop(self, None)
            request.spent_ms += own_ms
            request.last_ms = now_ms
            if ledger.remote:
                request.outside_ms += wall_ms
            if len(request.spans) < MAX_SPANS:
                request.spans.append((self.began_ms, now_ms, self._stage, self.rest))
            waited_ms = now_ms - request.started_ms - request.spent_ms
        if raised is None:
            longest_ms = LONGEST_SAMPLE * module.pace_ms
            ledger.waits.add(0.0 if waited_ms < 0 else waited_ms if waited_ms < longest_ms else longest_ms)
        if self._record is not None and module.log:
            module.log.append(self._record, cost_ms)

    def _note_failure(self, tier: int, raised: type[BaseException] | None, now_ms: float, wall_ms: float) -> None:
        ledger = self._knob._ledger
        expected_ms = self.size * ledger.time_ms[tier]
        if raised is None or issubclass(raised, Exception) or (ledger.remote and wall_ms > TIMED_OUT * expected_ms):
            ledger.failed += 1
            ledger.health.note(now_ms, tier, True)
        if ledger.remote and ledger.known and wall_ms > expected_ms:  # it would have taken at least this long
            ledger.learn(tier, self._stated, self._group, Reading(wall_ms, wall_ms), wall_ms, 1)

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
        if self._probe and reading.all_ms < self._probe[0] and not module.shadow:
            ledger.health.note_probe_passed(tier, self._probe[1])
            if ledger.learned:
                ledger.learned.forget(tier, self._probe[1])
        if ledger.learned is None:
            return self._cost_ms
        if ledger.remote:
            ledger.note_return(tier, self.size, self.began_ms, now_ms)
        measured_ms = ledger.learn(tier, self._stated, self._group, reading, wall_ms, 1 + module.open_blocks())
        return self._cost_ms if ledger.remote else measured_ms
