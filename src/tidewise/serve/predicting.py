"""Scoring a whole log, in order, with bounded memory."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tidewise._errors import InputError
from tidewise.contracts.model import SCORE
from tidewise.contracts.stored import replacing
from tidewise.features.scorer import Scorer
from tidewise.tables.log import Log
from tidewise.tables.parsing import Parser

SCORED_CELLS = 2**17  # at a time


def predict_log(scorer: Scorer, data: Path, out: Path, tower: str | None, on_block: Callable[[float], None]) -> int:
    """A column `score`, or a tower's vectors, with a row for each of the log's. Returns their number."""
    spec, count = scorer.bundle.spec, 0
    if tower and tower not in spec.towers:
        raise InputError(f"--tower is {tower!r}; expected user or item, and a model with two towers")
    needed = {feature.source for feature in spec.features if tower in (None, feature.tower)} & set(spec.columns)
    names = [f"v{place}" for place in range(scorer.bundle.dim)] if tower else [SCORE]
    parser, step = Parser(spec, labelled=False), max(SCORED_CELLS // len(spec.columns), 1)
    with replacing(out) as draft, draft.open("wb") as file:
        file.write(f"{','.join(names)}\n".encode())
        for block in Log(data, spec.columns).blocks():
            source = block.source
            source.optional = set(spec.columns) - needed
            if source.layout.kind == "json" and not needed & set(source.places):
                source.place_of(min(needed))  # some keys may be absent, but all of them is another log
            for first in range(0, len(block), step):
                rows = parser(block, np.arange(first, min(first + step, len(block))))
                values = scorer(scorer.transform(rows), tower or SCORE).reshape(len(rows), -1)
                csv.write_csv(pa.table(list(values.T), names), file, csv.WriteOptions(include_header=False))
            count += len(block)
            on_block(block.done)
        if not count:
            raise InputError(f"{data} has no rows")
    return count
