"""Cutting a log's text into blocks of whole records."""

import codecs
from collections.abc import Callable

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.position import Mark
from tidewise.data.files.layout import MAX_LINE
from tidewise.data.files.quoting import SWALLOWED_LINES, UNCLOSED, swallows_rows
from tidewise.data.stream import scanning
from tidewise.data.stream.blocks import Source, TextBlock

BLOCK_BYTES, READ_BYTES = 2**26, 2**20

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
        separator = ord(layout.separator[0]) if layout.separator else scanning.NO_SEPARATOR
        data, records = np.empty(BLOCK_BYTES + 2 * MAX_LINE + 2 * READ_BYTES, np.uint8), np.empty((most, 3), np.int64)
        size, at, line, count = len(self._left), 0, start.line, 0
        data[:size] = self._left
        width = layout.width
        read: int | None = -1
        while True:
            if size and not start.offset + at:
                at, line = _past_header(data[:size].tobytes(), layout.header_line), layout.header_line + 1
            last = read == 0 and whole
            at, line, count = scanning.scan(data[:size], at, BLOCK_BYTES, line, separator, width, last, records, count)
            if full := count == most or at >= BLOCK_BYTES:
                break
            if size - at > MAX_LINE or (last and at < size):
                fault = "" if last else f"is longer than {MAX_LINE:,} bytes, or "
                raise InputError(f"{self._source.path}, line {line} {fault}{UNCLOSED}")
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
        if layout.kind == "csv" and line - start.line > count + SWALLOWED_LINES - 2:
            _refuse_swallowed_rows(block)
        return block


def _refuse_swallowed_rows(block: TextBlock) -> None:
    lines = np.diff(block.records[:, 2], append=block.end.line)
    for row in np.flatnonzero(lines >= SWALLOWED_LINES).tolist():
        start, end, _ = block.records[row]
        if swallows_rows(block.data[start:end].tobytes().decode(), block.source.layout):
            raise InputError(f"{block.place(row)} {UNCLOSED}")


def _past_header(head: bytes, lines: int) -> int:
    if not lines:
        return len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    return sum(map(len, head.splitlines(keepends=True)[:lines]))
