"""The search for the Lagrange price at which requests, each choosing alone, just meet a budget."""

from typing import NamedTuple

import numpy as np

from tidewise.allocate.problem import Ints, Picks, Problem

SAMPLE_ROWS = 16_384
SAMPLE_SIGMAS = 3.0  # a wrong guess costs a pass over the input and never the answer
ROUNDING = 1e-13  # relative error of a float64 sum, with room to spare
MAX_STEPS = 200  # each step cuts the gap to a quarter or less, so float64 runs out long before this


class Clearing(NamedTuple):
    price: float
    picks: Picks  # all optimal at the price; within the budget unless even the cheapest plan is not


def clear(problem: Problem, budget: float) -> Clearing:
    """Find the price that minimises the Lagrange dual, and the fullest plan that it supports."""
    over: Picks | None = None
    within: Picks | None = None
    low, high = _guess(problem, budget)
    for price in (low, high, 0.0, np.inf):
        if (over if price <= low else within) is not None:
            continue
        picks = problem.respond(price)
        if picks.costs.sum() > budget:
            if price == np.inf:
                return Clearing(_least_price(problem, picks), picks)
            over = picks
        elif price == 0:
            return Clearing(0.0, picks)
        elif within is None:
            within = picks
    assert over is not None and within is not None
    rows = np.flatnonzero(over.costs > within.costs)
    over = over.take(rows)
    del picks
    return _narrow(problem, budget, rows, over, within)


def _guess(problem: Problem, budget: float) -> tuple[float, float]:
    """Two prices, found on a sample, that very likely lie either side of the answer."""
    if len(problem) <= 4 * SAMPLE_ROWS:
        return 0.0, np.inf
    rows = np.random.default_rng(0).integers(len(problem), size=SAMPLE_ROWS)
    sample = Problem(problem.values[rows], problem.costs[rows])
    share = budget * SAMPLE_ROWS / len(problem)
    error = SAMPLE_SIGMAS * float(clear(sample, share).picks.costs.std()) * SAMPLE_ROWS**0.5
    # The nudge keeps the two apart when many requests tie at one price.
    return clear(sample, share + error).price * 0.9999, clear(sample, share - error).price * 1.0001 or np.inf


def _narrow(problem: Problem, budget: float, rows: Ints, over: Picks, plan: Picks) -> Clearing:
    """Close in by the chord method. A request that takes the same tier at both ends is settled and drops out."""
    within = plan.take(rows)
    spare = budget - float(plan.costs.sum())
    price = 0.0
    for _ in range(MAX_STEPS):
        if not len(rows):
            break
        price = max(0.0, float((over.values - within.values).sum() / (over.costs - within.costs).sum()))
        middle = problem.respond(price, rows)
        extra = float((middle.costs - within.costs).sum())
        surplus = float((middle.values - within.values).sum()) - price * extra
        if surplus <= ROUNDING * float(np.abs(middle.values).sum() + price * middle.costs.sum()):
            break
        if extra > spare:
            over = middle
        else:
            within, spare = middle, spare - extra
            plan.put(rows, within)
        unsettled = np.flatnonzero(over.costs > within.costs)
        rows, over, within = rows[unsettled], over.take(unsettled), within.take(unsettled)
    # What remains is indifferent at this price, so any of it that fits may move up.
    fits = np.flatnonzero(np.cumsum(over.costs - within.costs) <= spare)
    plan.put(rows[fits], over.take(fits))
    return Clearing(price, plan)


def _least_price(problem: Problem, cheapest: Picks) -> float:
    """The lowest price at which no request wants more than its cheapest tier."""
    price = 0.0
    for place, values, costs in problem.slabs():
        gain, extra = values - cheapest.values[place, None], costs - cheapest.costs[place, None]
        price = max(price, float(np.divide(gain, extra, out=np.zeros_like(gain), where=extra > 0).max()))
    return price
