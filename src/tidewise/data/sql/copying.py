"""A text file's rows, copied into the one dialect of CSV that DuckDB is asked to read."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tidewise._errors import InputError
from tidewise.data.files.layout import ACCESS, MAX_ROWS, Layout, open_text
from tidewise.data.files.quoting import QuoteError, records


def copy_rows(path: Path, layout: Layout, copy: Path) -> str:
    """Write what stands under the header, with one kind of line end. Returns the copy's separator."""
    if layout.kind == "csv" and layout.separator != " " and _copied_as_is(path, layout, copy):
        return layout.separator
    with copy.open("w", encoding="utf-8", newline="") as file:  # DuckDB drops all that follows an unclosed quote
        csv.writer(file, lineterminator="\n").writerows(cells for _, cells in islice(_rows(path, layout), MAX_ROWS + 1))
    return ","


def too_many_rows(path: Path) -> InputError:
    return InputError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit; use a sample")


def line_of(path: Path, layout: Layout, row: int) -> int:
    """The line on which a row starts, counting rows from 0 without the blank ones. Slow: for errors only."""
    return next(islice(_rows(path, layout), row, None), (0,))[0]


def _copied_as_is(path: Path, layout: Layout, copy: Path) -> bool:
    """False if it has a quote."""
    lines = 0
    with open_text(path) as file, copy.open("w", encoding="utf-8", newline="") as rows:
        for _ in range(layout.header_line):
            file.readline()
        while text := file.read(2**20):
            if '"' in text:
                return False
            if (lines := lines + text.count("\n")) > MAX_ROWS:  # a small gzipped file could fill the disk
                raise too_many_rows(path)
            rows.write(text)
    return True


def _rows(path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    with open_text(path) as file:
        if layout.kind == "csv":
            try:
                yield from records(islice(file, layout.header_line, None), layout)
            except QuoteError as error:
                raise InputError(f"{path}, {error}") from None
            return
        for number, line in enumerate(file, 1):
            if layout.kind == "access" and (found := ACCESS.match(line)):
                yield number, list(found.groups(""))
            elif layout.kind == "access" and line.strip():
                raise InputError(f"{path}, line {number}: expected a line of an access log, as the others are")
            elif line.strip():
                yield number, [line]
