"""Applying what comes from outside a module: a policy's strategy and bounds, and a scenario's budgets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tidewise.agent.module import Module
from tidewise.contracts.scenario import Share
from tidewise.control.budget import Budget
from tidewise.control.chain import Budgets

Strategy = Literal["priced", "grouped", "uniform", "pinned", "shadow"]


@dataclass(frozen=True)
class Overrides:
    """What is left out is as the service's code declared it. Unknown knobs are passed over."""

    target_ms: float | None = None
    strategy: Strategy | None = None
    """`grouped` ignores value, `uniform` size too, and `pinned` holds a knob with no bounds at its default."""
    shed: bool = True
    bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The places of each knob's lowest and highest tier. They beat the price and the deadline."""
    knob_budgets: Mapping[str, tuple[float, float | None]] = field(default_factory=dict)
    """Milliseconds, and the percentile that is to meet them; None for the mean."""
    shares: Mapping[str, Share] = field(default_factory=dict)
    budgets: Mapping[str, Budgets] = field(default_factory=dict)
    """By scenario, as are the shares."""
    ceiling: float = 1.0
    """The most that may be spent, as a share of the top tiers' cost."""


def override(module: Module, overrides: Overrides) -> None:
    """Safe from any thread: it only replaces plain values, and the next step takes them up."""
    target_ms, may_shed, shadow = module.declared
    module.target_ms = overrides.target_ms or target_ms
    module.shadow = overrides.strategy == "shadow" if overrides.strategy else shadow
    module.blind, module.uniform = overrides.strategy in ("grouped", "uniform"), overrides.strategy == "uniform"
    module.regulator.may_shed = may_shed and overrides.shed
    module.regulator.ceiling = overrides.ceiling
    for knob in module.knobs:
        last = len(knob.labels) - 1
        unbounded = (knob.default,) * 2 if overrides.strategy == "pinned" else (0, last)
        low, high = sorted(min(max(place, 0), last) for place in overrides.bounds.get(knob.name, unbounded))
        knob.low, knob.high = low, high + 1
        if (budget := overrides.knob_budgets.get(knob.name)) is None:
            knob.budget = knob.declared_budget
        elif knob.budget is None or knob.budget is knob.declared_budget or knob.budget.percentile != budget[1]:
            knob.budget = Budget(*budget, knob.meter.prior_ms)
        else:
            knob.budget.budget_ms = budget[0]
    for name in (*overrides.shares, *overrides.budgets):
        module.scenario(name)
    for name, scenario in module.scenarios.items():
        scenario.assign(
            overrides.shares.get(name, scenario.declared), module.target_ms, overrides.budgets.get(name), module.name
        )
