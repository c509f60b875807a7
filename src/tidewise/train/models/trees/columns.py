"""From tokens to the columns that trees split on, by way of a table of embeddings like any other model's.

So serving needs nothing new, and the trees see the same float32 numbers there as in training.

- A number's key has the row (1, 0), which gives the number itself. Its empty key has NaN.
- Any other key has its lift (how far its rows' labels lie above the mean) and how common it is.
- The commonest indices of a sparse, weighted or vector feature get a column each.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tidewise._compiled import kernel
from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import Spec
from tidewise.contracts.target import Targets
from tidewise.data.stream.blocks import RequestBlock
from tidewise.data.stream.parsing import Parser
from tidewise.features import index
from tidewise.features.pooling import pool
from tidewise.features.transform import Transform
from tidewise.train.distributed.group import Group
from tidewise.train.learner import Batch

FOLDS = 5  # a rare key's lift comes from the other folds, or the trees would read a row's own label in it
SMOOTHING = 20.0  # rows of average luck that every key is credited with
COMMON_ROWS = 50  # from here a key has one lift in all folds, and a count unlike any other's, so trees can pick it out
OWN_COLUMNS = 16  # in each field of a sparse feature
DENSE_COLUMNS = 256  # with more, a sparse feature's matrix is compressed
POOLED_BYTES = 2**22


class Piece(NamedTuple):
    """A batch in under half its memory."""

    starts: Array
    fields: Array
    weights: Array
    places: Array
    keys: Array
    targets: Targets

    @property
    def labels(self) -> Array:
        return self.targets.labels

    @classmethod
    def of(cls, batch: Batch) -> "Piece":
        tokens, places = batch.tokens, batch.places.astype(np.int32)
        small = tokens.fields.astype(np.uint16 if tokens.fields.max(initial=0) < 2**16 else np.int32)
        return cls(tokens.starts, small, tokens.weights.copy(), places, batch.keys.copy(), batch.targets)


class Columns:
    """Worked out from the pieces of all the group's workers. Piece n belongs to fold n % FOLDS."""

    def __init__(self, spec: Spec, pieces: Sequence[Piece], group: Group) -> None:
        weights = [np.ones_like(p.labels) if p.targets.weights is None else p.targets.weights for p in pieces]
        weighted = sum(float(np.dot(p.labels.astype(float), own)) for p, own in zip(pieces, weights, strict=True))
        total, weight = group.sum(weighted, sum(float(own.sum()) for own in weights))
        leads = (own * (p.labels.astype(float) - total / weight) for p, own in zip(pieces, weights, strict=True))
        tallies = (
            (piece.keys, *_tally(piece.starts, piece.fields, piece.places, len(piece.keys), own, number % FOLDS))
            for number, (piece, own) in enumerate(zip(pieces, leads, strict=True))
        )
        self.keys, fields, self._tallies = _merged(group.gather(_merged(tallies)))
        self._totals, self._fields = self._tallies.sum(1), spec.fields
        kinds = np.array([feature.kind for feature in spec.features for _ in range(feature.fields)])
        counts, sparse = self._totals[:, 0], np.isin(kinds, ("sparse", "weighted", "vector"))[fields]
        ranks = _ranks(fields[sparse], counts[sparse], self.keys[sparse])
        owners, ranks = np.flatnonzero(sparse)[ranks < OWN_COLUMNS], ranks[ranks < OWN_COLUMNS]
        self._lifted = ~np.isin(kinds, ("number", "constant"))[fields]
        self._lifted[owners] = False

        self.rows = np.zeros((len(self.keys), 2 + ranks.max(initial=0)), np.float32)
        self.rows[:, 0] = self._lifted * self._lifts(self._totals)
        nudge = (counts >= COMMON_ROWS) * index.shard_of(self.keys, 1024) / 1024
        self.rows[:, 1] = (self._lifted & ~sparse) * np.log(counts + nudge)  # a key seen once is like one never seen
        self.rows[owners, 1 + ranks] = 1
        used = np.zeros((spec.fields, self.rows.shape[1]), bool)
        used[kinds == "number", 0] = True
        used[fields[self._lifted], 0] = used[fields[self._lifted & ~sparse], 1] = used[fields[owners], 1 + ranks] = True
        used[np.isin(kinds, ("id", "ids", "history")), :2] = True  # these may share their keys with another field
        self.used = np.flatnonzero(used)
        """Which of a row's fields x dim numbers are columns."""
        self._compressed = "sparse" in kinds and len(self.used) > DENSE_COLUMNS
        self._add_numbers(spec, kinds == "number")
        self._slots = index.index_of(self.keys)

    def matrix(self, pieces: list[Piece], learned: bool) -> Any:
        """It empties `pieces` as it goes, for their memory's sake. Unless they are `learned`, it is serving's input."""
        count = sum(len(piece.labels) for piece in pieces)
        parts = chain.from_iterable(
            self._parts(pieces.pop(0), n % FOLDS if learned else None) for n in range(len(pieces))
        )
        if self._compressed:
            from scipy import sparse  # type: ignore[import-untyped, unused-ignore]

            return sparse.vstack([sparse.csr_matrix(part) for part in parts], "csr")
        matrix, at = np.empty((count, len(self.used)), np.float32), 0
        for part in parts:
            matrix[at : at + len(part)], at = part, at + len(part)
        return matrix

    def _parts(self, piece: Piece, fold: int | None) -> Iterator[Array]:
        found = index.find(self._slots, piece.keys)
        rows = np.where((found >= 0)[:, None], self.rows[found], np.float32(0))
        if fold is not None:
            lifted = np.flatnonzero(self._lifted[found] & (self._totals[found, 0] < COMMON_ROWS))
            rows[lifted, 0] = self._lifts(self._totals[found[lifted]] - self._tallies[found[lifted], fold])
        step = max(POOLED_BYTES // (4 * self._fields * rows.shape[1]), 1)
        for first in range(0, len(piece.labels), step):
            starts = piece.starts[first : first + step + 1]
            pooled = np.zeros((len(starts) - 1, self._fields, rows.shape[1]), np.float32)
            pool(starts, piece.fields, piece.weights, piece.places, rows, pooled)
            yield pooled.reshape(len(pooled), -1).take(self.used, axis=1)

    def _lifts(self, tallies: Array) -> Array:
        lifts: Array = tallies[:, 1] / (tallies[:, 0] + SMOOTHING)
        return lifts

    def _add_numbers(self, spec: Spec, numeric: Array) -> None:
        """Both keys of each number, whether or not training saw them."""
        rows = Parser(spec, labelled=False)(RequestBlock.of([{}, {}]), np.arange(2))
        rows.numbers[0] = 1
        tokens = Transform(spec)(rows)
        filled, empty = (each.keys[numeric[each.fields]] for each in (tokens.between(0, 1), tokens.between(1, 2)))
        self.keys, places = index.distinct(np.concatenate([self.keys, filled, empty]))
        self.rows = np.pad(self.rows, ((0, len(self.keys) - len(self.rows)), (0, 0)))
        self.rows[places[len(places) - 2 * len(filled) :], 0] = np.repeat([1, np.nan], len(filled))


def _merged(parts: Iterable[tuple[Array, Array, Array]]) -> tuple[Array, Array, Array]:
    """Of parts that each have different keys, with their fields and tallies."""
    keys, fields, tallies, waiting = np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, FOLDS, 2)), []
    for part in chain(parts, [None]):
        waiting += [part] if part else []
        if part is None or sum(len(each[0]) for each in waiting) > len(keys):
            waiting.insert(0, (keys, fields, tallies))
            keys, places = index.distinct(np.concatenate([each[0] for each in waiting]))
            fields, tallies = np.zeros(len(keys), np.int64), np.zeros((len(keys), FOLDS, 2))
            for _, own_fields, own_tallies in waiting:
                own, places = places[: len(own_fields)], places[len(own_fields) :]
                fields[own] = own_fields
                tallies[own] += own_tallies
            waiting = []
    return keys, fields, tallies


def _ranks(fields: Array, counts: Array, keys: Array) -> Array:
    """How many keys of the same field are commoner."""
    order, ranks = np.lexsort((keys, -counts, fields)), np.zeros(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - fields[order].searchsorted(fields[order])
    return ranks


@kernel
def _tally(starts: Array, fields: Array, places: Array, keys: int, leads: Array, fold: int) -> tuple[Array, Array]:
    """Each key's field; and by fold, its rows and how far their labels lie above the mean in all."""
    own, tallies = np.zeros(keys, np.int64), np.zeros((keys, FOLDS, 2))
    for row in range(len(leads)):
        for at in range(starts[row], starts[row + 1]):
            own[places[at]] = fields[at]
            tallies[places[at], fold, 0] += 1
            tallies[places[at], fold, 1] += leads[row]
    return own, tallies
