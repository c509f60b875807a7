"""The most value under a cost budget, by the method of DCAF (arXiv:2006.09684)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tidewise._errors import InputError
from tidewise.allocate.leftover import exchange, fill
from tidewise.allocate.price import ROUNDING, SAMPLE_ROWS, clear
from tidewise.allocate.problem import Ints, Problem

CLOSE_ENOUGH = 1e-6  # within this share of the bound, an exchange is not worth its pass over the input


@dataclass(frozen=True, eq=False)
class Plan:
    """A tier for every request."""

    tiers: Ints
    """The column that each request takes, shape (n,)."""
    price: float
    """What one more unit of budget would earn; 0 when the budget is not binding."""
    value: float
    cost: float
    bound: float
    """The Lagrange dual: no plan within the budget earns more."""


def solve(values: ArrayLike, costs: ArrayLike, budget: float) -> Plan:
    """Give every request one tier, for the most total value at a total cost within `budget`.

    `values` has shape (n, k); `costs` has shape (n, k) or (k,). Tiers may come in any order, and
    curves need not be concave. Raises ValueError for NaN, a negative cost, mismatched shapes or a
    budget under the cheapest plan.
    """
    problem = Problem.checked(values, costs)
    try:
        budget = float(budget)
    except (TypeError, ValueError):
        raise InputError(f"budget is {budget!r}; expected a number") from None
    if math.isnan(budget):
        raise InputError("budget is nan; expected a number")

    # The search adds costs up in another order than the final sum does. If rounding then takes the plan
    # over, aim a hair lower.
    for shaved in (0.0, ROUNDING, 1000 * ROUNDING):
        plan = _plan(problem, budget * (1 - shaved), budget)
        if plan.cost <= budget:
            return plan
    if plan.cost > budget * (1 + ROUNDING):
        raise InputError(f"budget {budget:.15g} is under the cheapest plan; the least budget is {plan.cost:.15g}")
    return Plan(plan.tiers, plan.price, plan.value, budget, plan.bound)


def _plan(problem: Problem, aim: float, budget: float) -> Plan:
    price, picks = clear(problem, aim)
    bound = float(picks.values.sum())
    if price > 0:
        bound += price * max(0.0, budget - float(picks.costs.sum()))
        if bound - picks.values.sum() > CLOSE_ENOUGH * abs(bound):
            fill(problem, picks, aim)
            exchange(problem, picks, aim, price, gap=bound - float(picks.values.sum()))
        else:  # any use of the crumbs will do, and a few rows spare the last pass most of its work
            fill(problem, picks, aim, np.arange(min(len(problem), SAMPLE_ROWS)))
        fill(problem, picks, aim)
    value = float(np.sum(picks.values))
    return Plan(picks.tiers, price, value, float(picks.costs.sum()), max(bound, value))
