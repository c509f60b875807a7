"""Fitting value and cost per tier for each group of requests.

A group's curve starts as its own level times the shape that all share, and moves toward what the
group itself showed as far as the evidence outweighs the noise (empirical Bayes).
"""

from dataclasses import dataclass

import numpy as np

from tidewise.allocate.problem import Floats, Ints

SURE = 3.0  # standard errors by which a dearer tier must earn less, to count as worse; many pairs are compared


@dataclass(frozen=True)
class Evidence:
    """One entry per observation of a request at a tier."""

    requests: Ints
    groups: Ints
    tiers: Ints  # cheapest first
    values: Floats
    costs: Floats
    weights: Floats  # one over the chance of being observed; it undoes the agent's taste for valuable requests
    paired: bool  # every request was scored at every tier


@dataclass(frozen=True)
class Fit:
    values: Floats  # (groups, tiers)
    costs: Floats
    overall_values: Floats  # (tiers,)
    overall_costs: Floats
    samples: Floats  # effective, per tier
    errors: Floats  # the standard error of each overall value


def fit_curves(evidence: Evidence) -> Fit:
    overall_values, values, errors = _estimate(evidence, evidence.values, rising=True)
    overall_costs, costs, _ = _estimate(evidence, evidence.costs, rising=False)
    tiers, weights = evidence.tiers, evidence.weights
    samples = np.bincount(tiers, weights) ** 2 / np.bincount(tiers, weights**2)
    return Fit(values, np.maximum(costs, 0), overall_values, overall_costs, samples, errors)


def _estimate(evidence: Evidence, observed: Floats, rising: bool) -> tuple[Floats, Floats, Floats]:
    """The shared shape, each group's curve, and the shape's errors. If `rising`, they fall only on evidence."""
    groups, tiers, weights = evidence.groups, evidence.tiers, evidence.weights
    shape = np.bincount(tiers, weights * observed) / np.bincount(tiers, weights)
    size = int(groups.max()) + 1, len(shape)
    if not shape.any():
        return shape, np.zeros(size), np.zeros(len(shape))
    levels = _levels(evidence, observed, shape)
    if not evidence.paired:
        # Which groups happened to explore a tier is noise. Measure each outcome against its group's level.
        expected = np.bincount(tiers, weights * levels[groups]) / np.bincount(tiers, weights)
        usual = np.average(levels[groups], weights=weights)
        shape = np.divide(shape * usual, expected, out=shape, where=expected > 0)
    errors = _errors(evidence, observed - (1.0 if evidence.paired else levels[groups]) * shape[tiers])
    if rising:
        shape = _pooled(shape, _errors(evidence, observed - shape[tiers], alike=True) if evidence.paired else errors)
    prior = np.outer(levels, shape)
    residuals = observed - prior[groups, tiers]
    if evidence.paired:
        # What a request has in common across its tiers is no noise in the curve's shape.
        requests = evidence.requests
        own = (np.bincount(requests, residuals) / np.bincount(requests))[requests]
        residuals += (np.bincount(groups, own) / np.bincount(groups))[groups] - own

    cells = groups * len(shape) + tiers
    total = np.bincount(cells, weights, prior.size)
    seen = total > 0
    means = np.divide(np.bincount(cells, weights * residuals, prior.size), total, out=np.zeros(prior.size), where=seen)
    samples = np.divide(total**2, np.bincount(cells, weights**2, prior.size), out=np.zeros(prior.size), where=seen)
    scales = np.repeat(np.maximum(levels, 0.1 * levels.mean()), len(shape)) ** 2  # noise grows with the level
    squares = (residuals - means[cells]) ** 2 / scales[cells]
    repeats = len(cells) - int(seen.sum())
    variances = np.zeros(prior.size)
    if repeats:
        trust = np.zeros(prior.size)
        # One huge outcome among a few is no evidence, so a cell's noise is its own where that is more than the usual.
        own = (np.bincount(cells, squares, prior.size) / (np.bincount(cells, None, prior.size) - 1).clip(1))[seen]
        noise = np.maximum(squares.sum() / repeats, 0.0 if evidence.paired else own) / samples[seen]
        trust[seen] = _trust(means[seen] ** 2 / scales[seen], noise)
        variances[seen] = trust[seen] * scales[seen] * noise
    else:  # with no repeats, scores are taken at their word and outcomes are not
        trust = np.full(prior.size, float(evidence.paired))
    curves, variances = prior + (trust * means).reshape(size), variances.reshape(size)
    for tier in range(1, len(shape) if rising else 0):
        expected = curves[:, tier - 1] + np.minimum(prior[:, tier] - prior[:, tier - 1], 0)
        doubtful = expected - curves[:, tier] < SURE * np.sqrt(variances[:, tier] + variances[:, tier - 1])
        curves[:, tier] = np.where(doubtful, np.maximum(curves[:, tier], expected), curves[:, tier])
    return shape, curves, errors


