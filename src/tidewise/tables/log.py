"""A log of any size, read a block at a time: a file, a folder that may still be growing, or standard input."""

import codecs
import csv
import gzip
import io
import os
import re
import select
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidewise._errors import InputError
from tidewise.contracts.checkpoint import Mark
from tidewise.tables import scanning
from tidewise.tables.blocks import LIBSVM_COLUMNS, Block, ParquetBlock, Source, TextBlock
from tidewise.tables.layout import HEAD_LINES, MAX_LINE, Layout, first_lines, text_layout

BLOCK_ROWS, BLOCK_BYTES, READ_BYTES = 2**17, 2**26, 2**20
SETTLED_S = 2.0  # a gzip or Parquet file cannot be read in part, so a followed one must have been still for this long
PIPE_WAIT_S = 0.5
STDIN = Path("-")
NOT_DATA = re.compile(r"^[._]|\.(tmp|part|partial|crc|md)$", re.IGNORECASE)
LIBSVM = re.compile(r"\s*([^\s:,;{]+\s+)?(qid:\S+\s+)?\d+:[-+.\deE]+(\s|#|$)")
HEADER = re.compile(r"[^\d:#]*[,;\t|][^:]*$")  # over rows such as `1<tab>12:30`, which look like libsvm

Fill = Callable[[memoryview], int | None]
"""Reads into a buffer. Returns the bytes read, 0 at the end, or None if there are none for now."""


class Log:
    """`columns` are those that will be asked for, unless `partly`; they also show which line is the header."""

    def __init__(self, path: Path, columns: Sequence[str], partly: bool = False, growing: bool = False) -> None:
        self.path, self.columns, self.partly, self.growing = path, columns, partly, growing
        self._sources: dict[Path, Source] = {}
        self.closed = False
        """No more will ever come."""

    def files(self) -> list[Path]:
        if not self.path.is_dir():
            if not self.path.is_file():
                raise InputError(f"{self.path} is not a file" if self.path.exists() else f"{self.path} does not exist")
            return [self.path]
        found = (file.relative_to(self.path) for file in self.path.rglob("*") if file.is_file())
        return sorted(self.path / file for file in found if not any(map(NOT_DATA.search, file.parts)))

    def name_of(self, file: Path) -> str:
        """What a file's mark is kept under. It survives a move of the whole folder."""
        return file.name if file == self.path else file.relative_to(self.path).as_posix()

    def blocks(self, marks: Mapping[str, Mark] | None = None, first: tuple[str, int] | None = None) -> Iterator[Block]:
        """What lies past the marks. `first` names the file to begin with, and the rows of its first block."""
        sizes = {file: file.stat().st_size for file in self.files()}
        opening, opening_rows = first or ("", 0)
        passed, total = 0, sum(sizes.values())
        for file in sorted(sizes, key=lambda file: self.name_of(file) != opening):
            mark, size = (marks or {}).get(self.name_of(file), Mark()), sizes[file]
            if self.growing and size < max(mark.size, mark.offset * (file.suffix.lower() != ".gz")):  # it was rotated
                mark = Mark()
            if size and size != mark.size:
                for block in self._read(file, size, mark, opening_rows * (self.name_of(file) == opening)):
                    block.done = (passed + block.done * size) / total
                    yield block
            passed += size

    def _read(self, file: Path, size: int, mark: Mark, first_rows: int) -> Iterator[Block]:
        try:
            with file.open("rb") as raw, ExitStack() as stack:
                parquet, zipped = raw.read(4) == b"PAR1", file.suffix.lower() == ".gz"
                raw.seek(0)
                if self.growing and (parquet or zipped) and time.time() - file.stat().st_mtime < SETTLED_S:
                    return
                if parquet:
                    yield from self._parquet(file, size, mark)
                    return
                if file not in self._sources or not mark.offset:
                    lines = first_lines(file)
                    if self.growing and not zipped:
                        lines = [line for line in lines if line.endswith("\n")]
                        if not any(map(str.strip, lines)):
                            return
                    self._sources[file] = Source(file, _layout(file, self.columns, lines))
                stream: io.BufferedIOBase = stack.enter_context(gzip.GzipFile(fileobj=raw)) if zipped else raw
                stream.seek(mark.offset)
                cutter = Cutter(self._sources[file], mark)
                while not cutter.ended:
                    block = cutter.next(stream.readinto, first_rows or BLOCK_ROWS, whole=zipped or not self.growing)
                    block.done, first_rows = min(raw.tell() / size, 1), 0
                    if cutter.ended:
                        block.end = block.end.model_copy(update={"size": size})
                    yield block
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            raise InputError(f"cannot read {file}: {error}") from error

    def _parquet(self, file: Path, size: int, mark: Mark) -> Iterator[Block]:
        from pyarrow import parquet

        with parquet.ParquetFile(file, pre_buffer=False, buffer_size=READ_BYTES) as reader:
            source, total = Source(file, Layout("parquet", reader.schema_arrow.names)), reader.metadata.num_rows
            names = [name for name in source.layout.names if self.partly or name.strip().casefold() in self.columns]
            starts = np.cumsum([0, *(reader.metadata.row_group(at).num_rows for at in range(reader.num_row_groups))])
            passed = mark.rows - mark.rows % BLOCK_ROWS if mark.rows < total else total
            first = int(starts.searchsorted(passed, "right")) - 1  # earlier groups are not decoded
            groups = list(range(first, reader.num_row_groups))
            batches = reader.iter_batches(BLOCK_ROWS, groups, names, use_threads=False) if groups else iter(())
            for batch in _filled(batches, skipped=passed - int(starts[first])):
                start, passed = Mark(rows=passed), passed + len(batch)
                end = Mark(rows=passed, size=size if passed == total else -1)
                yield ParquetBlock(source, start, end, passed / total, batch=batch)


