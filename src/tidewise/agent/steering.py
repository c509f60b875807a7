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
class Orders:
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


def steer(module: Module, orders: Orders) -> None:
    """Safe from any thread: it only replaces plain values, and the next step takes them up."""
    target_ms, may_shed, shadow = module.declared
    module.target_ms = orders.target_ms or target_ms
    module.shadow = orders.strategy == "shadow" if orders.strategy else shadow
    module.blind, module.uniform = orders.strategy in ("grouped", "uniform"), orders.strategy == "uniform"
    module.may_shed = module.regulator.may_shed = may_shed and orders.shed
    module.regulator.ceiling = orders.ceiling
    for ledger in module.ledgers:
        last = len(ledger.labels) - 1
        unbounded = (ledger.default,) * 2 if orders.strategy == "pinned" else (0, last)
        low, high = sorted(min(max(place, 0), last) for place in orders.bounds.get(ledger.name, unbounded))
        ledger.low, ledger.high = low, high + 1
        if (budget := orders.knob_budgets.get(ledger.name)) is None:
            ledger.budget = ledger.declared_budget
        elif ledger.budget is None or ledger.budget is ledger.declared_budget or ledger.budget.percentile != budget[1]:
            ledger.budget = Budget(*budget, ledger.prior_ms)
        else:
            ledger.budget.budget_ms = budget[0]
    for scenario in (*orders.shares, *orders.budgets):
        module.lane(scenario)
    for scenario, lane in module.lanes.items():
        lane.assign(
            orders.shares.get(scenario, lane.declared), module.target_ms, orders.budgets.get(scenario), module.name
        )
