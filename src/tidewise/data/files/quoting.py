"""What a quote means in a text file. `stream/scanning.py` has these rules compiled; a test compares the two.

A quote that begins a cell opens it, as in RFC 4180. But many programs write TSV with no quoting, so there a row that
does not come out whole that way is read as typed.
"""

import re
from collections.abc import Iterator

from tidewise.data.files.layout import MAX_LINE, NEVER_QUOTED, Layout

SWALLOWED_LINES = 10  # so many whole rows within one pair of quotes are no cell's own text
QUOTED = r' *"((?:[^"]|"")*+)"'
UNCLOSED = "has a quote that is not closed properly"


class QuoteError(ValueError):
    def __init__(self, line: int) -> None:
        super().__init__(f"line {line} {UNCLOSED}")


def swallows_rows(record: str, layout: Layout) -> bool:
    """Whether a stray quote has met another, many rows further down."""
    lines = record.splitlines()
    return len(lines) >= SWALLOWED_LINES and all(
        line.count(layout.separator) == layout.width - 1 > 0 for line in lines[1:-1]
    )


def records(lines: Iterator[str], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells, from the lines under the header. Blank rows are left out."""
    separator, number = layout.separator, layout.header_line + 1
    between = " +" if separator == " " else re.escape(separator)
    bare = f'[^"{separator}][^{separator}]*+'
    cell = re.compile(rf"(?:{QUOTED} *?| *+({bare}|))(?:({between})|\Z)")
    still_open = re.compile(rf'(?: *+(?:{QUOTED}[^{separator}]*+|{bare}|){between})*+ *"(?:[^"]|"")*+\Z')
    ahead = next(lines, None)
    while ahead is not None:
        text, ahead, first = ahead, next(lines, None), number
        quoted = '"' in text and separator not in NEVER_QUOTED
        if quoted and still_open.match(text) and not _as_typed(text, ahead, layout):
            parts, size = [text], len(text)
            while len(parts) == 1 or '"' not in parts[-1] or still_open.match('"' + parts[-1]):
                if ahead is None or (size := size + len(ahead)) > MAX_LINE:
                    raise QuoteError(first)
                parts.append(ahead)
                ahead = next(lines, None)
            text, number = "".join(parts), number + len(parts) - 1
            if swallows_rows(text, layout):
                raise QuoteError(first)
        number, text = number + 1, text.removesuffix("\n")
        cells = _unquoted(text, cell) if quoted else None
        if quoted and cells is None and separator != "\t":
            raise QuoteError(first)
        if cells is None or (separator == "\t" and len(cells) < layout.width):
            cells = re.split(between, text.strip(" "))
        if text.strip(f' \t"{separator}'):
            yield first, cells


def _as_typed(line: str, following: str | None, layout: Layout) -> bool:
    """A line of TSV that leaves a quote open is a row by itself if it is as wide as one, and so is the next."""
    whole = (each.count("\t") >= layout.width - 1 for each in (line, following) if each is not None)
    return layout.separator == "\t" and all(whole)


def _unquoted(text: str, cell: re.Pattern[str]) -> list[str] | None:
    cells, at = list[str](), 0
    while found := cell.match(text, at):
        cells.append(found[2] if found[1] is None else found[1].replace('""', '"'))
        if found[3] is None:
            return cells
        at = found.end()
    return None
