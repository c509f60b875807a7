"""One `with knob.choose(...)` block: takes a tier on the way in, and learns from it on the way out."""

import asyncio
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tidewise.agent.decide import count_kept, decide
from tidewise.agent.knob_state import KnobStage, KnobState
from tidewise.agent.measure.stopwatch import Stopwatch
from tidewise.agent.module import Module
from tidewise.agent.reporting import tracing
from tidewise.agent.reporting.decisions import DecisionLog, Record
from tidewise.agent.request import Request
from tidewise.control.budget import Budget
from tidewise.control.costs import WARM_UP
from tidewise.control.groups import Group, Key
from tidewise.control.knob_meter import Block
from tidewise.control.load import LONGEST_SAMPLE
from tidewise.control.plan import Remainder
from tidewise.control.work import Timing

Tier = TypeVar("Tier")

CHEAP_MS, UNTIMED = 0.2, 250  # reading the CPU clocks takes microseconds, so this many quick blocks go without
TIMED_OUT = 0.9  # a remote block that is cancelled after this much of its expected time was given up on

ALONE = Remainder()  # of a block outside any request


@dataclass(slots=True, init=False, eq=False, repr=False)
class Choice(Block, Generic[Tier]):
    """A block's record, as a context manager. `Knob.choose` sets its arguments and the first three fields here.

    A Python call costs a fiftieth of a whole choice, so what every block does is written out in the two methods.
    """

    module: Module
    knob: KnobState
    log: DecisionLog | None

    request: Request | None
    failed: bool  # a call inside it failed
    _stage: KnobStage  # within a request
    _cost_ms: float  # as expected
    _tracked: bool  # it is timed, and counts as work under way. Most quick blocks are not
    _within: int  # for a knob with a leader
    _group: Group | None
    _budgeted: tuple[Budget, Group | None] | None
    _record: Record | None
    _stopwatch: Stopwatch | None
    _outer: Any  # the remote choice that this one is inside

    def __enter__(self) -> Tier:
        module, knob = self.module, self.knob
        meter, load = knob.meter, module.load
        try:
            now_ms = module.clock_ms()
            if now_ms >= module.next_step_ms:
                module.step(now_ms)
                now_ms = module.clock_ms()
            request: Request | None = module.request.get()
            if request is not None and request.answered:  # a stream or a background task: it has no deadline
                request = None
            self._record = self._budgeted = self._group = None
            self.request, self.began_ms = request, now_ms
            self.crowded = len(load.open)
            self.serial = module.blocks = module.blocks + 1

            # What it is worth, and how large it is.
            if (key := knob.values.read(self, None if request is None else request.value)) is None:
                self.size = self.stated_size * meter.groups.typical
            else:
                self._size_by_group(key)
            if request is None:
                self.remainder = ALONE
            else:
                self._join(request)

            # Its tier.
            self.top = in_budget = within = knob.high
            if knob.budget is not None or knob.leader is not None:
                in_budget, within = self._own_limits(key)
            booked = decide(module, knob, request, self, in_budget, within)
            meter.reasons[self.reason] += 1
            if (floor := module.floor) is not None:
                count_kept(module, floor, knob, self, in_budget)
            if module.shadow or self.log is not None:
                booked = self._shadow_or_explore(booked)
            else:
                meter.served[self.tier] += 1

            # It is under way.
            tier, size, costs_ms = self.tier, self.size, meter.cost_ms
            self._cost_ms = cost_ms = size * costs_ms[tier]
            load.spent_ms += size * costs_ms[booked]
            load.most_ms += size * costs_ms[self.top - 1]
            load.least_ms += size * costs_ms[knob.low]
            self._tracked = False
            if cost_ms >= CHEAP_MS or meter.untimed[tier] <= 0 or self.probe is not None:
                self._track()
            if request is not None:
                self._charge(request, size * costs_ms[booked])
            elif knob.followers:
                knob.latest.set(tier)
            if module.current_span is not None:
                tracing.annotate(module.current_span(), knob.name, knob.labels[tier], self.price)
            return knob.tiers[tier]  # type: ignore[no-any-return]
        except Exception:
            module.fault()
            meter.open.pop(self, None)
            load.open.discard(self)
            self.tier = -1
            return knob.tiers[knob.default]  # type: ignore[no-any-return]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (tier := self.tier) < 0:
            return
        module, meter = self.module, self.knob.meter
        try:
            now_ms = module.clock_ms()
            wall_ms, own_ms = now_ms - self.began_ms, self._cost_ms
            if self._tracked:
                own_ms = self._end_tracked(now_ms, wall_ms, error)
            elif error is not None or meter.health.failing:
                self._note_outcome(now_ms, error, False)
            else:
                meter.untimed[tier] -= 1 if wall_ms < CHEAP_MS else UNTIMED
            meter.spent_ms += own_ms
            meter.full_ms += self.size * meter.top_ms
            if (request := self.request) is not None:
                request.note_span(self.began_ms, now_ms, own_ms, self._stage, self.remainder)
                if error is None:
                    meter.waits.add(now_ms - request.started_ms - request.spent_ms, LONGEST_SAMPLE * module.pace_ms)
            if (group := self._group) is not None:
                group.blocks, group.tiers, group.wall_ms = group.blocks + 1, group.tiers + tier, group.wall_ms + wall_ms
            if self._budgeted is not None and error is None:
                self._budgeted[0].observe(self._budgeted[1], self.stated_size, tier, wall_ms)
            if self._record is not None and self.log:
                self.log.append(self._record, self._cost_ms, awaited=_awaited(module))
        except Exception:
            module.fault()

    def blames_tier(self, error: BaseException) -> bool:
        """Is the error a failure of this block's tier, and not of the client or of something else?"""
        if isinstance(error, Exception):
            return bool(self.knob.is_failure(error))
        meter, wall_ms = self.knob.meter, self.module.clock_ms() - self.began_ms
        return meter.remote and wall_ms > TIMED_OUT * self.size * meter.time_ms[self.tier]

    def _size_by_group(self, key: Key) -> None:
        meter = self.knob.meter
        self._group = group = meter.groups.find(key)
        self.size = self.stated_size * (group.factor if group else meter.groups.typical)
        # Past the size at which only the lowest tier can fit, more would only distort the sums that it goes into.
        second_ms, longest_ms = meter.time_ms[:2][-1], LONGEST_SAMPLE * self.module.pace_ms
        if self.size * second_ms > longest_ms and meter.known:
            self.size = longest_ms / second_ms

    def _join(self, request: Request) -> None:
        """Take its place among the stages of its request."""
        knob, scenario = self.knob, request.scenario
        if self.value is not None:
            request.value = self.value
        self._stage = stage = scenario.stages.get(knob) or scenario.stages.setdefault(knob, KnobStage(knob))
        stage.worths.add(knob.values.average if self.module.blind else self.worth)
        stage.sizes.add(self.size)
        self.remainder = scenario.plan.visit(request.visits, stage, self.module.steps)
        knob.meter.tail_ms = self.remainder.tail_ms

    def _own_limits(self, key: Key | None) -> tuple[int, int]:
        """How many tiers meet the knob's budget, and how many fit within its leader's tier."""
        knob, request = self.knob, self.request
        in_budget = within = knob.high
        if budget := knob.budget:
            in_budget, group = budget.allow(key, self.stated_size)
            self._budgeted = budget, group
        if leader := knob.leader:
            within = knob.within[request.tiers.get(leader, -1) if request else leader.latest.get()]
        self.top = min(max(min(knob.high, in_budget), knob.low + 1), within)
        self._within = within
        return in_budget, within

    def _shadow_or_explore(self, booked: int) -> int:
        """Serve another tier than the one decided, if that is asked for. Returns the tier to book."""
        knob, chosen, shadow = self.knob, self.tier, self.module.shadow
        if shadow:
            self.tier = min(knob.default, self._within - 1) if knob.leader else knob.default
        if self.log:
            self._record = self.log.sample(knob, self, chosen, self.request, explore=not shadow)
        (knob.meter.shadowed if shadow else knob.meter.served)[chosen if shadow else self.tier] += 1
        return booked if self.tier == chosen else self.tier

    def _charge(self, request: Request, booked_ms: float) -> None:
        knob, scenario = self.knob, request.scenario
        scenario.spent_ms += booked_ms
        if scenario.protected:
            self.module.load.protected_ms += booked_ms - self.size * knob.meter.cost_ms[knob.low]
        request.offered += self.worth
        request.served += self.worth * self.gains[self.tier]
        request.tiers[knob] = self.tier
        request.lowered |= self.reason != "best" and self.reason != "policy"

    def _track(self) -> None:
        module, meter, request = self.module, self.knob.meter, self.request
        self._tracked, self.failed, self._stopwatch = True, False, None
        meter.open[self] = self._cost_ms
        if request and meter.holds:
            request.open[self] = self._cost_ms
        if meter.remote:
            self._outer = module.remote_choice.get()
            module.remote_choice.set(self)
            return
        module.load.open.add(self)
        if meter.learned:
            meter.untimed[self.tier] = UNTIMED if meter.learned.samples[self.tier] >= WARM_UP else 0
            task, first = request.task_time if request else None, not self.crowded
            self._stopwatch = Stopwatch(module.process_time, task, self.began_ms, first, meter.work.inline)

    def _end_tracked(self, now_ms: float, wall_ms: float, error: BaseException | None) -> float:
        """Returns how much of the block's time was no wait for this process's CPU."""
        module, meter, load, request = self.module, self.knob.meter, self.module.load, self.request
        meter.open.pop(self, None)
        load.open.discard(self)
        if request:
            request.open.pop(self, None)
        if meter.remote:
            module.remote_choice.set(self._outer)
        self._note_outcome(now_ms, error, self.failed)
        if error is None and not self.failed:
            if self._stopwatch or meter.remote or self.probe:
                self._cost_ms = self._learn(self._cost_ms, now_ms, wall_ms)
        else:  # a block that was cut short shows only that it takes at least this long
            self._budgeted = None
            if meter.remote and meter.known and wall_ms > self.size * meter.time_ms[self.tier]:
                meter.learn(self, self._group, Timing(wall_ms, wall_ms), wall_ms, 1)
        load.done_ms += self._cost_ms
        if not (request and request.scenario.protected):
            load.optional_done_ms += self.size * (meter.cost_ms[self.tier] - meter.cost_ms[self.knob.low])
        own_ms = wall_ms if meter.remote else self._cost_ms
        if request is None and error is None:
            meter.waits.add(wall_ms - own_ms, LONGEST_SAMPLE * module.pace_ms)
        return own_ms

    def _note_outcome(self, now_ms: float, error: BaseException | None, call_failed: bool) -> None:
        meter = self.knob.meter
        if call_failed or (error is not None and self.blames_tier(error)):
            meter.failed += 1
            meter.health.note(now_ms, self.tier, True)
        elif error is None and meter.health.failing:
            meter.health.note(now_ms, self.tier, False)

    def _learn(self, expected_ms: float, now_ms: float, wall_ms: float) -> float:
        """Returns the block's cost, as well as it is known."""
        module, meter = self.module, self.knob.meter
        alone = not self.crowded and module.blocks == self.serial
        timing = self._stopwatch.read(now_ms, wall_ms, alone) if self._stopwatch else Timing(wall_ms, wall_ms)
        if timing is None:
            meter.work.note_awaited()
            return expected_ms
        if timing.inline:
            module.load.inline_ms += wall_ms
        if self.probe and timing.all_ms < self.probe[0] and not module.shadow:
            meter.health.note_probe_passed(self.tier, self.probe[1])
            if meter.learned:
                meter.learned.forget(self.tier, self.probe[1])
        if meter.learned is None:
            return expected_ms
        if meter.remote:
            meter.note_return(self, now_ms)
        measured_ms = meter.learn(self, self._group, timing, wall_ms, 1 + len(module.load.open))
        return expected_ms if meter.remote else measured_ms


def _awaited(module: Module) -> bool:
    """Is a client or an event loop waiting for this thread?"""
    try:
        return getattr(module.request.get(), "sheddable", False) or asyncio.get_running_loop() is not None
    except RuntimeError:
        return False
