"""One party's side of a split model: its rows in memory, and the passes over them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import Feature
from tidewise.contracts.target import Label
from tidewise.data.stream.blocks import Block
from tidewise.data.stream.log import Log
from tidewise.features import index
from tidewise.features.hashing import EMPTY
from tidewise.features.ids import id_keys
from tidewise.features.pooling import Tokens
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.table import Table, pieces
from tidewise.train.federation.common import MOST_PASSES, PATIENCE, UNJUDGED_PASSES
from tidewise.train.learner import Batch, Learner
from tidewise.train.loading.loader import batch_of
from tidewise.train.loading.stepping import fields_of, row_gradients, taken
from tidewise.train.loop.passes import Passes
from tidewise.train.settings import StreamSettings
from tidewise.train.specs.inference import column_named, infer_spec

CUT = 4  # the numbers that the publisher gives for an ID
PARTNER_COLUMNS = tuple(f"partner_{place}" for place in range(CUT))
SCORED_ROWS = 8192  # at a time


def read_blocks(data: Path, column: str, hints: Sequence[str] = ()) -> tuple[list[Block], str]:
    """Also returns the IDs' column as the file spells it."""
    if not (blocks := list(filter(None, Log(data, [column.strip().casefold(), *hints], partly=True).blocks()))):
        raise InputError(f"{data} has no rows")
    return blocks, column_named(blocks[0], column, (), "--id")


def own_features(block: Block, column: str, label: Label | None) -> tuple[Feature, ...]:
    """Inferred, without the ID."""
    if set(block.source.places) <= {"", column.casefold(), label.column.casefold() if label else ""}:
        return ()
    return tuple(each for each in infer_spec(block, label).features if each.source != column.casefold())


def ids_of(blocks: Sequence[Block], column: str) -> Array:
    parts = []
    for block in blocks:
        cells = block.cells(np.arange(len(block)), [column.casefold()])
        parts.append(id_keys(cells.data, cells.starts[:, 0].copy(), cells.ends[:, 0].copy()))
        for row in np.flatnonzero(parts[-1] == EMPTY)[:1]:
            raise InputError(f"{block.place(row)}: {column} is empty; every row needs an ID")
    return np.concatenate(parts)


class Side:
    def __init__(self, tokens: Tokens, labels: Array, fields: int, settings: StreamSettings, learner: Learner) -> None:
        self._tokens, self._labels, self._fields, self._settings = tokens, labels, fields, settings
        self._learner, self._table = learner, Table(**settings.table())

    def train(self, held: Array, passes: Passes) -> int:
        """Learn the rows that are not `held`, and keep the best pass. Returns its row count."""
        learned, judged, rows_learned = np.flatnonzero(~held), np.flatnonzero(held), 0
        while passes.wants_more(MOST_PASSES if len(judged) else UNJUDGED_PASSES, PATIENCE):
            order = np.random.default_rng([self._settings.seed, passes.course.epochs]).permutation(learned)
            loss = sum(self._learn(order[piece]) for piece in pieces(len(order), self._settings.batch))
            losses = [self._loss(judged[piece]) for piece in pieces(len(judged), SCORED_ROWS)]
            passes.count(len(order), loss / len(order), sum(losses) / len(judged) if losses else None)
            passes.report()
            if passes.best == passes.course.epochs:
                keys, state = self._table.ids(), {name: each.copy() for name, each in self._learner.state().items()}
                self._kept, rows_learned = (keys, self._table.peek(keys), state), passes.course.rows
        self._learner.restore(self._kept[2])
        return rows_learned

    def scores(self, rows: Array) -> Array:
        """Of the best pass."""
        keys, table, _ = self._kept
        slots, parts = index.index_of(keys), []
        for piece in pieces(len(rows), SCORED_ROWS):
            batch = self._batch(rows[piece])
            batch = batch._replace(places=index.find(slots, batch.keys)[batch.places])
            parts.append(self._learner.scores(fields_of(batch, table, self._fields)))
        return np.concatenate(parts)

    def exported(self) -> tuple[bytes, Array, Array]:
        """The best pass's graph, keys and rows."""
        return self._learner.graph(), *self._kept[:2]

    def _batch(self, rows: Array) -> Batch:
        return batch_of(taken(self._tokens, rows), self._labels[rows])

    def _learn(self, rows: Array) -> float:
        batch = self._batch(rows)
        loss, gradient = self._learner.step(
            fields_of(batch, self._table.pull(batch.keys), self._fields), batch, Group()
        )
        self._table.push(batch.keys, row_gradients(batch, gradient))
        return loss

    def _loss(self, rows: Array) -> float:
        batch = self._batch(rows)
        return self._learner.loss(fields_of(batch, self._table.peek(batch.keys), self._fields), batch)