class Pipe(Log):
    """Standard input. It cannot go back, so it holds on to its blocks until someone reads with marks."""

    def __init__(self, columns: Sequence[str]) -> None:
        super().__init__(STDIN, columns, growing=True)
        self._held: list[TextBlock] = []
        self._cutter: Cutter | None = None

    @property
    def ended(self) -> bool:
        return self.closed and not self._held

    def blocks(self, marks: Mapping[str, Mark] | None = None, first: tuple[str, int] | None = None) -> Iterator[Block]:
        cutter = self._cutter = self._cutter or self._open()
        if not cutter.ended and (marks is None or not self._held):
            end_s = time.monotonic() + PIPE_WAIT_S

            def fill(room: memoryview) -> int | None:
                left_s = end_s - time.monotonic()
                ready = left_s > 0 and select.select([sys.stdin], [], [], left_s)[0]
                return os.readv(sys.stdin.fileno(), [room]) if ready else None

            if self._held and len(self._held[-1]) < BLOCK_ROWS:  # one sample, however slowly its rows came
                cutter.put_back(self._held.pop())
            self._held.append(cutter.next(fill, BLOCK_ROWS, whole=True))
            self.closed = cutter.ended
        if marks is None:
            yield from self._held
        while marks is not None and self._held:
            yield self._held.pop(0)

    def name_of(self, file: Path) -> str:
        return str(STDIN)

    def _open(self) -> "Cutter":
        head, name = b"", Path("standard input")
        while head.count(b"\n") < 2 and len(head) < MAX_LINE and (more := os.read(sys.stdin.fileno(), READ_BYTES)):
            head += more
        lines = head.decode("utf-8-sig", "replace").splitlines(keepends=True)
        whole = lines[:-1] if head.count(b"\n") > 1 and not head.endswith(b"\n") else lines
        return Cutter(Source(name, _layout(name, self.columns, whole[:HEAD_LINES])), Mark(), head)


