"""One `with knob.choose(...)` block: takes a tier on the way in, and learns from it on the way out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tidewise.agent import tracing
from tidewise.agent.itinerary import MAX_SPANS
from tidewise.agent.knob_stage import KnobStage
from tidewise.agent.observer import LONGEST_SAMPLE
from tidewise.agent.pick import ALONE, Pick
from tidewise.agent.request import Request, Shed
from tidewise.agent.stopwatch import Reading, Stopwatch
from tidewise.control.costs import WARM_UP
from tidewise.control.deadline import CAUTION, MARGIN
from tidewise.control.demand import Curve, best_tier
from tidewise.control.stages import Frontier

if TYPE_CHECKING:
    from tidewise.agent.knob import Knob

Tier = TypeVar("Tier")

# Equal requests would all change tier at one price, and spending could only jump. Spread evenly by a few
# percent, they part. The golden ratio keeps any run of them even.
SPREADS = 251
SPREAD = tuple(0.95 + 0.1 * (place * 0.6180339887 % 1) for place in range(SPREADS))
CHEAP_MS, CHEAP_EVERY = 0.2, 61  # reading the CPU clocks takes some 5 microseconds, so cheap blocks are sampled
CROWDING = 1.3  # work under way shares the CPU with requests that come later, and ends that much later
TIMED_OUT = 0.9  # a remote block that is cancelled after this much of its expected time was given up on

# In targets:
ADMISSION_MARGIN = 0.15  # while shedding, a near miss should make way for a sure thing
MOST_SPREAD = 0.25  # kept in hand because busy threads hand their replies back at uneven times


class Choice(Pick, Generic[Tier]):
    __slots__ = (
        "_asked", "_budgeted", "_cost_ms", "_group", "_outer", "_record", "_serial", "_stated", "_stopwatch", "failed",
        "tier",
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

    def _choose(self, worth: float, gains: Curve, top: int) -> tuple[int, int, int, float]:
        """Returns the tier, how many were open to it, the tier to show the regulator, and the price."""
        knob, request, serial, size = self._knob, self._request, self._serial, self.size
        module, ledger = knob._module, knob._ledger
        stake = worth
        if module.blind:
            worth, gains, size = knob._valuer.alike(size)
        spread = SPREAD[serial % SPREADS]
        backlog_ms = CROWDING * module.ahead_ms(request) if self._others else 0.0
        if request is None:
            lane, cut_ms, hurried = module.common, 0.0, False
            self.rest, price, left_ms = ALONE, lane.price, lane.deadline_ms - backlog_ms
        else:
            lane, inside_ms, deadline_ms = request.lane, self.began_ms - request.started_ms, request.deadline_ms
            self._stage = stage = lane.stages.get(ledger) or lane.stages.setdefault(ledger, KnobStage(ledger))
            stage.note(worth, self.size)
            self.rest = rest = lane.itinerary.visit(request, stage, module.steps)
            ledger.tail_ms, cut_ms = rest.tail_ms, lane.deadline_ms - deadline_ms
            hurried = cut_ms > 0 or request.outside_ms > 0 or rest.outside or ledger.remote
            left_ms = deadline_ms - backlog_ms - request.queued_ms - inside_ms - rest.tail_ms
            backlog_ms += request.queued_ms
            if module.busy:
                backlog_ms += max(0.0, inside_ms - request.spent_ms - ledger.waits.baseline_ms)
                left_ms -= min(rest.spread_ms, MOST_SPREAD * module.pace_ms)
            if not request.chosen:
                request.chosen, request.price = True, lane.price
                self._admit(request, stake * spread * max(gains), backlog_ms, left_ms - size * ledger.time_ms[0])
            price = request.price
        bid = worth * spread, gains, price * size
        ledger.bids.append((bid[0], gains, size, serial, lane, top))
        if knob._coupling and knob._coupling.followers:
            stated = worth if module.blind or self._asked[0] is not None or self._asked[1] is not None else None
            joint = knob._coupling.with_followers([worth * gain for gain in gains], stated, self._asked[2], price)
            bid = spread, joint, price * size
        if price or bid[1] is not knob._valuer.rising:
            wanted = best_tier(bid[0], bid[1], bid[2], ledger.priced_ms, top)
        else:
            wanted = top - 1
        health, needed_ms = ledger.health, self.size * ledger.risk * ledger.time_ms[top - 1] + self.rest.most_ms
        most_ms = left_ms - MARGIN * module.pace_ms - CAUTION * backlog_ms
        if most_ms < needed_ms or module.behind or self._others:
            most_ms = self._cap_ms(left_ms, backlog_ms, hurried)
        if needed_ms <= most_ms and top <= health.allowed:
            return wanted, top, 0, price
        tier, allowed = self._squeeze(bid, gains, wanted, top, most_ms, backlog_ms, cut_ms > 0)
        if cut_ms > 0 and not module.trusting:
            # Anyone can send a tight deadline, so the regulator is shown the tier that there would have been without.
            fitting = self._fitting(self._cap_ms(left_ms + cut_ms, backlog_ms, False), top)
            return tier, allowed, best_tier(*bid, ledger.priced_ms, min(fitting, health.allowed)), price
        return tier, allowed, 0, price

    def _admit(self, request: Request, stake: float, backlog_ms: float, spare_ms: float) -> None:
        """Raise `Shed` if the request is among the least valuable, or if the backlog has made it late already."""
        module, lane = self._knob._module, request.lane
        stake += 1e-300 * SPREAD[self._serial % SPREADS]  # parts requests that are all worth nothing
        lane.stakes.append(stake)
        module.observer.choosers += 1
        if not module.regulator.shedding or module.shadow or not request.sheddable or lane.protected:
            return
        if stake < lane.least_stake or spare_ms < ADMISSION_MARGIN * module.pace_ms < spare_ms + backlog_ms:
            request.shed = True
            raise Shed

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
