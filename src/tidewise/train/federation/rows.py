"""One party's side of a split model: its rows as tokens in memory, and a table that can go back to its best pass."""

from collections.abc import Sequence

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import Feature, Label, Spec
from tidewise.features.hashing import EMPTY
from tidewise.features.ids import id_keys
from tidewise.features.transform import Transform
from tidewise.tables.blocks import Block
from tidewise.tables.parsing import Parser
from tidewise.train.inference import infer_spec
from tidewise.train.loader import batch_of
from tidewise.train.models import Batch, Learner
from tidewise.train.stepping import joined, taken
from tidewise.train.table import Table

CUT = 4  # the numbers that the publisher gives for a row
PARTNER_COLUMNS = tuple(f"partner_{place}" for place in range(CUT))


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
    def __init__(self, blocks: Sequence[Block], spec: Spec, table: Table, learner: Learner) -> None:
        parser, transform = Parser(spec), Transform(spec)
        parsed = ((transform(rows), rows.labels) for block in blocks for rows in [parser(block, np.arange(len(block)))])
        tokens, labels = zip(*parsed, strict=True)
        self.tokens, self.labels, self.table, self.learner = joined(tokens), np.concatenate(labels), table, learner

    def batch(self, rows: Array) -> Batch:
        return batch_of(taken(self.tokens, rows), self.labels[rows])

    def keep(self) -> None:
        keys = self.table.ids()
        self._kept = keys, self.table.peek(keys), {name: each.copy() for name, each in self.learner.state().items()}

    def kept(self) -> tuple[Array, Array, bytes]:
        """Keys, rows and the graph."""
        keys, rows, state = self._kept
        self.learner.restore(state)
        return keys, rows, self.learner.graph()
