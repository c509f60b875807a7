"""A block is a run of a file's records, found but not yet parsed. Any of them can be cut into cells."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.position import Mark
from tidewise.contracts.spec import LIST_SEPARATOR, Cells
from tidewise.data.files.layout import MAX_COLUMNS, Layout
from tidewise.data.stream import scanning

LIBSVM_COLUMNS = ("label", "features")

read_json: Callable[[str], Any] = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
"""Numbers stay as they were written, so that they give the keys that a CSV file's would."""


@dataclass
class Source:
    path: Path
    layout: Layout
    spellings: dict[str, str] = field(default_factory=dict)
    """How the file writes decimals and dates, once it has shown that."""
    optional: set[str] = field(default_factory=set)
    """Columns that read as empty if the file lacks them."""

    def __post_init__(self) -> None:
        self.places: dict[str, list[int]] = {}
        for place, name in enumerate(self.layout.names):
            self.places.setdefault(name.strip().casefold(), []).append(place)

    def add_columns(self, names: Iterable[str]) -> None:
        """Those that it does not have yet."""
        known = list(self.layout.names)
        for name in names:
            if name.strip().casefold() not in self.places:
                self.places[name.strip().casefold()] = [len(known)]
                known.append(name)
        if len(known) > MAX_COLUMNS:
            raise InputError(f"{self.path} has more than {MAX_COLUMNS:,} different keys; choose features with --spec")
        self.layout = replace(self.layout, names=known)

    def lacks(self, column: str) -> bool:
        return column in self.optional and column not in self.places

    def place_of(self, column: str) -> int:
        if column not in self.places:
            found = ", ".join(repr(name[:40]) for name in self.layout.names[:30])
            raise InputError(f"{self.path} has no column {column!r}; it has {found}")
        if len(self.places[column]) > 1:
            raise InputError(f"{self.path} has more than one column {column!r}; remove or rename the others")
        return self.places[column][0]


@dataclass
class Block(ABC):
    source: Source
    start: Mark
    end: Mark
    done: float = 0.0  # the share of the data that lies before the block's end
    searched: set[str] = field(default_factory=set)  # the spellings that it has been searched for
    one_writer: ClassVar[bool] = True
    """Its rows spell numbers and dates alike, so that one cell shows how to read another."""

    def __len__(self) -> int:
        return self.end.rows - self.start.rows

    @abstractmethod
    def cells(self, rows: Array, columns: Sequence[str]) -> Cells:
        """Columns are named in lower case."""

    def find_columns(self) -> None:  # noqa: B027
        """Tell the source of any column that the start of its file did not show."""

    def place(self, row: int) -> str:
        return f"{self.source.path}, row {self.start.rows + row + 1}"


@dataclass(kw_only=True)
class TextBlock(Block):
    data: Array
    records: Array  # start, end and line of each

    def place(self, row: int) -> str:
        return f"{self.source.path}, line {self.records[row, 2]}"

    def find_columns(self) -> None:
        """Any line of JSON may bring a new key."""
        if self.source.layout.kind != "json":
            return
        keys: dict[str, Any] = {}
        lines = as_arrow(*scanning.gather(self.data, self.records[:, 0].copy(), self.records[:, 1].copy()))
        for row, line in enumerate(lines.to_pylist()):
            try:
                keys.update(read_json(line).items())
            except (ValueError, AttributeError, RecursionError) as error:
                raise InputError(f"{self.place(row)}: expected one JSON object") from error
        self.source.add_columns(keys)

    def cells(self, rows: Array, columns: Sequence[str]) -> Cells:
        data, offsets = scanning.gather(self.data, self.records[rows, 0], self.records[rows, 1])
        if self.source.layout.kind == "csv":
            return self._split(data, offsets, rows, columns)
        lines = as_arrow(data, offsets).to_pylist()
        if self.source.layout.kind == "json":
            return object_cells(map(read_json, lines), columns, lambda at: self.place(rows[at]))
        places = [self.source.place_of(column) for column in columns]
        halves = [[*line.partition("#")[0].split(None, 1), "", ""] for line in lines]
        halves = [["", " ".join(half)] if ":" in half[0] else half for half in halves]  # there may be no label
        return _from_texts([half[place] for half in halves for place in places], len(rows), len(columns))

    def _split(self, data: Array, offsets: Array, rows: Array, columns: Sequence[str]) -> Cells:
        layout = self.source.layout
        places = np.full(len(layout.names), -1)
        for place, column in enumerate(columns):
            if not self.source.lacks(column):
                places[self.source.place_of(column)] = place
        named = max(place for place, name in enumerate(layout.names) if name.strip()) + 1
        starts, ends = np.zeros((2, len(rows), len(columns)), np.int64)
        bad, count = scanning.split(data, offsets, ord(layout.separator), places, named, starts, ends)
        if bad >= 0:
            fault = f"{count} cell(s) and the header has {named}" if count else "a quote that is not closed properly"
            remedy = "; put quotes around a cell with a separator in it" if count > named else ""
            raise InputError(f"{self.place(rows[bad])} has {fault}{remedy}")
        return Cells(data, starts, ends)


