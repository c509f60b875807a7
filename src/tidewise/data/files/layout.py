"""Working out from a file's first lines what kind of table it is, and where its header stands."""

import csv
import gzip
import json
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

from tidewise._errors import InputError

HEAD_LINES = 100
MAX_LINE = 2_000_000  # characters; DuckDB's own limit
MAX_ROWS = 100_000_000
MAX_COLUMNS = 16_384  # a spreadsheet's
SEPARATORS = ",;\t|"

Wanted = Mapping[str, Sequence[str]]
"""Each column, with the other names that it may go by."""


@dataclass(frozen=True)
class Layout:
    kind: Literal["csv", "json", "parquet", "libsvm"]
    names: Sequence[str]
    separator: str = ""
    header_line: int = 0


def locate(names: Sequence[str], wanted: Wanted) -> dict[str, list[int]]:
    """The places of each wanted column that is there, under the first of its names that is."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name.strip().casefold(), []).append(place)
    return {
        column: found
        for column, aliases in wanted.items()
        if (found := next((places[name] for name in (column, *aliases) if name in places), None))
    }


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8, JSON Lines or Parquet") from error
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def first_lines(path: Path) -> list[str]:
    with open_text(path) as file:
        return list(islice(iter(lambda: file.readline(MAX_LINE), ""), HEAD_LINES))


def text_layout(path: Path, wanted: Wanted, lines: Sequence[str] | None = None) -> Layout:
    lines = first_lines(path) if lines is None else lines
    if any(len(line) == MAX_LINE for line in lines):
        raise InputError(f"{path} has a line past the limit of {MAX_LINE:,} characters")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        raise InputError(f"{path} is empty")
    if filled[0][1].lstrip().startswith("{"):
        return Layout("json", list({key: None for number, line in filled for key in _keys(path, number, line)}))

    # The header is the line that names the most wanted columns. What stands above it is a title.
    best, most = Layout("csv", [], ","), (-1, False, False)
    for number, line in filled:
        for separator in SEPARATORS:
            names = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            words = sum(any(map(str.isalpha, name)) for name in names)  # a title has one, however it is padded
            if (score := (len(locate(names, wanted)), words > 1, len(names) > 1)) > most:
                best, most = Layout("csv", names, separator, number), score
    if len(best.names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(best.names):,} columns; the limit is {MAX_COLUMNS:,}")
    return best


def _keys(path: Path, number: int, line: str) -> list[str]:
    try:
        return list(json.loads(line).keys())
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}, line {number}: expected one JSON object on each line") from error


def copy_rows(path: Path, layout: Layout, copy: Path) -> None:
    """Write what stands under a CSV file's header with one kind of line end, as DuckDB needs it."""
    quoted, lines = False, 0
    with open_text(path) as file, copy.open("w", encoding="utf-8", newline="") as rows:
        for _ in range(layout.header_line):
            file.readline()
        while text := file.read(2**20):
            quoted = quoted or '"' in text
            if (lines := lines + text.count("\n")) > MAX_ROWS:  # a small gzipped file could fill the disk
                raise too_many_rows(path)
            rows.write(text)
    if quoted:  # DuckDB drops, without a word, all that follows a quote which is never closed
        with open_text(path) as file:
            deque(_record_lines(path, file, layout), maxlen=0)


def too_many_rows(path: Path) -> InputError:
    return InputError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit; use a sample")


def line_of(path: Path, layout: Layout, row: int) -> int:
    """The line on which a row starts, counting rows from 0 without the blank ones. Slow: for errors only."""
    with open_text(path) as file:
        if layout.kind == "json":
            lines: Iterator[int] = (number for number, line in enumerate(file, 1) if line.strip())
        else:
            lines = _record_lines(path, file, layout)
        return next(islice(lines, row, None), 0)


def _record_lines(path: Path, file: TextIO, layout: Layout) -> Iterator[int]:
    lines = islice(file, layout.header_line, None)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)
    start = layout.header_line + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield start
            start = layout.header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {start} has a quote that is not closed properly ({error})") from error
