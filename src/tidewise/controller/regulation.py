"""One module's part of a tick: turns its readings into what the laws take, and their answers into suggestions."""

import math
from collections.abc import Collection, Iterator

from tidewise.contracts.policy import ModulePolicy
from tidewise.contracts.report import Suggestion, Tally
from tidewise.control.anomalies import Anomaly, Detector, Vitals
from tidewise.control.ceiling import Ceiling, Load
from tidewise.control.chain import SMOOTHING_S
from tidewise.control.regulator import LEAST_ROOM, SETPOINT
from tidewise.control.stages import Frontier, split
from tidewise.controller.alerts import Trouble
from tidewise.controller.modules import Module
from tidewise.controller.rules import Arm

ADMITTED = ""  # watched like a knob, since at the lowest tiers only shedding is left to change


class Regulation:
    def __init__(self) -> None:
        self.ceilings: dict[Arm, Ceiling] = {"main": Ceiling(), "canary": Ceiling()}
        self.detector = Detector()
        self.stale_s = 0.0
        self._knobs_ms: dict[Arm, dict[str, float]] = {}
        self._stamps: set[str] = set()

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

    def watch(self, module: Module, whole: Tally, elapsed_s: float, now_s: float) -> None:
        """Tiers that move with a policy are no anomaly, and nor are those of canaries and the holdout."""
        reading, stamps = module.steered[-1], {each.rules.stamp for each in module.serving if each.arm == "main"}
        if stamps != self._stamps:
            self._stamps = stamps
            self.detector.expect_change()
        depths = {name: knob.depth / knob.blocks for name, knob in reading.knobs.items() if knob.blocks}
        if depths:
            depths[ADMITTED] = 1 - reading.shed / (reading.requests or 1.0)
            self.detector.step(now_s, elapsed_s, depths, _vitals(whole, module.remote))
        else:
            self.detector.idle(elapsed_s)

    def troubles(self, module: str) -> Iterator[Trouble]:
        for cause, anomaly in self.detector.firing.items():
            what = f"The mean tier of {anomaly.knob}" if anomaly.knob else "The share of requests admitted"
            summary = f"{what} fell from {anomaly.usual_depth:.0%} to {anomaly.depth:.0%}. {_looks_like(anomaly)}"
            yield Trouble("TidewiseTiersFell", "warning" if anomaly.knob else "critical", summary, module, cause)


def _vitals(reading: Tally, remote: Collection[str]) -> Vitals:
    local = [knob for name, knob in reading.knobs.items() if name not in remote]
    calls = [knob for name, knob in reading.knobs.items() if name in remote]
    spent_ms, made = sum(knob.spent_ms for knob in local), sum(knob.blocks for knob in calls) or 1.0
    # A block that holds its core is charged by the wall clock. What it did not get as CPU time, others took.
    own = min(1.0, reading.cpu_ms / spent_ms) if spent_ms else 1.0
    blocks = max(knob.blocks for knob in reading.knobs.values())
    admitted = reading.requests - reading.shed or blocks
    return Vitals(
        rate=reading.requests or blocks,
        cost_ms=own * sum(knob.full_ms for knob in local) / admitted,
        capacity=own * reading.seconds,
        wait_ms=sum(knob.full_ms for knob in calls) / made,
        failures=sum(knob.failed for knob in calls) / made,
    )


def _looks_like(anomaly: Anomaly) -> str:
    usual, seen = anomaly.usual, anomaly.seen
    return {
        "traffic": f"It looks like more traffic: {seen.rate:,.0f} requests a second, up from {usual.rate:,.0f}.",
        "cost": f"It looks like dearer requests, as after a data or model update: {seen.cost_ms:.3g} ms at the top "
        f"tiers, up from {usual.cost_ms:.3g}.",
        "capacity": f"It looks like lost capacity: {seen.capacity:.1f} replicas' worth, down from "
        f"{usual.capacity:.1f}.",
        "dependency": f"It looks like a failing dependency: calls take {seen.wait_ms:,.0f} ms and {seen.failures:.0%} "
        f"fail, against {usual.wait_ms:,.0f} ms and {usual.failures:.0%}.",
        "unknown": "Traffic, costs, capacity and dependencies are all as usual.",
    }[anomaly.cause]
