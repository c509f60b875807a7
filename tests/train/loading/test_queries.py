"""A query's rows stay together: in the rows held out, in a step, and in a worker's share of it."""

from collections import Counter

import numpy as np
import pytest

from tests.train.logs import graded, write
from tidewise.contracts.position import Position
from tidewise.contracts.spec import Feature, Spec
from tidewise.contracts.target import Label
from tidewise.train.distributed.group import Group
from tidewise.train.loading.loader import BatchLoader

SPEC = Spec(label=Label(column="grade", kind="rank"), query="qid", features=(Feature(name="match", kind="number"),))


@pytest.mark.parametrize(("seed", "workers", "block_rows"), [(0, 1, 2**17), (1, 3, 2**17), (2, 2, 300)])
def test_every_query_is_whole_in_one_batch(tmp_path, monkeypatch, seed, workers, block_rows):
    monkeypatch.setattr("tidewise.data.stream.log.BLOCK_ROWS", block_rows)
    rows, data = graded(120, seed), tmp_path / "log"
    data.mkdir()
    order = np.random.default_rng(seed).permutation(len(rows))
    write(data / "a.csv", [rows[at] for at in order[::2]])
    write(data / "b.tsv", [rows[at] for at in order[1::2]], delimiter="\t")
    sizes, keys = [], []
    for rank in range(workers):
        loader = BatchLoader(SPEC, 50, seed, 0.2, Group(rank, workers), scratch=tmp_path / "copy")
        steps, held = list(loader.steps(log := loader.log(data), Position())), loader.validation(log, False)
        for batch in (*held, *(step.batch for step in steps)):
            counts = Counter(batch.targets.queries.tolist())
            assert np.count_nonzero(np.diff(batch.targets.queries)) == max(len(counts) - 1, 0)
            sizes, keys = [*sizes, *counts.values()], [*keys, *counts]
        resumed = list(loader.steps(log, steps[4].position))
        assert [step.batch.targets.queries.tolist() for step in resumed] == [
            step.batch.targets.queries.tolist() for step in steps[5:]
        ]
    assert held and len(set(keys)) == len(keys)
    assert sorted(sizes) == sorted(Counter(row["qid"] for row in rows).values())
