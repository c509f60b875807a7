"""From a bucket of text to shuffled rows' keys: the reader's own tokeniser beside Arrow's and DuckDB's."""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from benchmarks.training import logs
from tidewise.contracts.spec import Cells, Feature, Rows, Spec
from tidewise.data.stream.log import BLOCK_ROWS, Log
from tidewise.data.stream.parsing import NO_SPARSE
from tidewise.features.transform import Transform

STEP, REPEATS = 6144, 5  # the rows that the loader parses at a time


def own(path, names):
    blocks = list(filter(None, Log(path, names).blocks()))
    return lambda rows: blocks[0].cells(rows, names)


def of_table(table):
    """With no copy of any cell: the spans of all rows are worked out once, and a step only picks its own."""
    joined = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    offsets = np.frombuffer(joined.buffers()[1], np.int32, len(joined) + 1).astype(np.int64)
    starts, ends = (each.reshape(table.num_columns, -1).T.copy() for each in (offsets[:-1], offsets[1:]))
    data = np.frombuffer(joined.buffers()[2], np.uint8).copy()
    return lambda rows: Cells(data, starts.take(rows, 0), ends.take(rows, 0))


def arrow(path, names):
    kinds = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names, check_utf8=False)
    return of_table(csv.read_csv(path, csv.ReadOptions(use_threads=False), convert_options=kinds))


def duck(path, names, connection=duckdb.connect(config={"threads": 1})):  # noqa: B008
    columns = dict.fromkeys(["click", *names], "varchar")
    query = f"select {', '.join(names)} from read_csv(?, columns = ?, header = true, auto_detect = false)"
    return of_table(connection.execute(query, [str(path), columns]).to_arrow_table())


def microseconds(reader, path, spec, workers):
    """CPU time of all the workers for each row, and a checksum of the keys."""
    transform, own_rows = Transform(spec), np.random.default_rng(0).permutation(BLOCK_ROWS)[::workers]
    times_s = []
    for _ in range(REPEATS):
        start_s, total = time.process_time(), 0
        cells = reader(path, spec.columns)
        for first in range(0, len(own_rows), STEP):
            rows = own_rows[first : first + STEP]
            total ^= int(transform(Rows(cells(rows), np.zeros((len(rows), 0)), NO_SPARSE, rows)).keys.sum())
        times_s.append(time.process_time() - start_s)
    return 1e6 * min(times_s) * workers / BLOCK_ROWS, total


def main():
    table = logs.clicks(BLOCK_ROWS)
    spec = Spec(features=tuple(Feature(name=name, kind="id") for name in table.column_names[1:]))
    with TemporaryDirectory() as scratch:
        path = logs.write_csv(table, Path(scratch, "log.csv"))
        for workers in (1, 2, 8):
            found = {reader.__name__: microseconds(reader, path, spec, workers) for reader in (own, arrow, duck)}
            assert len({total for _, total in found.values()}) == 1
            print(f"{workers} worker(s):", ", ".join(f"{name} {each:.2f} us" for name, (each, _) in found.items()))
        parquet.write_table(table, Path(scratch, "log.parquet"))
        Path(scratch, "log.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
        lines = (f"{row.pop('click')} " + " ".join(f"|{n} {c}" for n, c in row.items()) for row in table.to_pylist())
        Path(scratch, "log.vw").write_text("\n".join(lines))
        for name in ("log.parquet", "log.jsonl", "log.vw"):
            print(f"{name}: {microseconds(own, Path(scratch, name), spec, 1)[0]:.1f} us")


if __name__ == "__main__":
    main()
