"""A block's records as the rows that a spec asks for. A cell that is at fault is named with its file and line."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.curves import label
from tidewise.contracts.spec import Feature, Rows, Sparse, Spec
from tidewise.contracts.target import MAX_GRADE, Label, Targets, Weight
from tidewise.data.cells import times
from tidewise.data.cells.decimals import plain_numbers
from tidewise.data.cells.numbers import ABSENT, EVIDENCE, file_mark, number
from tidewise.data.cells.vectors import vectors
from tidewise.data.stream.blocks import Block, column_text

LARGEST = float(np.finfo(np.float32).max)
DATE_EVIDENCE = 1000
QID = r"(?:^|\s)qid:(?P<query>\S+)"
RANGES = {
    "number": (-np.inf, np.inf, "a number"),
    "amount": (0, np.inf, "an amount from 0 up; --target number takes any"),
    "rate": (0, 1, "a rate from 0 to 1; --target number takes any"),
    "rank": (0, MAX_GRADE, f"a whole grade from 0 to {MAX_GRADE}"),
}
NO_SPARSE = Sparse(np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0))


def class_of(text: str) -> tuple[float, str]:
    """One value for all spellings of a label, such as `+1` and `1.0`. Numbers sort by size, and before words."""
    with suppress(ValueError):
        if math.isfinite(value := float(label(text).replace("\u2212", "-"))):
            return value, ""
    return math.inf, text.casefold()


class Parser:
    def __init__(self, spec: Spec, labelled: bool = True) -> None:
        self._labels, self._weight = (spec.labels, spec.weight) if labelled else ((), None)
        self.query = spec.query.strip().casefold() if spec.query and labelled else ""
        self._given = [(place, spec.place_of(each.given)) for place, each in enumerate(self._labels) if each.given]
        self.columns = spec.columns + (spec.target_columns if labelled else [])
        self._numbers, self._sparse = spec.sources("number", "buckets"), spec.sources("sparse")
        formats = {each.source: each.format for each in spec.features if each.kind == "time" and each.format}
        self._times = {column: formats.get(column) for column in spec.sources("time")}
        self._vectors = [each for each in spec.features if each.kind == "vector"]
        self._readings = {each.source: each for each in spec.features if each.unit or each.missing}

    def __call__(self, block: Block, rows: Array) -> Rows:
        chunk = Chunk(block, rows, self.columns)
        numbers = np.empty((len(rows), len(self._numbers) + len(self._times)))
        if self._numbers:
            numbers[:, : len(self._numbers)] = chunk.numbers(self._numbers, self._readings, infinite=True)
        for place, (column, layout) in enumerate(self._times.items(), len(self._numbers)):
            numbers[:, place] = chunk.times(column, layout)
        if self._vectors:
            numbers = np.hstack([numbers, *(chunk.vectors(each.source, each.size) for each in self._vectors)])
        sparse = chunk.sparse(self._sparse[0]) if self._sparse else NO_SPARSE
        return Rows(chunk.cells, numbers, sparse, self._targets(chunk))

    def _targets(self, chunk: "Chunk") -> Targets:
        columns = [chunk.labels(each, optional=place > 0) for place, each in enumerate(self._labels)]
        for place, earlier in self._given:
            for row in np.flatnonzero((columns[place] > 0) & (columns[earlier] == 0))[:1]:
                why = f"it cannot be positive where {self._labels[earlier].column} is not; mmoe has no such rule"
                chunk.refuse(row, self._labels[place].source, why)
            columns[place][columns[earlier] == 0] = 0  # a log often leaves it empty there
        labels = (
            np.stack(columns, 1) if len(columns) > 1 else columns[0] if columns else np.ones(len(chunk), np.float32)
        )
        queries = chunk.queries(self.query, self.query in self._sparse) if self.query else None
        return Targets(labels, chunk.weights(self._weight) if self._weight else None, queries)

    def queries(self, block: Block, rows: Array) -> Array:
        """Each row's key, for a spec that has a query."""
        return Chunk(block, rows, [self.query]).queries(self.query, self.query in self._sparse)

    def settle(self, block: Block) -> None:
        """Note how the block's file writes decimals and dates, before its rows are mixed with other files'."""
        chunk = Chunk(block, _spread(block, DATE_EVIDENCE), self.columns)
        amounts = [each.source for each in self._labels if not each.has_classes]
        if numbers := self._numbers + amounts + ([self._weight.column.strip().casefold()] if self._weight else []):
            chunk.decimal_mark(numbers)
        for column in self._times:
            chunk.settle_dates(column)