@dataclass(kw_only=True)
class ParquetBlock(Block):
    batch: pa.Table

    def cells(self, rows: Array, columns: Sequence[str]) -> Cells:
        texts = []
        for column in columns:
            if self.source.lacks(column):
                texts.append(_as_text(pa.nulls(len(rows))))
                continue
            values = self.batch[self.source.layout.names[self.source.place_of(column)]]
            try:
                texts.append(_as_text(values.take(rows).combine_chunks()))
            except pa.ArrowException as error:
                raise InputError(f"{self.source.path}: cannot use {column!r}, of the type {values.type}") from error
        joined = pa.concat_arrays(texts)
        offsets = np.frombuffer(joined.buffers()[1], np.int64, len(joined) + 1)
        starts, ends = (each.reshape(len(columns), len(rows)).T.copy() for each in (offsets[:-1], offsets[1:]))
        data = np.frombuffer(joined.buffers()[2], np.uint8).copy()
        scanning.trim(data, starts, ends)
        return Cells(data, starts, ends)


@dataclass(kw_only=True)
class RequestBlock(Block):
    """The rows of a request, as `read_json` gave them. Each cell is read by itself, whatever else the request holds."""

    objects: Sequence[Any]
    one_writer: ClassVar[bool] = False

    @classmethod
    def of(cls, objects: Sequence[Any]) -> "RequestBlock":
        return cls(Source(Path(), Layout("json", [])), Mark(), Mark(rows=len(objects)), objects=objects)

    def place(self, row: int) -> str:
        return f"row {row + 1}"

    def cells(self, rows: Array, columns: Sequence[str]) -> Cells:
        return object_cells((self.objects[row] for row in rows.tolist()), columns, lambda at: self.place(rows[at]))


def object_cells(objects: Iterable[Any], columns: Sequence[str], place: Callable[[int], str]) -> Cells:
    """A key that an object lacks is an empty cell."""
    rows: list[list[str]] = []
    wanted = tuple(columns)
    try:
        for each in objects:
            values = map(each.get, _keys_for(tuple(each.keys()), wanted))
            rows.append([value if type(value) is str else _json_text(value) for value in values])
    except TypeError as error:
        raise InputError(f"{place(len(rows))}: a value is nested; expected text, a number or a list") from error
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{place(len(rows))}: expected one JSON object") from error
    return _from_texts(list(chain.from_iterable(rows)), len(rows), len(columns))


def as_arrow(data: Array, offsets: Array) -> pa.Array:
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def column_text(cells: Cells, columns: int | Sequence[int]) -> pa.Array:
    """Of several columns, the cells come row by row."""
    return as_arrow(*scanning.gather(cells.data, cells.starts[:, columns].ravel(), cells.ends[:, columns].ravel()))


@lru_cache(256)
def _keys_for(keys: tuple[str, ...], columns: tuple[str, ...]) -> list[str | None]:
    spelt = {key.strip().casefold(): key for key in keys}
    return [spelt.get(column) for column in columns]


def _json_text(value: Any) -> str:
    if isinstance(value, list) and not any(isinstance(member, list) for member in value):
        return LIST_SEPARATOR.join(map(_json_text, value))
    if isinstance(value, dict | list):
        raise TypeError
    return "" if value is None else str(value)


def _from_texts(texts: list[str], rows: int, columns: int) -> Cells:
    joined = "".join(texts)
    lengths = map(len, texts) if joined.isascii() else (len(text.encode(errors="replace")) for text in texts)
    sizes = np.fromiter(lengths, np.int64, len(texts)).reshape(rows, columns)
    data, ends = np.frombuffer(bytearray(joined, errors="replace", encoding="utf-8"), np.uint8), sizes.cumsum()
    cells = Cells(data, ends.reshape(sizes.shape) - sizes, ends.reshape(sizes.shape))
    scanning.trim(*cells)
    return cells


def _as_text(values: pa.Array) -> pa.Array:
    """As a CSV file would hold it."""
    text = pa.large_string()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        offsets = np.append(0, pc.list_value_length(values).fill_null(0).to_numpy().cumsum())
        lists = pa.LargeListArray.from_arrays(offsets, _as_text(values.flatten()))
        return pc.binary_join(lists, pa.scalar(LIST_SEPARATOR, text))
    if pa.types.is_floating(values.type):  # a data frame makes floats of a column of IDs that has gaps
        wide = values.cast(pa.float64())
        whole = pc.and_(pc.equal(wide, pc.floor(wide)), pc.less(pc.abs(wide), 2.0**63))
        integers = pc.if_else(whole, wide, 0.0).cast(pa.int64(), safe=False).cast(text)
        values = pc.if_else(pc.is_nan(wide), None, pc.if_else(whole, integers, values.cast(text)))
    return values.cast(text).fill_null("")
