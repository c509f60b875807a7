"""Making sure that the nodes' file speaks of the nodes that the edges have."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.curves import label
from tidewise.data.inputs.edges import NODES
from tidewise.data.stream.blocks import Block, column_text

COMPARED_ENDS, COMPARED_NODES, COMPARED_COLUMNS = 2000, 100_000, 32


def node_column(nodes: Sequence[Block], edges: Block, ends: Sequence[str]) -> str:
    """The one with a usual name, or else the first, unless another names twice as many of the edges' ends."""
    source = nodes[0].source
    usual = [name for name in (*NODES, ends[-1]) if name in source.places]
    once = [name for name, places in source.places.items() if len(places) == 1]
    columns = list(dict.fromkeys([*usual, *filter(None, once[:COMPARED_COLUMNS])]))
    rows = np.linspace(0, len(edges) - 1, min(len(edges), COMPARED_ENDS), dtype=np.int64)
    wanted = set(map(_plain, column_text(edges.cells(rows, ends), range(len(ends))).to_pylist()))

    def named(column: str) -> int:
        texts = pa.concat_arrays([column_text(block.cells(np.arange(len(block)), [column]), 0) for block in nodes])
        if len(different := texts.unique()) < len(texts) and column != columns[0]:  # a feature, such as a count
            return 0
        return len(wanted.intersection(_plain(text) for text in different.to_pylist()))

    if 2 * (first := named(columns[0])) >= len(wanted):
        return columns[0]
    counts = {column: named(column) for column in columns[1:]}
    return max(counts, key=counts.__getitem__) if max(counts.values(), default=0) > 2 * first else columns[0]


def check_matching(file: Path, column: str, names: pa.Array, described: int, linked: Array) -> None:
    """The first `described` of the nodes are the file's. `linked` says which nodes have an edge."""
    unlinked = names.take(np.flatnonzero(~linked[:described])[:COMPARED_NODES]).to_pylist()
    if not unlinked:
        return
    undescribed = {_plain(name): name for name in names[described:].to_pylist()}
    alike = [name for name in unlinked if _plain(name) in undescribed]
    if alike and 2 * len(alike) >= min(len(unlinked), len(undescribed)):
        found = f"it has {alike[0][:60]!r} where they have {undescribed[_plain(alike[0])][:60]!r}"
        raise InputError(f"the nodes in {file} do not match the edges': {found}; write them alike in both")
    if not linked[:described].any():
        found = f"{column!r} has {unlinked[0][:60]!r}, and the edges have {names[described].as_py()[:60]!r}"
        raise InputError(f"the nodes in {file} do not match the edges': {found}; name the column of their IDs 'node'")


def _plain(name: str) -> str:
    """Without what a spreadsheet or a database changes in an ID."""
    return label(name).lstrip("0").casefold()
