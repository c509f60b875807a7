"""Cutting a log's text into blocks of whole records."""

import codecs
import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.position import Mark
from tidewise.data.files.layout import MAX_LINE, Layout, text_layout
from tidewise.data.stream import scanning
from tidewise.data.stream.blocks import LIBSVM_COLUMNS, Source, TextBlock

BLOCK_BYTES, READ_BYTES = 2**26, 2**20
LIBSVM = re.compile(r"\s*([^\s:,;{]+\s+)?(qid:\S+\s+)?\d+:[-+.\deE]+(\s|#|$)")
HEADER = re.compile(r"[^\d:#]*[,;\t|][^:]*$")  # over rows such as `1<tab>12:30`, which look like libsvm

Fill = Callable[[memoryview], int | None]
"""Reads into a buffer. Returns the bytes read, 0 at the end, or None if there are none for now."""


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


def layout_of(path: Path, columns: Sequence[str], lines: Sequence[str]) -> Layout:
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


def _past_header(head: bytes, lines: int) -> int:
    if not lines:
        return len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    return sum(map(len, head.splitlines(keepends=True)[:lines]))
