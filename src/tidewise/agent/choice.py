"""One `with knob.choose(...)` block: takes a tier on the way in, and learns from it on the way out."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tidewise._errors import OverBudgetError
from tidewise.agent import log_lines, quotas
from tidewise.agent.budgets.spending import Reservation
from tidewise.agent.decide import count_kept, decide
from tidewise.agent.decision_log import Record
from tidewise.agent.knob_state import KnobStage
from tidewise.agent.reasons import cause_of
from tidewise.agent.reporting import tracing
from tidewise.agent.request import Request, Shed, circumstances
from tidewise.agent.revenue import RequestSample
from tidewise.agent.time_left import TimeLeft
from tidewise.agent.tracked import CHEAP_MS, UNTIMED, TrackedBlock
from tidewise.contracts.outcomes import SampledBlock
from tidewise.control.decision import Cause
from tidewise.control.groups import Key
from tidewise.control.load import LONGEST_SAMPLE
from tidewise.control.plan import Remainder

Tier = TypeVar("Tier")

LEAST_STREAM_MS = 2.0  # a reply that is merely sent in chunks is over sooner
SILENT = 10.0  # in targets; a stream that has chosen nothing for so long was waiting for events
ALONE = Remainder()  # of a block outside any request


@dataclass(slots=True, init=False, eq=False, repr=False)
class Choice(TrackedBlock, Generic[Tier]):
    """A block's record, as a context manager. `Knob.choose` sets its arguments, its module and its knob.

    A Python call costs a fiftieth of a whole choice, so what every block does is written out in the two methods.
    """

    _stage: KnobStage  # within a request
    _tracked: bool
    _within: int  # for a knob with a leader
    _record: Record | None
    _cause: Cause | None  # its reason in full, if that was needed
    _reservation: Reservation | None
    _left_ms: float | None  # when the code left it
    _lasting: bool  # it has been left, and ends with its request's stream

    def __enter__(self) -> Tier:
        module, knob = self.module, self.knob
        meter, load = knob.meter, module.load
        self._record = self._cause = self._budgeted = self._group = self._reservation = self._first_ms = None
        try:
            now_ms = module.clock_ms()
            if now_ms >= module.next_step_ms:
                module.step(now_ms)
                now_ms = module.clock_ms()
            request: Request | None = module.request.get()
            if request is not None and (request.answered or request.latest or request.stream_ms):
                request = self._follow(request, now_ms)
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
            if knob.latency_budget is not None or knob.leader is not None:
                in_budget, within = self._own_limits(key)
            booked = decide(module, knob, request, self, in_budget, within)
            meter.reasons[self.reason] += 1
            if (floor := module.floor) is not None:
                count_kept(module, floor, knob, self, in_budget)
            if module.shadow or module.log is not None or knob.spends or module.current_span is not None:
                booked = self._settle_tier(booked)
            else:
                meter.served[self.tier] += 1

            # It is under way.
            tier, size, costs_ms = self.tier, self.size, meter.cost_ms
            self._cost_ms = cost_ms = size * costs_ms[tier]
            load.spent_ms += size * costs_ms[booked]
            load.most_ms += size * costs_ms[self.top - 1]
            load.least_ms += size * costs_ms[knob.low]
            self._tracked = cost_ms >= CHEAP_MS or meter.untimed[tier] <= 0 or self.probe is not None
            if self._tracked:
                self._track()
            if module.sample is not None and (self.id is not None or (request is not None and request.id is not None)):
                self._note_for_revenue(module.sample, request)
            if request is not None:
                self._charge(request, size * costs_ms[booked])
            else:
                if knob.followers:
                    knob.latest.set(tier)
                if (degraded := self.gains[tier] < 1.0 and not module.shadow) is not module.latest_degraded.get():
                    module.latest_degraded.set(degraded)
            return knob.tiers[tier]  # type: ignore[no-any-return]
        except (Shed, OverBudgetError):
            self._note_refusal()
            raise
        except Exception:
            module.fault()
            return self._fall_back()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (tier := self.tier) < 0:
            return
        module, meter, request = self.module, self.knob.meter, self.request
        try:
            self._left_ms = now_ms = module.clock_ms()
            if meter.streams and error is None and request and request.latest is self and request.stream_ms is None:
                self._lasting = True  # the stream that it has set up is its work
                return
            wall_ms, own_ms = now_ms - self.began_ms, self._cost_ms
            if self._tracked:
                own_ms = self._end_tracked(now_ms, wall_ms, error)
            elif error is not None or meter.health.failing:
                self._note_outcome(now_ms, error, False)
            else:
                meter.untimed[tier] -= 1 if wall_ms < CHEAP_MS else UNTIMED
            if self._reservation is not None and not self._reservation.close(
                self._tracked and self.retry_s is not None
            ):
                module.faults["overspent"] += 1
            meter.spent_ms += own_ms
            meter.full_ms += self.size * meter.top_ms
            if request is not None and self._first_ms is None:
                request.note_span(self.began_ms, now_ms, own_ms, self._stage, self.remainder)
                if error is None:
                    meter.waits.add(now_ms - request.started_ms - request.spent_ms, LONGEST_SAMPLE * module.pace_ms)
            if (group := self._group) is not None:
                group.blocks, group.tiers, group.wall_ms = group.blocks + 1, group.tiers + tier, group.wall_ms + wall_ms
            if self._budgeted is not None and error is None:
                self._budgeted[0].observe(self._budgeted[1], self.stated_size, tier, wall_ms)
            if self._record is not None and module.log:
                self._record |= {"cost": round(self._cost_ms, 6), "wall_ms": round(wall_ms, 3)}
                module.log.append(self._record, request, getattr(module.request.get(), "sheddable", False))
        except Exception:
            module.fault()
            if self._reservation is not None and self._reservation.open:
                self._reservation.close()

    def note_first_chunk(self, now_ms: float) -> None:
        meter, request = self.knob.meter, self.request
        if start := meter.slow_start:
            start.note_first_chunk(self)
        if request is None or (self._left_ms is not None and not self._lasting):
            return
        try:
            self._first_ms, wall_ms = now_ms, now_ms - self.began_ms
            own_ms = wall_ms if meter.remote else min(wall_ms, self.size * meter.time_ms[self.tier])
            request.note_span(self.began_ms, now_ms, own_ms, self._stage, self.remainder)
            if not meter.remote:
                meter.waits.add(now_ms - request.started_ms - request.spent_ms, LONGEST_SAMPLE * self.module.pace_ms)
            elif meter.streams:
                meter.open.pop(self, None)
                self._note_reply(now_ms, wall_ms, not self.failed)
        except Exception:
            self.module.fault()

    def outlast(self, streamed: bool, failed: bool) -> None:
        meter = self.knob.meter
        meter.replies += 1
        if streamed or meter.stream_share:
            self._end_stream(streamed, failed)
        if meter.slow_start:
            meter.note_end(self)

    def _end_stream(self, streamed: bool, failed: bool) -> None:
        meter, now_ms = self.knob.meter, self.module.clock_ms()
        head_ms = self._first_ms or self._left_ms or now_ms
        if self._lasting:
            self._lasting, self.failed = False, self._tracked and (self.failed or failed)
            self.__exit__(None, None, None)
        long = streamed and now_ms - head_ms > max(LEAST_STREAM_MS, (head_ms - self.began_ms) / 2)
        if long or not (streamed and meter.streams) or self.tier == self.top - 1:  # a low tier's stream may be short
            meter.note_reply(long)

    def _follow(self, request: Request, now_ms: float) -> Request | None:
        """After another block, or in a stream or a background task. Returns the request if it still has a deadline."""
        if (latest := request.latest) and not request.answered:
            request.latest = None
            latest.outlast(False, False)
        if request.stream_ms and not request.chosen and now_ms - request.stream_ms > SILENT * self.module.pace_ms:
            request.answer()
        if request.answered and self.id is None:
            self.id = request.id
        return None if request.answered else request

    def _fall_back(self) -> Tier:
        """The agent has failed."""
        knob, self.tier = self.knob, -1
        knob.meter.open.pop(self, None)
        self.module.load.open.discard(self)
        if self._reservation is not None:
            self._reservation.close(refused=True)
        free = [tier for tier in range(knob.default + 1) if not any(each.most[tier] for each in knob.spends)]
        if not free and not self.module.shadow:
            raise quotas.over_budget(knob)
        return knob.tiers[knob.default if self.module.shadow else free[-1]]  # type: ignore[no-any-return]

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
        knob, scenario, self._left_ms, self._lasting = self.knob, request.scenario, None, False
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
        if budget := knob.latency_budget:
            in_budget, group, probing = budget.allow(key, self.stated_size, self.began_ms)
            if probing:  # the deadline's limit has the same cause, and must not keep the probe out
                knob.meter.health.hurry()
            self._budgeted = budget, group
        if leader := knob.leader:
            within = knob.within[request.tiers.get(leader, -1) if request else leader.latest.get()]
        self.top = min(max(min(knob.high, in_budget), knob.low + 1), within)
        self._within = within
        return in_budget, within

    def _settle_tier(self, booked: int) -> int:
        """Shadow mode, exploring and a budget's limit may serve another tier than was decided. Returns that to book."""
        module, knob, chosen, shadow = self.module, self.knob, self.tier, self.module.shadow
        line = module.log.sample(self.request, self.id) if module.log else None
        probability: float | None = 1.0
        if shadow:
            self.tier = min(knob.default, self._within - 1) if knob.leader else knob.default
            self._cause = "shadow"
        elif line and module.log:
            self.tier, probability = module.log.explore(chosen, range(min(knob.low, self.allowed - 1), self.allowed))
            self._cause = None if self.tier == chosen else "explore"
        if knob.spends:
            self._reservation = quotas.reserve(module, knob, self.request, self)
            if self._reservation.tier != self.tier:  # by no chance that curves could be weighted with
                self.tier, self._cause, self.probe, probability = self._reservation.tier, "quota", None, None
        (knob.meter.shadowed if shadow else knob.meter.served)[chosen if shadow else self.tier] += 1
        if (span := tracing.recording_span(module)) or line:
            self._explain(span, line and line | {"probability": probability}, chosen)
        return booked if self.tier == chosen else self.tier

    def _explain(self, span: Any, line: Record | None, chosen: int) -> None:
        """Tell the trace and the decision log why, ahead of anything that the block itself changes."""
        module, knob, request = self.module, self.knob, self.request
        cause, backlog_ms = cause_of(module, knob, self, chosen, request), self._backlog_ms()
        self._cause, tier = self._cause or cause, knob.labels[self.tier]
        if span:
            times = {"left_ms": request.left_ms(self.began_ms) if request else None, "backlog_ms": backlog_ms}
            tracing.annotate(span, module, knob.name, self.price, tier=tier, reason=self._cause, **times)
        if line and module.log:
            line |= log_lines.bid(knob, self, self.price)
            line |= {"tier": tier, "reason": self._cause, "chosen": knob.labels[chosen], "chosen_reason": cause}
            line |= circumstances(module, request, self.began_ms, backlog_ms)
            if module.log.wants_setup(knob.name, self.began_ms):
                line["setup"] = log_lines.setup(module, knob, request)
            self._record = line

    def _note_for_revenue(self, sample: RequestSample, request: Request | None) -> None:
        knob, tier, corrections = self.knob, self.tier, self.knob.values.corrections
        if drawn := sample.draw(request, request.id if self.id is None and request else self.id):
            predicted = self.worth * self.gains[tier] / (corrections[tier] if corrections else 1.0)
            sample.note_block(drawn, SampledBlock(self.module.knobs.index(knob), tier, self.worth, predicted), request)

    def _backlog_ms(self) -> float:
        """The queueing that this request met, or that the price was set for if that is more."""
        return max(TimeLeft(self.module, self.knob, self.request, self).backlog_ms, self.module.regulator.backlog_ms)

    def _note_refusal(self) -> None:
        """Its request is shed, or a budget has room for none of its tiers."""
        module, request = self.module, self.request
        try:
            if request and module.sample is not None and self.id is not None:
                module.sample.draw(request, self.id)
            if request and (module.log or module.current_span):
                least = {"least_worth": request.least_worth}
                request.note_refusal(
                    request.shed or "quota",
                    self._backlog_ms(),
                    self.id,
                    lambda: log_lines.bid(self.knob, self, request.price) | least,
                )
        except Exception:
            module.fault()

    def _charge(self, request: Request, booked_ms: float) -> None:
        knob, scenario = self.knob, request.scenario
        scenario.spent_ms += booked_ms
        if scenario.protected:
            self.module.load.protected_ms += booked_ms - self.size * knob.meter.cost_ms[knob.low]
        request.offered += self.worth
        request.served += self.worth * self.gains[self.tier]
        request.tiers[knob], request.latest = self.tier, self
        request.lowered |= self.reason != "best" and self.reason != "policy"
        if self.gains[self.tier] < 1.0 and not self.module.shadow:
            told = self.module.reports_degraded
            request.degrade(
                self._cause or (cause_of(self.module, knob, self, self.tier, request) if told else self.reason)
            )
