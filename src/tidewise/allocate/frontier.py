"""What allocating per request gains over serving one fixed tier to all."""

from dataclasses import dataclass

import numpy as np

from tidewise.allocate.price import ROUNDING, clear
from tidewise.allocate.problem import Floats, Problem
from tidewise.allocate.solver import solve


@dataclass(frozen=True)
class Gain:
    tier: int  # the fixed tier that earns most within the budget
    value: float
    cost: float
    value_at_equal_cost: float
    cost_at_equal_value: float


def gain_over_fixed(values: Floats, costs: Floats, budget: float) -> Gain | None:
    """None if no fixed tier fits the budget."""
    totals = [(float(values[:, tier].sum()), -float(costs[:, tier].sum()), tier) for tier in range(values.shape[1])]
    fitting = [total for total in totals if -total[1] <= budget * (1 + ROUNDING)]
    if not fitting:
        return None
    value, saving, tier = max(fitting)
    equal_cost = max(value, solve(values, costs, -saving).value)
    return Gain(tier, value, -saving, equal_cost, min(-saving, least_cost(values, costs, value)))


def least_cost(values: Floats, costs: Floats, value: float) -> float:
    """The cost of the cheapest plan that earns `value`: the same problem with the two roles swapped."""
    best = values.max(axis=1, keepdims=True)
    allowed_loss = max(0.0, float(best.sum()) - value) + ROUNDING * float(np.abs(best).sum())
    return -solve(-costs, best - values, allowed_loss).value


def frontier(values: Floats, costs: Floats, points: int = 40) -> list[tuple[float, float]]:
    """(cost, value) of the best plans, from the cheapest to the dearest, closer together where it bends."""
    problem = Problem(values, costs)
    least, most = float(costs.min(axis=1).sum()), float(costs.max(axis=1).sum())
    plans = (clear(problem, least + share**2 * (most - least)).picks for share in np.linspace(0, 1, points))
    curve = sorted({(float(plan.costs.sum()), float(plan.values.sum())) for plan in plans})
    return curve if curve[-1][0] >= most else [*curve, (most, curve[-1][1])]