class Chunk:
    """Some rows of a block, cut into cells."""

    def __init__(self, block: Block, rows: Array, columns: Sequence[str]) -> None:
        self._block, self._rows, self._columns = block, rows, list(columns)
        self.cells = block.cells(rows, columns)

    def __len__(self) -> int:
        return len(self._rows)

    def text(self, column: str) -> pa.Array:
        return column_text(self.cells, self._columns.index(column))

    def numbers(
        self, columns: Sequence[str], readings: Mapping[str, Feature] | None = None, infinite: bool = False
    ) -> Array:
        """(rows, columns), with NaN for an empty cell. `readings` give some columns' units and words for none."""
        places, mark = [self._columns.index(column) for column in columns], self.decimal_mark(columns)
        if mark != "," and (plain := plain_numbers(self.cells, places)) is not None:
            return plain
        text = column_text(self.cells, places)
        try:
            if mark == ",":
                raise pa.ArrowInvalid
            filled = pc.if_else(pc.is_in(text, pa.array(ABSENT, text.type)), None, text)
            values: Array = filled.cast(pa.float64()).to_numpy(zero_copy_only=False).reshape(-1, len(columns))
        except pa.ArrowInvalid:
            values = np.stack([self._spelt(column, mark, (readings or {}).get(column)) for column in columns], 1)
        for row, place in np.argwhere((np.abs(values) > LARGEST) & ~(np.isinf(values) & infinite))[:1]:
            self.refuse(row, columns[place], "expected a finite number")
        return values

    def vectors(self, column: str, size: int) -> Array:
        """(rows, size), with NaN for an empty cell."""
        texts = self.text(column)
        try:
            return vectors(texts, size)
        except ValueError:
            self.refuse(_first_fault(texts, lambda some: vectors(some, size)), column, f"expected {size} numbers")

    def decimal_mark(self, columns: Sequence[str]) -> str | None:
        """By the file's own cells, else by the convention of its separator. If None, each cell is read by itself."""
        block, spellings = self._block, self._block.source.spellings
        if "decimal" not in spellings and block.one_writer and "decimal" not in block.searched:
            texts = column_text(block.cells(_spread(block, EVIDENCE), columns), range(len(columns))).unique()
            marked = texts.filter(pc.match_substring_regex(texts, "[.,]"))[:EVIDENCE].to_pylist()
            if mark := file_mark(marked, block.source.layout.separator):
                spellings["decimal"] = mark
            block.searched.add("decimal")
        return spellings.get("decimal")

    def settle_dates(self, column: str) -> None:
        """Note the file's format for the column, if these rows leave just one."""
        spellings, key = self._block.source.spellings, f"time of {column}"
        if key not in spellings and (layout := times.file_format(self.text(column).unique().to_pylist())):
            spellings[key] = layout

    def times(self, column: str, layout: str | None) -> Array:
        def read(text: str) -> float:
            value = times.seconds(text, layout) if layout else None
            if value is None and (value := times.plain_seconds(text)) is None:
                value = times.read_time(text, self._time_format(column))
            return value

        return self._each(column, read)

    def labels(self, known: Label, optional: bool = False) -> Array:
        """An `optional` one is NaN where its cell is empty."""
        if known.has_classes:
            return self._classes(known, optional)
        reading = Feature(name=known.column, kind="number", unit=known.unit)
        values, (low, high, wanted) = self.numbers([known.source], {known.source: reading})[:, 0], RANGES[known.kind]
        fitting = (values >= low) & (values <= high) & (known.kind != "rank" or values == values.round())
        for row in np.flatnonzero(~fitting & ~(np.isnan(values) & optional))[:1]:
            self.refuse(row, known.source, f"expected {wanted}")
        return values.astype(np.float32)

    def weights(self, known: Weight) -> Array:
        values = self.numbers([column := known.column.strip().casefold()])[:, 0]
        for row in np.flatnonzero(~(values >= 0))[:1]:
            self.refuse(row, column, "expected a row's weight, which is a number from 0 up")
        return (values / known.mean).astype(np.float32)

    def queries(self, column: str, sparse: bool) -> Array:
        """A key for each row's. In a `sparse` column it is the entry `qid:`."""

        def key(text: str) -> float:
            if not text:
                raise ValueError(f"every row needs {'a qid:' if sparse else 'a query'} to be ranked within")
            return (
                int.from_bytes(hashlib.blake2b(label(text).encode(), digest_size=7).digest()) >> 3
            )  # a float's 53 bits

        texts = pc.struct_field(pc.extract_regex(self.text(column), QID), 0).fill_null("") if sparse else None
        return self._each(column, key, texts).astype(np.int64)

    def _classes(self, known: Label, optional: bool) -> Array:
        classes = {class_of(known.negative): 0.0, class_of(known.positive): 1.0}

        def read(text: str) -> float:
            if class_of(text) not in classes and not (optional and text in ABSENT):
                other = "; to learn a number, add --target number" if math.isfinite(class_of(text)[0]) else ""
                raise ValueError(f"expected one of two labels, {known.negative!r} or {known.positive!r}{other}")
            return classes.get(class_of(text), math.nan)

        return self._each(known.source, read).astype(np.float32)

    def sparse(self, column: str) -> Sparse:
        """libsvm's `index:value` entries. An index is only a name, so it may count from 0 or from 1."""
        lists = pc.ascii_split_whitespace(self.text(column))
        entries, owners = lists.flatten(), lists.value_parent_indices().to_numpy()
        kept = pc.invert(pc.or_(pc.equal(entries, ""), pc.starts_with(entries, "qid:")))
        entries, owners = entries.filter(kept), owners[kept.to_numpy(zero_copy_only=False)]
        try:
            return Sparse(owners.searchsorted(np.arange(len(self._rows) + 1)), *_entries(entries))
        except ValueError:
            low = _first_fault(entries, _entries)
            place = self._block.place(self._rows[owners[low]])
            raise InputError(f"{place}: expected INDEX:VALUE, and found {entries[low].as_py()[:60]!r}") from None

    def _spelt(self, column: str, mark: str | None, reading: Feature | None) -> Array:
        unit, words = (reading.unit, set(map(str.casefold, reading.missing))) if reading else ("", set())
        return self._each(column, lambda cell: math.nan if cell.casefold() in words else number(cell, mark, unit))

    def _time_format(self, column: str) -> str | None:
        block, key = self._block, f"time of {column}"
        if key not in block.source.spellings and block.one_writer and key not in block.searched:
            block.searched.add(key)
            Chunk(block, np.arange(len(block)), [column]).settle_dates(column)
        return block.source.spellings.get(key)

    def _each(self, column: str, read: Callable[[str], float], texts: pa.Array | None = None) -> Array:
        """Apply `read` once to each different cell. It raises ValueError to refuse one."""
        coded = (self.text(column) if texts is None else texts).dictionary_encode()
        codes, values = coded.indices.to_numpy(), list[float]()
        try:
            values.extend(map(read, coded.dictionary.to_pylist()))
        except ValueError as error:
            alike = np.flatnonzero(codes == len(values))
            self.refuse(alike[self._rows[alike].argmin()], column, error)
        result: Array = np.array(values, np.float64)[codes]
        return result

    def refuse(self, row: int, column: str, why: Any) -> NoReturn:
        text = self.text(column)[int(row)].as_py()
        cell = repr(text[:60]) if text else "empty"
        raise InputError(f"{self._block.place(self._rows[row])}: {column} is {cell}; {why}")


def _spread(block: Block, most: int) -> Array:
    return np.linspace(0, len(block) - 1, min(len(block), most), dtype=np.int64)


def _first_fault(texts: pa.Array, read: Callable[[pa.Array], object]) -> int:
    """Arrow does not say which cell it could not read."""
    low, high = 0, len(texts)
    while high - low > 1:
        try:
            read(texts[low : (low + high) // 2])
            low = (low + high) // 2
        except ValueError:
            high = (low + high) // 2
    return low


def _entries(entries: pa.Array) -> tuple[Array, Array]:
    halves = pc.split_pattern(entries, ":", max_splits=1)
    indices, values = (
        pc.list_element(halves, place).cast(kind).to_numpy(zero_copy_only=False, writable=True)
        for place, kind in enumerate((pa.int64(), pa.float64()))
    )
    if not (np.abs(values) <= LARGEST).all() or (indices < 0).any():
        raise ValueError
    return indices, values
