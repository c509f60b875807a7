"""Working out from a file's first lines what kind of table it is, and where its header stands."""

import csv
import gzip
import json
import re
import zlib
from collections import Counter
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
SEPARATORS = (",", ";", "\t", "|", "::", "\x01")
NEVER_QUOTED = ("::", "\x01")  # MovieLens's and Hive's
ACCESS = re.compile(r'(?:\S+ ){3,4}?\[(\d\d/\w{3}/\d{4}:[^]]+)\](?: "(\S+) (\S+))?')
"""A line of nginx's or Apache's access log, in the common or the combined format."""
ACCESS_COLUMNS = ("time", "method", "path")

Wanted = Mapping[str, Sequence[str]]
"""Each column, with the other names that it may go by."""


@dataclass(frozen=True)
class Layout:
    kind: Literal["csv", "json", "parquet", "libsvm", "libffm", "vw", "networkx", "access"]
    names: Sequence[str]
    separator: str = ""
    header_line: int = 0
    """The last line that is no row."""

    @property
    def width(self) -> int:
        """The cells that a row must have."""
        return max((place + 1 for place, name in enumerate(self.names) if name.strip()), default=0)

    @property
    def keyed(self) -> bool:
        """Each line names its own columns, and may leave any out."""
        return self.kind in ("json", "libffm", "vw", "networkx")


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


def cells_of(line: str, separator: str) -> list[str]:
    """Of one line by itself, to see what kind of file it is from."""
    line = line.strip(" \r\n")
    if separator in NEVER_QUOTED or ('"' not in line and separator != " "):
        return line.split(separator)
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])


def usual_width(lines: Sequence[str], separator: str) -> tuple[int, float]:
    """The commonest number of cells in lines that are not blank, and the share of the lines that have it."""
    width, count = Counter(len(cells_of(line, separator)) for line in lines).most_common(1)[0]
    return width, count / len(lines)


def text_layout(path: Path, wanted: Wanted, lines: Sequence[str] | None = None) -> Layout:
    lines = first_lines(path) if lines is None else lines
    if any(len(line) == MAX_LINE for line in lines):
        raise InputError(f"{path} has a line past the limit of {MAX_LINE:,} characters")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        raise InputError(f"{path} is empty")
    if filled[0][1].lstrip().startswith("{"):
        return Layout("json", list({key: None for number, line in filled for key in _keys(path, number, line)}))
    if 2 * sum(bool(ACCESS.match(line)) for _, line in filled) > len(filled) and ACCESS.match(filled[0][1]):
        return Layout("access", ACCESS_COLUMNS)

    # The header is the line that names the most wanted columns. What stands above it is a title.
    best, most = Layout("csv", [], ","), (-1, False, False)
    for number, line in filled:
        for separator in SEPARATORS:
            names = cells_of(line, separator)
            words = sum(any(map(str.isalpha, name)) for name in names)  # a title has one, however it is padded
            if (score := (len(locate(names, wanted)), words > 1, len(names) > 1)) > most:
                best, most = Layout("csv", names, separator, number), score
    best = _spaced(filled, wanted, most[0]) or best
    if len(best.names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(best.names):,} columns; the limit is {MAX_COLUMNS:,}")
    return best


def _spaced(filled: Sequence[tuple[int, str]], wanted: Wanted, otherwise: int) -> Layout | None:
    """Titles and cells have spaces too. So these must show more wanted columns, in a line as wide as most are."""
    width, share = usual_width([line for _, line in filled], " ")
    for number, line in filled if share > 0.5 else ():
        if len(names := cells_of(line, " ")) == width and len(locate(names, wanted)) > otherwise:
            return Layout("csv", names, " ", number)
    return None


def _keys(path: Path, number: int, line: str) -> list[str]:
    try:
        return list(json.loads(line).keys())
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}, line {number}: expected one JSON object on each line") from error
