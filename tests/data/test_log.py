import csv
import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tidewise.data.stream import cutting, log
from tidewise.data.stream.blocks import column_text

CELLS = st.text('ab,"\n é', max_size=6)


@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=12),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([0, 1]),
    st.integers(9, 40),
)
def test_cells_and_lines_are_those_that_the_csv_module_wrote(tmp_path_factory, rows, ending, quoting, read_bytes):
    text, lines = io.StringIO(f"n,a,b{ending}", newline=""), []
    text.seek(0, 2)
    for number, row in enumerate(rows):
        lines.append(text.getvalue().count("\n") + 1)
        csv.writer(text, lineterminator=ending, quoting=quoting).writerow([number, *row])
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_bytes(text.getvalue().encode())
    before, (log.BLOCK_ROWS, cutting.READ_BYTES) = (log.BLOCK_ROWS, cutting.READ_BYTES), (5, read_bytes)
    try:
        blocks = list(log.Log(path, ["n", "a", "b"]).blocks())
    finally:
        log.BLOCK_ROWS, cutting.READ_BYTES = before
    found = [column_text(block.cells(np.arange(len(block)), ["a", "b"]), [0, 1]).to_pylist() for block in blocks]
    assert [cell for cells in found for cell in cells] == [cell.strip(" ") for row in rows for cell in row]
    assert [line for block in blocks for line in block.records[:, 2]] == lines


def test_short_and_long_lines_fill_blocks_that_do_not_depend_on_where_reading_began(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "BLOCK_ROWS", 10)
    for name, value in {"BLOCK_BYTES": 300, "READ_BYTES": 64, "MAX_LINE": 64}.items():
        monkeypatch.setattr(cutting, name, value)
    (tmp_path / "log.csv").write_text("y,a\n" + "1,2\n" * 3000 + f"1,{'x' * 47}\n" * 100)
    blocks = list(log.Log(tmp_path / "log.csv", ["y"]).blocks())
    _, resumed = log.Log(tmp_path / "log.csv", ["y"]).unread({"log.csv": blocks[302].end})
    assert sum(map(len, blocks)) == 3100 and [block.end for block in resumed] == [block.end for block in blocks[303:]]
