"""Ridge regression on encoded features, by conjugate gradients, with NumPy alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from tidewise.allocate.problem import Floats, Ints
from tidewise.contracts.curves import Term
from tidewise.curves.encoding import Encoder, category_of, number_of, text_of, words

KNOTS = np.array([0, 0.02, 0.1, 0.25, 0.4, 0.6, 0.75, 0.9, 0.98, 0.998])  # quantiles; a heavy tail needs the last two
NUMERIC, FEW_NUMBERS = 0.95, 64  # of its cells; with no more different ones it may be a code, and each is a knot
MOST_KEYS, LEAST_COUNT = 20_000, 2  # categories or words of one feature, and the requests that each must be in
TEXT_WORDS, TEXT_DISTINCT = 3, 0.2  # a text has so many words on average, and this share of its cells differ
FINE = 0.01  # a step that would explain less than this share of one request's variance is not taken
DENSE_CELLS = 30_000_000
ITERATIONS, TOLERANCE = 50, 0.02


def term_of(name: str, cells: Sequence[Any]) -> Term | None:
    """Whether a feature is a number, a category or a text goes by its cells. None if they never differ."""
    numbers = [number for cell in cells if (number := number_of(cell)) == number and not isinstance(cell, bool)]
    texts = [text for cell in cells if (text := text_of(cell))]
    if (distinct := len(set(texts))) < 2:
        return None
    if len(numbers) >= NUMERIC * len(texts):
        return Term(name=name, kind="number", knots=_knots(numbers))
    if distinct > TEXT_DISTINCT * len(texts) and np.mean([len(text.split()) for text in texts]) >= TEXT_WORDS:
        counts = _common(Counter(chain.from_iterable(map(words, texts))))
        idf = tuple(round(1 + math.log(len(texts) / count), 3) for count in counts.values())
        return Term(name=name, kind="text", knots=_knots(list(map(len, texts))), keys=tuple(counts), idf=idf)
    keys = tuple(_common(Counter(map(category_of, texts))))
    return Term(name=name, kind="category", keys=keys) if keys else None


def _knots(numbers: Sequence[float]) -> tuple[float, ...]:
    distinct = np.unique(numbers)
    knots = distinct if len(distinct) <= FEW_NUMBERS else np.unique(np.quantile(numbers, KNOTS, method="nearest"))
    return tuple(knots.tolist())


def _common(counts: Counter[str]) -> dict[str, int]:
    ranked = sorted(counts.items(), key=lambda each: (-each[1], each[0]))[:MOST_KEYS]
    return {key: count for key, count in ranked if count >= LEAST_COUNT}


class Design:
    """The requests' rows. Coefficients become a model's weights in two steps, which the fit takes into account.

    A number's coefficients are the steps from knot to knot, so the penalty keeps its effect smooth. And each
    feature's mean effect is taken out of it, so that leaving it out gives the average.
    """

    def __init__(self, terms: Sequence[Term], requests: Sequence[Mapping[Any, Any]]) -> None:
        encode = Encoder(terms)
        columns, entries = zip(*map(encode, requests), strict=True)
        self.height, self.width = len(requests), encode.starts[-1]
        self._rows = np.arange(self.height).repeat(list(map(len, columns)))
        self._columns = np.fromiter(chain.from_iterable(columns), np.intp)
        self._entries = np.fromiter(chain.from_iterable(entries), float)
        self._row_starts, order = np.flatnonzero(self._columns == 0), np.argsort(self._columns, kind="stable")
        self._used, column_starts = np.unique(self._columns[order], return_index=True)
        self._by_column = self._rows[order], self._entries[order], column_starts
        self._dense = None
        if self.height * self.width <= min(DENSE_CELLS, 30 * len(self._entries)):
            self._dense = np.zeros((self.height, self.width))
            self._dense[self._rows, self._columns] = self._entries
        sums = np.bincount(self._columns, self._entries, self.width)
        self._blocks = []  # a term's columns; its knots; those that add up to 1 where it is known; its mean row there
        for term, (start, end) in zip(terms, pairwise(encode.starts), strict=True):
            knots = slice(start, start + len(term.knots))
            unit = knots if term.knots else slice(start, end)
            self._blocks.append((slice(start, end), knots, unit, sums[start:end] / sums[unit].sum()))

    def weights(self, coefficients: Floats) -> Floats:
        """Both are (columns, outputs)."""
        weights = coefficients.copy()
        for block, knots, unit, mean in self._blocks:
            weights[knots] = weights[knots].cumsum(axis=0)
            weights[unit] -= mean @ weights[block]
        return weights

    def averaged(self, logs: Floats) -> Floats:
        """Shift weights on a logarithm, so that a feature that is left out gives the mean and not the geometric one."""
        logs = logs.copy()
        for block, _, unit, _ in self._blocks:
            own = (self._columns >= block.start) & (self._columns < block.stop)
            effects = np.bincount(self._rows[own], self._entries[own] * logs[self._columns[own]])
            shift = np.log(np.exp(effects[np.unique(self._rows[own])]).mean())
            logs[unit] -= shift
            logs[0] += shift
        return logs

    def predict(self, coefficients: Floats) -> Floats:
        weights = self.weights(coefficients)
        if self._dense is not None:
            return self._dense @ weights
        return _products(weights, self._columns, self._entries, self._row_starts)

    def fit(self, targets: Floats, weights: Floats, penalty: float, start: Floats | None = None) -> Floats:
        """Weighted least squares, for each column of `targets` by itself. The intercept has no penalty."""
        ridge = np.full((self.width, 1), penalty)
        ridge[0] = 1e-9
        found = np.zeros((self.width, targets.shape[1])) if start is None else start.copy()
        diagonal = np.bincount(self._columns, self._entries**2 * weights.mean(axis=1)[self._rows], self.width)
        for _, knots, _, _ in self._blocks:
            diagonal[knots] = diagonal[knots].sum() / 4
        scale = 1 / (diagonal[:, None] + ridge)
        residual = self._gradient(weights * (targets - self.predict(found))) - ridge * found
        direction = scale * residual
        size = (residual * direction).sum(axis=0)
        total = np.maximum(weights.sum(axis=0), 1e-300)
        spread = (weights * (targets - (weights * targets).sum(axis=0) / total) ** 2).sum(axis=0)
        enough = TOLERANCE**2 * np.minimum(size, spread) + (
            FINE * spread / self.height + 1e-20 * (weights * targets**2).sum(axis=0)
        )
        for _ in range(ITERATIONS):
            if (size <= enough).all():
                break
            moved = self._gradient(weights * self.predict(direction)) + ridge * direction
            step = size / np.maximum((direction * moved).sum(axis=0), 1e-300)
            found, residual = found + step * direction, residual - step * moved
            before, size = size, (scale * residual**2).sum(axis=0)
            direction = scale * residual + size / np.maximum(before, 1e-300) * direction
        return found

    def _gradient(self, errors: Floats) -> Floats:
        """The transpose of `predict`."""
        if self._dense is not None:
            sums: Floats = self._dense.T @ errors
        else:
            sums = np.zeros((self.width, errors.shape[1]))
            sums[self._used] = _products(errors, *self._by_column)
        for block, knots, unit, mean in self._blocks:
            sums[block] -= np.outer(mean, sums[unit].sum(axis=0))
            sums[knots] = sums[knots][::-1].cumsum(axis=0)[::-1]
        return sums


def _products(vectors: Floats, places: Ints, entries: Floats, starts: Ints) -> Floats:
    """A sparse matrix, given by rows of which none is empty, times each column of `vectors`."""
    products = []
    for vector in np.ascontiguousarray(vectors.T):
        terms = vector.take(places)
        terms *= entries
        products.append(np.add.reduceat(terms, starts))
    return np.stack(products, axis=1)
