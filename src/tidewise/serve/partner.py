"""Scoring a split model: the publisher's vectors, joined to the advertiser's rows by ID."""

from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.model import Bundle
from tidewise.contracts.spec import Cells, Rows
from tidewise.data.stream.blocks import Block
from tidewise.data.stream.log import Log
from tidewise.data.stream.parsing import Chunk
from tidewise.data.writing import APOSTROPHE, FORMULA_STARTS
from tidewise.features import index
from tidewise.features.ids import id_keys

ID = "id"


class Partner:
    """A file that the publisher's `predict` wrote, in memory."""

    def __init__(self, path: Path, bundle: Bundle) -> None:
        if not bundle.takes_partner:
            raise InputError("--partner is for the advertiser's half of a model from `tidewise federate vertical`")
        self._column, names = str(bundle.joined_by).casefold(), list(bundle.partner_columns)
        self._places = [bundle.spec.sources("number", "buckets").index(name) for name in names]
        keys, vectors = [np.zeros(0, np.int64)], []
        for block in filter(None, Log(path, [ID, *names]).blocks()):
            chunk = Chunk(block, np.arange(len(block)), [ID, *names])
            keys.append(_keys(chunk.cells))
            vectors.append(chunk.numbers(names))
        self._slots = index.index_of(np.concatenate(keys))
        self._vectors = np.concatenate([*vectors, np.full((1, len(names)), np.nan)])  # the last is for an unknown ID
        self.matched = 0

    def fill(self, block: Block, chosen: Array, rows: Rows) -> None:
        found = index.find(self._slots, _keys(block.cells(chosen, [self._column])))
        rows.numbers[:, self._places] = self._vectors[found]
        self.matched += int((found >= 0).sum())


def _keys(cells: Cells) -> Array:
    """Of the first column, without the apostrophe that keeps an ID from being a formula."""
    data, starts, ends = np.append(cells.data, [0, 0]).astype(np.uint8), cells.starts[:, 0], cells.ends[:, 0].copy()
    guarded = (
        (ends - starts > 1)
        & (data[starts] == ord(APOSTROPHE))
        & np.isin(data[starts + 1], list(FORMULA_STARTS.encode()))
    )
    return id_keys(data, starts + guarded, ends)
