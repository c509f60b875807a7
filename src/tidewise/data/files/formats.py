"""Which format a log for training has, and what its columns are called if it has no header."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tidewise._errors import InputError
from tidewise.contracts.spec import Header
from tidewise.data.cells.numbers import ABSENT, number
from tidewise.data.files.layout import Layout, cells_of, locate, text_layout, usual_width

LIBSVM_COLUMNS = ("label", "features")
LIBSVM = re.compile(r"\s*([^\s:,;{]+\s+)?(qid:\S+\s+)?\d+:[-+.\deE]+(\s|#|$)")
LIBFFM = re.compile(r"\s*([^\s:,;{]+\s+)?(\d+:\d+:[-+.\deE]+(\s+|$))+$")
VW = re.compile(r"\s*([-+.\d][-+.\deE]* +){0,3}+((?<= )[^\s|,;]*|'[^\s|]* *|)\|[^\s|]* +[^\s|].*(?<![|\s])\s*$")
HEADER = re.compile(r"[^\d:#]*[,;\t|][^:]*$")  # over rows such as `1<tab>12:30`, which look like libsvm
BARE_SEPARATORS = ("\x01", "\t", "::", ";", ",", "|", " ")  # those that cells least often hold come first
REMEDY = "name its columns with --columns a,b,c, or for training give the label's position, as in --label 1"


def layout_of(path: Path, columns: Sequence[str], lines: Sequence[str], header: Header | None = None) -> Layout:
    """`columns` are those that may be asked for. `header` stands in for the file's own, if that has none."""
    filled = [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
    if filled and not (header and header.names) and not HEADER.match(filled[0]):
        if _most(LIBSVM, filled):
            return Layout("libsvm", LIBSVM_COLUMNS)
        if _most(LIBFFM, filled):
            return Layout("libffm", ["label"])
    if _most(VW, filled) and VW.match(filled[0]) and not (header and header.names):
        return Layout("vw", ["label"])
    wanted = dict.fromkeys((name for name in columns if not (header and name.isdecimal())), ())
    layout = text_layout(path, wanted, lines)
    if layout.kind == "access":
        raise InputError(f"{path} is a web server's access log, which only --trace reads")
    if layout.kind != "csv":
        return layout
    layout = _widest_above(layout, lines)
    rows = [cells_of(line, layout.separator) for line in lines[layout.header_line :] if line.strip()]
    names, named = layout.names, [places[0] for places in locate(layout.names, wanted).values()]
    rows = [row for row in rows if row != names]  # files that were joined repeat their header
    if len(named) > 1 or (named and not _recurs(names[named[0]], named[0], rows) and not _is_a_row(names, rows)):
        return layout
    return _bare(path, lines, header) or layout


def is_header(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool | None:
    """Whether a line is unlike the rows under it. None if nothing shows it, as when every cell is a different name."""
    if list(first) == list(map(str, range(len(first)))) and len(first) > 2 and rows:  # pandas' own names
        return not all(_recurs(cell, place, rows) for place, cell in enumerate(first))
    votes = _votes(first, rows)
    return sum(votes) >= 0 if any(votes) else None


def _is_a_row(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Beyond doubt, though it has a column's name among its cells."""
    votes = _votes(first, rows)
    return max(votes, default=0) < 1 and votes.count(-1) >= max(2, len(votes) - 1)


def _votes(first: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """For each cell, 1 if it is like a name, -1 if it is like the cells under it, and 0 if it could be either."""
    votes = []
    for place, cell in enumerate(each.strip() for each in first):
        under = [text for row in rows if place < len(row) and (text := row[place].strip()) not in ABSENT]
        if cell in ABSENT:
            votes.append(0)
        elif _recurs(cell, place, rows) or _is_number(cell):
            votes.append(-1)
        elif under and all(map(_is_number, under)):
            votes.append(1)
        elif under and all(re.search(r"\d", text) for text in under):  # codes and dates
            votes.append(-1 if _shape(cell) in map(_shape, under) else int(not re.search(r"\d", cell)))
        else:
            votes.append(0)
    return votes


def _bare(path: Path, lines: Sequence[str], header: Header | None) -> Layout | None:
    """Of a file in which no line names a column that was asked for. None if it has a header all the same."""
    filled = [(above, line) for above, line in enumerate(lines) if line.strip(' \t\r\n,;|"')]
    texts = [line for _, line in filled]
    if not texts:
        return None
    widths = {separator: usual_width(texts, separator) for separator in BARE_SEPARATORS}
    even = [each for each, (width, share) in widths.items() if width > 1 and share > 0.5]
    fits = {each: bool(header and header.names_for(width)) for each, (width, _) in widths.items()}
    separator = max(even or [","], key=lambda each: (round(widths[each][1], 1), fits[each]))
    width = widths[separator][0]
    # A title or a comment may stand on top. A row of another width is a fault, to be named with its line.
    tops = (at for at, text in enumerate(texts) if _is_in_table(cells_of(text, separator), width))
    top = next(tops, 0)
    first, *rows = (cells_of(text, separator) for text in texts[top:])
    headed, above = is_header(first, rows), filled[top][0]
    if header is None:
        if headed is False:
            raise InputError(f"{path} seems to have no header, as it begins {texts[top].strip()[:60]!r}; {REMEDY}")
        return None
    if headed and not header.names:
        return Layout("csv", first, separator, above + 1)
    if not (names := header.names_for(width)):
        if headed:
            return None
        given = f"{len(header.names)} are named ({', '.join(header.names)[:200]})"
        raise InputError(f"{path} has {width} column(s) and no header, and {given}; name them all with --columns")
    headed = headed or [cell.strip() for cell in first] == list(names)
    return Layout("csv", names, separator, above + bool(headed))


def _is_in_table(cells: Sequence[str], width: int) -> bool:
    if not cells or cells[0].startswith(("# ", "%")) or cells[0] == "#" or cells[0].startswith("sep="):
        return False
    filled = [cell.strip() for cell in cells if cell.strip()]
    return bool(filled) and (_is_number(filled[0]) or (len(cells) == width and len(filled) >= min(width, 2)))


def _widest_above(layout: Layout, lines: Sequence[str]) -> Layout:
    """No title is as wide as the table. Such a line is the header, and a cell under it only looked like a name."""
    named = sum(bool(name.strip()) for name in layout.names)
    for line_number, line in enumerate(lines[: max(layout.header_line - 1, 0)], 1):
        names = cells_of(line, layout.separator)
        if sum(bool(name.strip()) for name in names) >= max(named, 2) and layout.separator != " ":
            return Layout("csv", names, layout.separator, line_number)
    return layout


def _most(pattern: re.Pattern[str], lines: Sequence[str]) -> bool:
    return 2 * sum(bool(pattern.match(line)) for line in lines) > len(lines)


def _recurs(cell: str, place: int, rows: Sequence[Sequence[str]]) -> bool:
    return any(place < len(row) and row[place].strip() == cell.strip() for row in rows)


def _is_number(text: str) -> bool:
    with suppress(ValueError):
        return number(text, None if "," not in text else ",") is not None
    return False


def _shape(text: str) -> str:
    return re.sub(r"\d+", "0", text)
