"""Which settings of a grid to measure, and which of those are worth having as tiers."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, TypeVar

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats
from tidewise.curves.agreement import is_number
from tidewise.curves.trials import Setting, Table, Trials

Key = TypeVar("Key")

ENUMERATED = 64  # a larger grid is searched
MOST_SEARCHED, SEARCH_REQUESTS, FINALISTS = 200, 32, 24
LEVELS = 6  # that the descent takes on one axis
ROUGH_REQUESTS, DEARER = 3, 1.5  # so few timings overrule the order given only by this factor
FAILING = 0.05  # a setting that fails on more of the requests is no tier
SURE = 1.64  # standard errors: one side of a 90% interval
SAME_COST = 1.03


def order_axes(trials: Trials, axes: Sequence[Sequence[Any]]) -> list[list[int]]:
    """Each axis's places, cheapest first. Also sets the reference: the dearest setting that works."""
    orders = [list(range(len(values))) for values in axes]
    working = next((each for each in _from_the_top(orders) if trials.rough_ms(each, ROUGH_REQUESTS) >= 0), None)
    if working is None:
        raise InputError(f"the function fails at every setting: {trials.error_of(tuple(each[-1] for each in orders))}")
    for axis, (values, order) in enumerate(zip(axes, orders, strict=True)):
        if numeric := all(map(is_number, values)):
            order.sort(key=values.__getitem__)
        places = [order[0], order[-1]] if numeric else order[: 2 * LEVELS]
        times_ms = {place: trials.rough_ms(_moved(working, axis, place), ROUGH_REQUESTS) for place in places}
        if numeric and times_ms[order[0]] > DEARER * times_ms[order[-1]]:
            order.reverse()
        for place in () if numeric else places:
            if times_ms[place] > DEARER * times_ms.get(order[-1], math.inf):
                order.append(order.pop(order.index(place)))
    trials.reference = next(
        (each for each in _from_the_top(orders) if trials.rough_ms(each, ROUGH_REQUESTS) >= 0), working
    )
    return orders


def finalists(trials: Trials, orders: list[list[int]], requests: int) -> list[Setting]:
    """All of a small grid. A large one is descended from the top, and then searched around its best settings."""
    if math.prod(map(len, orders)) <= ENUMERATED:
        return list(product(*orders))
    count, means = min(requests, SEARCH_REQUESTS), dict[Setting, tuple[float, float]]()

    def measure(settings: list[Setting]) -> list[Setting]:
        if new := [each for each in dict.fromkeys(settings) if each not in means][: MOST_SEARCHED - len(means)]:
            table = trials.table(new, count)
            gains = np.where(usable(table), filled(table.gains).mean(axis=0), -np.inf)
            means.update(zip(new, zip(table.costs_ms.mean(axis=0).tolist(), gains.tolist(), strict=True), strict=True))
        return [each for each in settings if each in means]

    coarse = [[order[round(at)] for at in np.linspace(0, len(order) - 1, min(LEVELS, len(order)))] for order in orders]
    here = trials.reference
    measure([here, *(tuple(order[min(step, len(order) - 1)] for order in coarse) for step in range(LEVELS))])
    while lower := measure(_steps_down(here, orders, coarse)):
        cost_ms, gain = means[here]
        here = min(lower, key=lambda each: (gain - means[each][1]) / max(cost_ms - means[each][0], 0.02 * cost_ms))
    while len(means) < MOST_SEARCHED:  # cheapest first, since a step matters most there, and costs least to try
        around = ([each for each in _neighbours(setting, orders) if each not in means] for setting in thinned(means))
        if not measure(next(filter(None, around), [])):
            break
    return list(dict.fromkeys([*thinned(means), trials.reference]))


def worth_having(table: Table) -> list[int]:
    """The columns, cheapest first, that earn more than the last one kept by more than chance."""
    gains, costs_ms, kept = filled(table.gains), table.costs_ms.mean(axis=0), list[int]()
    for column in (each for each in np.argsort(costs_ms).tolist() if usable(table)[each]):
        lifts = gains[:, column] - gains[:, kept[-1]] if kept else np.ones(1)
        if lifts.mean() > SURE * lifts.std() / math.sqrt(len(lifts)) + 1e-12:
            kept = [*(each for each in kept if SAME_COST * costs_ms[each] < costs_ms[column]), column]
    return kept


def usable(table: Table) -> Any:
    return np.isnan(table.gains).mean(axis=0) <= FAILING


def filled(gains: Floats) -> Floats:
    """A failure earns nothing, or the least of any result if scores can be negative."""
    return np.nan_to_num(gains, nan=float(np.min(gains, initial=0.0, where=~np.isnan(gains))))


def _from_the_top(orders: list[list[int]]) -> list[Setting]:
    """The dearest settings, nearest to the top first, and then the cheapest."""
    steps = [(0,) * len(orders)]
    for each in steps:
        lower = (
            _moved(each, axis, each[axis] + 1) for axis in range(len(orders)) if each[axis] + 1 < len(orders[axis])
        )
        steps += [step for step in lower if step not in steps and len(steps) < ENUMERATED]
    top = [tuple(order[-1 - down] for order, down in zip(orders, each, strict=True)) for each in steps]
    return [*top, tuple(order[0] for order in orders)]


def _steps_down(setting: Setting, orders: list[list[int]], coarse: list[list[int]]) -> list[Setting]:
    lower = [
        [at for at in levels if order.index(at) < order.index(own)]
        for own, order, levels in zip(setting, orders, coarse, strict=True)
    ]
    return [_moved(setting, axis, places[-1]) for axis, places in enumerate(lower) if places]


def _neighbours(setting: Setting, orders: list[list[int]]) -> list[Setting]:
    ranks = [order.index(place) for order, place in zip(orders, setting, strict=True)]
    steps = ((axis, rank + step) for axis, rank in enumerate(ranks) for step in (-1, 1))
    return [_moved(setting, axis, orders[axis][rank]) for axis, rank in steps if 0 <= rank < len(orders[axis])]


def thinned(means: Mapping[Key, tuple[float, float]], most: int = FINALISTS) -> list[Key]:
    """Of settings with these costs and gains, those that no cheaper one matches. Past `most`, the least missed go."""
    front, best = list[Key](), -math.inf
    for setting in sorted(means, key=means.__getitem__):
        if means[setting][1] > best:
            front, best = [*front, setting], means[setting][1]
    while len(front) > most:
        cost_ms, gains = np.array([means[each] for each in front]).T
        front.pop(1 + int(np.argmin(np.diff(gains[:-1]) * np.diff(np.log(cost_ms[1:] + 1e-9)))))
    return front


def _moved(setting: Setting, axis: int, place: int) -> Setting:
    return (*setting[:axis], place, *setting[axis + 1 :])
