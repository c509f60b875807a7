"""Learning each request's value and cost at each tier from its features, and judging that on held-out requests.

Each is a level times a shape. The level is a Poisson regression, since features tend to multiply what a request is
worth. The shape is a ridge regression for each tier. Penalties are chosen by cross-validation.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.curves import Evidence
from tidewise.allocate.problem import Floats
from tidewise.contracts.curves import MAX_FEATURES, FeatureModel
from tidewise.curves.reading import MOST_LOG_LEVEL
from tidewise.curves.regression import Design, term_of

FOLDS, LEAST_REQUESTS, MOST_REQUESTS = 4, 20, 200_000  # more than the last are sampled
PENALTIES = (1e9, 3000.0, 300.0, 80.0, 20.0, 5.0, 1.0, 0.2)
NEWTON_STEPS, SETTLED = 6, 0.15  # after a step so small in the log, the next would be far smaller
SURE = 1.64  # standard errors: one side of a 90% interval


@dataclass(frozen=True)
class Learned:
    model: FeatureModel | None  # None if it earns no more than one shared curve
    gain: float  # over that curve at equal cost, on held-out requests, as a share of the best tier's value
    margin: float  # 95%
    values: Floats  # (requests, tiers), as the model predicts them for those that it learned from
    costs: Floats

    def __str__(self) -> str:
        found = f"{self.gain:+.1%} of the best tier's value, give or take {self.margin:.1%}"
        ending = "" if self.model else " That may be chance, so all requests get the shared curve."
        return f"On held-out requests and at equal cost, features gain {found}, over one shared curve.{ending}"


class Fitted(NamedTuple):
    coefficients: Floats
    held_out: Floats  # each request's prediction by the folds that it is not in


def learn(evidence: Evidence, features: Sequence[Mapping[Any, Any]]) -> Learned:
    """`features` has an entry for each request."""
    shape = len(features), int(evidence.tiers.max()) + 1
    cells, kept = evidence.requests * shape[1] + evidence.tiers, np.random.default_rng(0).permutation(shape[0])
    kept = kept[:MOST_REQUESTS]

    def table(numbers: Floats) -> Floats:
        return np.bincount(cells, evidence.weights * numbers, math.prod(shape)).reshape(shape)[kept].astype(float)

    weights = table(np.ones(len(cells)))
    values, costs = (table(each) / np.maximum(weights, 1e-300) for each in (evidence.values, evidence.costs))
    weights /= np.maximum(weights.mean(axis=0), 1e-300)
    rows = [{str(name).strip().casefold(): cell for name, cell in features[each].items()} for each in kept.tolist()]
    if len(names := sorted({name for row in rows for name in row})) > MAX_FEATURES:
        raise InputError(f"the requests have {len(names):,} features; the limit is {MAX_FEATURES}")
    terms = list(filter(None, (term_of(name, [row.get(name) for row in rows]) for name in names)))
    if not terms or len(rows) < LEAST_REQUESTS:
        return Learned(None, 0.0, 0.0, values, costs)

    design = Design(terms, rows)
    worth, size = (_level_times_shape(design, each, weights, evidence.paired) for each in (values, costs))
    # Where a request was seen at one tier only, this is a doubly robust estimate of all of them.
    earned, spent = (fit.held_out + weights * (seen - fit.held_out) for fit, seen in ((worth, values), (size, costs)))
    risen, expected_costs = np.maximum.accumulate(worth.held_out, axis=1), np.maximum(size.held_out, 0)
    dips = _at(earned, _choose(worth.held_out)) - _at(earned, _choose(risen))
    rising = bool(dips.mean() <= SURE * _error(dips))
    gain, error = _gain(risen if rising else worth.held_out, expected_costs, earned, spent)

    matrix = design.weights(np.hstack([worth.coefficients, size.coefficients]))
    for level in (0, 1 + shape[1]):
        matrix[:, level] = design.averaged(matrix[:, level])
    rounded = tuple(tuple(float(f"{each:.5g}") for each in row) for row in matrix.tolist())
    model = FeatureModel(terms=tuple(terms), weights=rounded, rising=rising) if gain > SURE * error else None
    best = float(np.abs(earned.mean(axis=0)).max()) or 1.0
    return Learned(model, gain / best, 1.96 * error / best, risen if rising else worth.held_out, expected_costs)


def _level_times_shape(design: Design, seen: Floats, weights: Floats, paired: bool) -> Fitted:
    usual = np.average(np.abs(seen), axis=0, weights=weights + 1e-300)
    exposures = ((weights > 0) @ usual)[:, None] + 1e-300
    totals = np.abs(seen).sum(axis=1, keepdims=True) / exposures.mean()
    exposures /= exposures.mean()

    def levels(logs: Floats) -> Floats:
        return np.asarray(np.exp(logs.clip(-MOST_LOG_LEVEL, MOST_LOG_LEVEL)))

    def fit_level(used: Floats, penalty: float, found: Floats | None) -> Floats:
        found, before = np.zeros((design.width, 1)) if found is None else found, None
        for _ in range(NEWTON_STEPS if totals.any() else 0):
            expected = exposures * levels(logs := design.predict(found))
            if before is not None and np.sqrt(np.mean((logs - before) ** 2)) < SETTLED:
                break
            before = logs
            found = design.fit(logs + totals / np.maximum(expected, 1e-12) - 1, used * expected, penalty, found)
        return found

    def deviance(logs: Floats) -> float:
        return float((exposures * levels(logs) - totals * np.log(levels(logs))).sum())

    level, fold_logs = _cross_validate(design, fit_level, deviance)

    def fit_shape(used: Floats, penalty: float, found: Floats | None) -> Floats:
        own = levels(fold_logs[used.tobytes()])
        return design.fit(seen / own, used * weights * own / own.mean(), penalty, found)

    def squares(shapes: Floats) -> float:
        errors = seen - levels(level.held_out) * shapes
        if paired:  # only the differences between tiers decide anything
            errors -= errors.mean(axis=1, keepdims=True)
        return float((weights * errors**2).sum())

    shape, _ = _cross_validate(design, fit_shape, squares)
    return Fitted(np.hstack([level.coefficients, shape.coefficients]), levels(level.held_out) * shape.held_out)


def _cross_validate(
    design: Design, fit: Callable[[Floats, float, Floats | None], Floats], loss: Callable[[Floats], float]
) -> tuple[Fitted, dict[bytes, Floats]]:
    """Lower the penalty for as long as that helps. `fit` takes a 1 for each request that it may use.

    Also returns, by those ones, what each fit predicts for all requests.
    """
    folds = np.arange(design.height) % FOLDS
    uses = [(folds != fold)[:, None].astype(float) for fold in range(FOLDS)]
    found: Sequence[Floats | None] = [None] * FOLDS
    tried = []
    for penalty in PENALTIES:
        found = fitted = [fit(used, penalty, start) for used, start in zip(uses, found, strict=True)]
        predictions = list(map(design.predict, fitted))
        held_out = np.stack(predictions)[folds, np.arange(design.height)]
        tried.append((loss(held_out), penalty, fitted[0], predictions, held_out))
        if len(tried) > 2 and tried[-1][0] >= tried[-2][0]:
            break
    _, penalty, start, predictions, held_out = min(tried, key=lambda each: each[0])
    whole = fit(every := np.ones((design.height, 1)), penalty, start)
    by_use = dict(zip((each.tobytes() for each in (*uses, every)), [*predictions, design.predict(whole)], strict=True))
    return Fitted(whole, held_out), by_use


def _gain(values: Floats, costs: Floats, earned: Floats, spent: Floats) -> tuple[float, float]:
    """What choosing by these predictions earns beyond a mix of fixed tiers that spends as much, and its error.

    It is the mean over three prices, at which a quarter, a half and three quarters would pay for their best tier.
    """
    best = _choose(values)
    lifts, extras = _at(values, best) - values[:, 0], _at(costs, best) - costs[:, 0]
    paying = (lifts > 0) & (extras > 0)
    prices = np.quantile(lifts[paying] / extras[paying], [0.25, 0.5, 0.75]) if paying.any() else np.zeros(1)
    fixed_values, fixed_costs, gains, surpluses = earned.mean(axis=0), spent.mean(axis=0), [], []
    slopes = np.subtract.outer(fixed_values, fixed_values) / (np.subtract.outer(fixed_costs, fixed_costs) + 1e-300)
    duals = np.append(slopes[(slopes > 0) & (slopes < 1e100)], 0.0)[:, None]
    for price in prices:
        chosen = _choose(values - price * costs)
        budget = max(float(_at(spent, chosen).mean()), fixed_costs.min())
        mixed = (fixed_values - duals * (fixed_costs - budget)).max(axis=1).min()  # by the Lagrange dual
        gains.append(_at(earned, chosen).mean() - mixed)
        surplus = earned - price * spent
        surpluses.append(_at(surplus, chosen) - surplus[:, surplus.mean(axis=0).argmax()])
    return float(np.mean(gains)), max(_error(np.mean(surpluses, axis=0)), 1e-6 * float(np.abs(fixed_values).max()))


def _choose(surpluses: Floats) -> Any:
    """The dearer on a tie, as the agent does."""
    return surpluses.shape[1] - 1 - surpluses[:, ::-1].argmax(axis=1)


def _at(table: Floats, tiers: Any) -> Floats:
    return np.take_along_axis(table, tiers[:, None], axis=1)[:, 0]


def _error(samples: Floats) -> float:
    return float(samples.std()) / math.sqrt(len(samples))