class Cutter:
    """Cuts a stream of text into blocks. They depend on its bytes alone, and not on who reads it."""

    def __init__(self, source: Source, mark: Mark, head: bytes = b"") -> None:
        self._source, self._mark, self._left = source, mark, np.frombuffer(head, np.uint8)
        self.ended = False

    def put_back(self, block: TextBlock) -> None:
        self._mark, self._left = block.start, np.concatenate([block.data, self._left])

    def next(self, fill: Fill, most: int, whole: bool) -> TextBlock:
        """Unless the stream is `whole`, a last line with no end is still being written, and is left."""
        layout, start = self._source.layout, self._mark
        separator = ord(layout.separator) if layout.separator else scanning.NO_SEPARATOR
        data, records = np.empty(BLOCK_BYTES + 2 * MAX_LINE + 2 * READ_BYTES, np.uint8), np.empty((most, 3), np.int64)
        size, at, line, count = len(self._left), 0, start.line, 0
        data[:size] = self._left
        read: int | None = -1
        while True:
            if size and not start.offset + at:
                at, line = _past_header(data[:size].tobytes(), layout.header_line), layout.header_line + 1
            last = read == 0 and whole
            at, line, count = scanning.scan(data[:size], at, BLOCK_BYTES, line, separator, last, records, count)
            if full := count == most or at >= BLOCK_BYTES:
                break
            if size - at > MAX_LINE or (last and at < size):
                fault = "" if last else f"is longer than {MAX_LINE:,} bytes, or "
                raise InputError(f"{self._source.path}, line {line} {fault}has a quote that is not closed properly")
            if not read:
                break
            read = fill(data[size : size + READ_BYTES].data)
            size += read or 0
        self.ended = read == 0 and (not full or at == size)
        self._left = data[at:size].copy()
        self._mark = Mark(rows=start.rows + count, offset=start.offset + at, line=line)
        block = TextBlock(self._source, start, self._mark, data=data[:at], records=records[:count])
        if count and data[:at].max() > 127:
            try:
                codecs.decode(data[:at].data, "utf-8")
            except UnicodeDecodeError as error:
                row = max(int(records[:count, 0].searchsorted(error.start, "right")) - 1, 0)
                raise InputError(f"{block.place(row)} is not UTF-8 text; save the file as UTF-8") from error
        return block


def _layout(path: Path, columns: Sequence[str], lines: Sequence[str]) -> Layout:
    filled = [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
    if 2 * sum(bool(LIBSVM.match(line)) for line in filled) > len(filled) and not HEADER.match(filled[0]):
        return Layout("libsvm", LIBSVM_COLUMNS)
    layout = text_layout(path, dict.fromkeys(columns, ()), lines)
    named = sum(bool(name.strip()) for name in layout.names)
    for number, line in enumerate(lines[: max(layout.header_line - 1, 0)], 1):
        cells = csv.reader([line[: csv.field_size_limit()]], delimiter=layout.separator, skipinitialspace=True)
        names = next(cells, [])
        # No title is as wide as the table. This is the header, and a cell under it only looked like a name.
        if sum(bool(name.strip()) for name in names) >= max(named, 2):
            return Layout("csv", names, layout.separator, number)
    return layout


def _filled(batches: Iterator[pa.RecordBatch], skipped: int) -> Iterator[pa.Table]:
    """Blocks of BLOCK_ROWS, however small the file's row groups are."""
    held: list[pa.RecordBatch] = []
    rows = 0
    for batch in batches:
        batch, skipped = batch.slice(min(skipped, len(batch))), max(skipped - len(batch), 0)
        held.append(batch)
        if (rows := rows + len(batch)) >= BLOCK_ROWS:
            table = pa.Table.from_batches(held)
            yield table.slice(0, BLOCK_ROWS).combine_chunks()
            held, rows = table.slice(BLOCK_ROWS).to_batches(), rows - BLOCK_ROWS
    if rows:
        yield pa.Table.from_batches(held).combine_chunks()


def _past_header(head: bytes, lines: int) -> int:
    if not lines:
        return len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    return sum(map(len, head.splitlines(keepends=True)[:lines]))
