"""A block that is timed, and counts as work under way until it ends. Most quick blocks are not."""

from dataclasses import dataclass
from typing import Any

from tidewise.agent.knob_state import KnobState
from tidewise.agent.measure.stopwatch import Stopwatch
from tidewise.agent.module import Module
from tidewise.agent.request import Request
from tidewise.control.costs import WARM_UP
from tidewise.control.failures import retry_after_error_s
from tidewise.control.groups import Group
from tidewise.control.knob_meter import Block
from tidewise.control.latency_budget import LatencyBudget
from tidewise.control.load import LONGEST_SAMPLE
from tidewise.control.work import Timing

CHEAP_MS, UNTIMED = 0.2, 250  # reading the CPU clocks takes microseconds, so this many quick blocks go without
TIMED_OUT = 0.9  # a remote block that is cancelled after this much of its expected time was given up on


@dataclass(slots=True, init=False, eq=False, repr=False)
class TrackedBlock(Block):
    module: Module
    knob: KnobState
    request: Request | None
    failed: bool  # a call inside it failed
    retry_s: float | None  # or was told to wait for so long
    _cost_ms: float  # as expected
    _group: Group | None
    _budgeted: tuple[LatencyBudget, Group | None] | None
    _first_ms: float | None  # when its request's first chunk left, if it was open then
    _stopwatch: Stopwatch | None
    _outer: Any  # the remote choice that this one is inside

    def blames_tier(self, error: BaseException) -> bool:
        """Is the error a failure of this block's tier, and not of the client, a queue or something else?"""
        if isinstance(error, Exception):
            return bool(self.knob.is_failure(error))
        meter, wall_ms = self.knob.meter, self.module.clock_ms() - self.began_ms
        awaited = meter.remote and not meter.queued and self._first_ms is None
        return awaited and wall_ms > TIMED_OUT * self.size * meter.time_ms[self.tier]

    def _track(self) -> None:
        module, meter, request = self.module, self.knob.meter, self.request
        self.failed, self.retry_s, self._stopwatch = False, None, None
        meter.open[self] = ahead_ms = self._cost_ms
        if meter.streams and meter.streams.lead:  # only that part of it is in the way of others' first chunks
            meter.open[self] = ahead_ms = ahead_ms * max(meter.streams.lead, module.pace_ms / (module.whole_ms or 1e99))
        if request and meter.holds:
            request.open[self] = ahead_ms
        if back_end := meter.back_end:
            back_end.send(self, self.began_ms, self.size, self.tier, self.knob.low, self.top)
            if request and (start := meter.slow_start):
                start.send(self, self.began_ms)
            self._outer = module.remote_choice.get()
            module.remote_choice.set(self)
            return
        module.load.open.add(self)
        if meter.learned:
            warm = meter.learned.samples[self.tier] >= WARM_UP and not meter.streams
            meter.untimed[self.tier] = UNTIMED if warm else 0
            task, first = request.task_time if request else None, not self.crowded
            self._stopwatch = Stopwatch(module.process_time, task, self.began_ms, first, meter.work.inline)

    def _end_tracked(self, now_ms: float, wall_ms: float, error: BaseException | None) -> float:
        """Returns how much of the block's time was no wait for this process's CPU."""
        module, meter, load, request = self.module, self.knob.meter, self.module.load, self.request
        meter.open.pop(self, None)
        load.open.discard(self)
        if request:
            request.open.pop(self, None)
        whole = error is None and not self.failed
        if meter.remote:
            module.remote_choice.set(self._outer)
            self._end_remote(now_ms, wall_ms, error, whole)
        else:
            self._note_outcome(now_ms, error, self.failed)
            if whole and (self._stopwatch or self.probe):
                self._cost_ms = self._learn(now_ms, wall_ms)
        if whole and meter.streams and self._first_ms is not None:
            meter.streams.note_lead(self._first_ms - self.began_ms, wall_ms)
        if not whole:
            self._budgeted = None
        load.done_ms += self._cost_ms
        if not (request and request.scenario.protected):
            load.optional_done_ms += self.size * (meter.cost_ms[self.tier] - meter.cost_ms[self.knob.low])
        own_ms = wall_ms if meter.remote else self._cost_ms
        if request is None and error is None and not meter.streams:
            meter.waits.add(wall_ms - own_ms, LONGEST_SAMPLE * module.pace_ms)
        return own_ms

    def _end_remote(self, now_ms: float, wall_ms: float, error: BaseException | None, whole: bool) -> None:
        meter = self.knob.meter
        assert meter.back_end is not None
        if error is not None and self.retry_s is None:
            self.retry_s = retry_after_error_s(error, self.module.calendar_s())
        if self.retry_s is not None:  # that is scarcity, and no failure
            meter.back_end.rate_limit.note_refusal(now_ms, self.tier, self.retry_s)
        else:
            self._note_outcome(now_ms, error, self.failed)
            if not meter.streams:
                self._note_reply(now_ms, wall_ms, whole)
        meter.back_end.release(self, now_ms, whole)

    def _note_reply(self, now_ms: float, wall_ms: float, whole: bool) -> None:
        """The back end has answered, or has begun to stream."""
        meter = self.knob.meter
        assert meter.back_end is not None
        if not meter.back_end.receive(self, now_ms, not whole):
            if self.probe and whole and meter.queued:
                meter.health.note_probe_passed(self.tier, self.probe[1])
        elif whole:
            self._learn(now_ms, wall_ms)
        elif meter.known and wall_ms > self.size * meter.time_ms[self.tier]:  # it takes at least this long
            meter.learn(self, self._group, Timing(wall_ms, wall_ms), wall_ms, 1)

    def _note_outcome(self, now_ms: float, error: BaseException | None, call_failed: bool) -> None:
        meter = self.knob.meter
        if call_failed or (error is not None and self.blames_tier(error)):
            meter.failed += 1
            meter.health.note(now_ms, self.tier, True)
        elif error is None and meter.health.failing:
            meter.health.note(now_ms, self.tier, False)

    def _learn(self, now_ms: float, wall_ms: float) -> float:
        """Returns the block's cost, as well as it is known."""
        module, meter = self.module, self.knob.meter
        alone = not self.crowded and module.blocks == self.serial
        timing = self._stopwatch.read(now_ms, wall_ms, alone) if self._stopwatch else Timing(wall_ms, wall_ms)
        if timing is None:
            meter.work.note_awaited()
            return self._cost_ms
        if timing.inline:
            module.load.inline_ms += wall_ms
        else:
            timing = timing.at_share(module.load.cpu.share, wall_ms)
        if self.probe and timing.all_ms < self.probe[0] and not module.shadow:
            meter.health.note_probe_passed(self.tier, self.probe[1])
            if meter.learned:
                meter.learned.forget(self.tier, self.probe[1])
        if meter.learned is None:
            return self._cost_ms
        if meter.remote:
            meter.note_return(self, now_ms)
        return meter.learn(self, self._group, timing, wall_ms, 1 + len(module.load.open))