def _errors(evidence: Evidence, residuals: Floats, alike: bool = False) -> Floats:
    """Of each tier's mean. With `alike`, what a request has in common across its tiers is left out."""
    tiers, weights, requests = evidence.tiers, evidence.weights, evidence.requests
    if alike:
        residuals = residuals - (np.bincount(requests, residuals) / np.bincount(requests))[requests]
    # A tier that was seldom tried and never sold looks certain, so its noise is taken to be no less than the others'.
    squares = residuals**2
    own, pooled = np.bincount(tiers, weights**2 * squares), np.bincount(tiers, weights**2) * squares.mean()
    errors: Floats = np.sqrt(own if evidence.paired else np.maximum(own, pooled)) / np.bincount(tiers, weights)
    return errors * (np.sqrt(2) if alike else 1.0)


def _pooled(shape: Floats, errors: Floats) -> Floats:
    """Neighbours that fall by no more than chance get one mean, as in isotonic regression."""
    pools: list[tuple[float, float, int]] = []  # the mean, its variance, and the number of tiers
    for pool in zip(shape.tolist(), (errors**2).tolist(), [1] * len(shape), strict=True):
        while pools and 0 < pools[-1][0] - pool[0] < SURE * (pools[-1][1] + pool[1]) ** 0.5:
            (low, a, m), (high, b, n) = pools.pop(), pool
            pool = (low * b + high * a) / (a + b), a * b / (a + b), m + n
        pools.append(pool)
    return np.repeat([mean for mean, _, _ in pools], [count for _, _, count in pools])


def _levels(evidence: Evidence, observed: Floats, shape: Floats) -> Floats:
    """Each group's multiple of the shared shape. Scores are expectations already; outcomes are shrunk."""
    groups, expected = evidence.groups, np.abs(shape)[evidence.tiers]
    exposure = np.bincount(groups, expected)
    levels = np.divide(np.bincount(groups, np.abs(observed)), exposure, out=np.ones(len(exposure)), where=exposure > 0)
    if evidence.paired:
        return levels
    if len(groups) == len(levels):
        return np.ones(len(levels))
    usual = float(np.abs(observed).sum() / expected.sum())
    # A group with a few empty outcomes looks noiseless, so noise is pooled, in proportion to the level.
    noise = ((np.abs(observed) - levels[groups] * expected) ** 2).sum() / (len(groups) - len(levels))
    variances = noise * np.bincount(groups) / np.maximum(exposure, 1e-150) ** 2
    return usual + (levels - usual) * _trust((levels - usual) ** 2, variances)


def _trust(squares: Floats, variances: Floats) -> Floats:
    """The share of each observed deviation that is signal, given its square and its noise."""
    if not variances.any():
        return np.ones(len(squares))
    precision = 1 / (variances + np.median(variances) + 1e-300)
    signal = max(0.0, float(np.average(squares - variances, weights=precision / precision.max())))
    return np.divide(signal, signal + variances, out=np.ones(len(squares)), where=variances > 0)
