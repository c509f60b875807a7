"""One module's part of a tick: turns its readings into what the laws take, and their answers into suggestions."""

import math
from collections.abc import Collection

from tidewise.contracts.policy import ModulePolicy
from tidewise.contracts.report import Suggestion, Tally
from tidewise.control.ceiling import Ceiling, Load
from tidewise.control.chain import SMOOTHING_S
from tidewise.control.regulator import LEAST_ROOM, SETPOINT
from tidewise.control.stages import Frontier, split
from tidewise.controller.policies.rules import Arm


class Regulation:
    def __init__(self) -> None:
        self.ceilings: dict[Arm, Ceiling] = {"main": Ceiling(), "canary": Ceiling()}
        self._knobs_ms: dict[Arm, dict[str, float]] = {}

    def suggest(
        self,
        arm: Arm,
        reading: Tally,
        remote: Collection[str],
        policy: ModulePolicy,
        target_ms: float,
        elapsed_s: float,
    ) -> Suggestion:
        local = [knob for name, knob in reading.knobs.items() if name not in remote]
        replicas, requests = reading.seconds, reading.requests or 1.0
        load = Load(
            spent_ms=sum(knob.spent_ms for knob in local) / replicas,
            full_ms=sum(knob.full_ms for knob in local) / replicas,
            cores=reading.cpu_ms / 1000 / replicas,
            failures=reading.failed / requests,
            late=reading.late / requests,
            backlog=reading.backlog_ms_s / replicas / target_ms,
        )
        self.ceilings[arm].step(elapsed_s, load, policy.max_cpu, policy.max_failures)
        return Suggestion(self.ceilings[arm].share, self._budget_knobs(arm, reading, target_ms, elapsed_s))

    def _budget_knobs(self, arm: Arm, reading: Tally, target_ms: float, elapsed_s: float) -> dict[str, float]:
        """Divide what the target leaves after other work and the tail. Only the grouped strategy sends frontiers."""
        frontiers = {name: Frontier(knob.frontier) for name, knob in reading.knobs.items() if knob.frontier}
        answered, was_ms = reading.requests - reading.shed, self._knobs_ms.pop(arm, {})
        if not frontiers:
            return {}
        inside_ms = sum(knob.spent_ms for knob in reading.knobs.values())
        outside_ms = max(reading.latency_ms - inside_ms, 0.0) / answered if answered > 0 else 0.0
        total_ms = max((1 - SETPOINT) * target_ms - outside_ms, LEAST_ROOM * target_ms)
        weight, budgets_ms = -math.expm1(-elapsed_s / SMOOTHING_S), self._knobs_ms.setdefault(arm, {})
        for name, ms in zip(frontiers, split(list(frontiers.values()), total_ms), strict=True):
            budgets_ms[name] = max(ms * weight + was_ms.get(name, ms) * (1 - weight), 1e-3)
        return budgets_ms
