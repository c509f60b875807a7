"""Spending what the price leaves over. Tiers are whole, so the priced plan stops short of its budget."""

import numpy as np

from tidewise.allocate.problem import Floats, Ints, Picks, Problem

# The exchange is a knapsack, so it is bounded: exact when these limits are not reached, and still an
# improvement when they are.
EXCHANGE_ROWS = 256
EXCHANGE_CELLS = 16_384  # partial plans kept, times tiers


def fill(problem: Problem, picks: Picks, budget: float, rows: Ints | None = None) -> None:
    """Make upgrades, best value per cost first, until none fits. Tiers off the concave hull count too."""
    while (spare := budget - float(picks.costs.sum())) > 0:
        rows, tiers, extras, ratios = _upgrades(problem, picks, rows, spare)
        if not len(rows):
            return
        order = np.argsort(-ratios)
        taken = order[np.cumsum(extras[order]) <= spare]
        problem.move(picks, rows[taken], tiers[taken])


def _upgrades(problem: Problem, picks: Picks, rows: Ints | None, spare: float) -> tuple[Ints, Ints, Floats, Floats]:
    """Each request's best upgrade that fits: its row, tier, extra cost and value per cost."""
    found = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0), np.empty(0))]
    for place, values, costs in problem.slabs(rows):
        here = place if rows is None else rows[place]
        extra = costs - picks.costs[here, None]
        fits = (extra <= spare) & (values > picks.values[here, None])
        if not fits.any():
            continue
        some = np.flatnonzero(fits.any(axis=1))
        at, extra = (some + place.start if rows is None else rows[place][some]), extra[some]
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.where(fits[some], (values[some] - picks.values[at, None]) / np.maximum(extra, 0), -1)
        tiers = ratio.argmax(axis=1)
        cells = np.arange(len(at)), tiers
        found.append((at, tiers, extra[cells], ratio[cells]))
    at, tiers, extras, ratios = (np.concatenate(part) for part in zip(*found, strict=True))
    return at, tiers, extras, ratios


def exchange(problem: Problem, picks: Picks, budget: float, price: float, gap: float) -> None:
    """Trade tiers among the requests nearest to indifference, where that beats `picks`.

    A plan's distance from the bound is the surplus that its requests give up at the price, plus the
    price of the budget that it leaves. So only moves that give up less than `gap` can help.
    """
    regret = np.empty(len(problem))
    for place, values, costs in problem.slabs():
        surplus = values - price * costs
        best = surplus.max(axis=1)
        surplus[np.arange(len(surplus)), picks.tiers[place]] = -np.inf
        regret[place] = best - surplus.max(axis=1)
    rows = np.flatnonzero(regret < gap)
    rows = rows[np.argsort(regret[rows], kind="stable")[:EXCHANGE_ROWS]]
    if not len(rows):
        return
    gains = problem.values[rows] - picks.values[rows, None]
    extras = problem.costs[rows] - picks.costs[rows, None]
    tiers = _knapsack(gains, extras, budget - float(picks.costs.sum()), price)
    if tiers is not None:
        problem.move(picks, rows, tiers)


def _knapsack(gains: Floats, extras: Floats, spare: float, price: float) -> Ints | None:
    """Dynamic programme over partial plans that no other beats in both value and cost."""
    width = gains.shape[1]
    # What the rows after each one could still give back, and still earn above the price.
    refund = np.append(np.cumsum(extras.min(axis=1)[::-1])[::-1][1:], 0.0)
    hope = np.append(np.cumsum((gains - price * extras).max(axis=1)[::-1])[::-1][1:], 0.0)
    gain, extra, trail = np.zeros(1), np.zeros(1), []
    for row in range(len(gains)):
        gain, extra = np.add.outer(gain, gains[row]).ravel(), np.add.outer(extra, extras[row]).ravel()
        ceiling = gain + price * (spare - extra) + hope[row]
        kept = np.flatnonzero((extra + refund[row] <= spare) & (ceiling > 0))
        if not len(kept):
            return None
        kept = kept[np.lexsort((-gain[kept], extra[kept]))]
        kept = kept[np.append(True, gain[kept][1:] > np.maximum.accumulate(gain[kept])[:-1])]
        if len(kept) * width > EXCHANGE_CELLS:
            kept = kept[np.argsort(np.abs(extra[kept] - spare))[: max(1, EXCHANGE_CELLS // width)]]
        gain, extra = gain[kept], extra[kept]
        trail.append(kept)
    state = int(gain.argmax())
    if gain[state] <= 0:
        return None
    tiers = np.empty(len(gains), np.intp)
    for row in reversed(range(len(gains))):
        state, tiers[row] = divmod(int(trail[row][state]), width)
    return tiers
