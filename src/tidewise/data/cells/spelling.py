"""Numbers and times in a stream of cells, as people write them. What could be read two ways is refused."""

import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import lru_cache

from tidewise.data.sql.columns import CALENDARS, CLOCKS, EITHER, EPOCH_UNITS, SERIAL_DAYS, number_pattern

ABSENT = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None", "\\N", "?", "-")
NUMBERS = {mark: re.compile(number_pattern(mark)) for mark in ".,"}
GROUPING = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3})|\s*[$€£¥]\s*")
AMBIGUOUS = re.compile(EITHER)
FORMATS = [day + clock.replace("%n", "%f") for days in CALENDARS for day in days for clock in CLOCKS]


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that most of the cells which can be read only one way use."""
    lead = sum(bool(NUMBERS[","].fullmatch(text)) - bool(NUMBERS["."].fullmatch(text)) for text in map(_plain, texts))
    return None if not lead else "," if lead > 0 else "."


def is_doubtful(text: str) -> bool:
    """Like 1,234. With nothing else to go by, 1.234 has a decimal point, as it has in JSON."""
    return "," in text and bool(AMBIGUOUS.fullmatch(_plain(text)))


def number(text: str, mark: str | None) -> float:
    """NaN for a cell that stands for none. With no `mark`, the cell shows its own. Raises ValueError, saying why."""
    if text in ABSENT:
        return math.nan
    text = _plain(text)
    if mark is None and is_doubtful(text):
        raise ValueError("that could be decimals or thousands, so write the column with a decimal point only")
    mark = mark or ("." if NUMBERS["."].fullmatch(text) else ",")
    if not NUMBERS[mark].fullmatch(text) or not any(map(str.isdigit, text)):
        raise ValueError("expected a number")
    return float(text.replace("," if mark == "." else ".", "").replace(",", "."))


def plain_seconds(text: str) -> float | None:
    """Unix time, if the cell is ISO 8601 or a Unix time in any unit. With no zone it is UTC.

    A number that could be a spreadsheet's day number is neither.
    """
    if text in ABSENT:
        return math.nan
    try:
        if text[4:5] == "-":
            return _unix(datetime.fromisoformat(text))
        value = float(text)
    except ValueError:
        return None
    value /= next((unit for size, unit in EPOCH_UNITS if value > size), 1.0)
    return value if abs(value) < EPOCH_UNITS[-1][0] and not SERIAL_DAYS[0] < value < SERIAL_DAYS[1] else None


def seconds(text: str, layout: str) -> float | None:
    try:
        return _unix(datetime.strptime(text, layout))
    except (ValueError, re.error):
        return None


def own_seconds(text: str) -> float | None:
    """Of a date that shows its own format. Raises ValueError if it could be read two ways."""
    readings = {seconds(text, layout) for layout in _formats_like(re.sub(r"\d", "1", text))} - {None}
    if len(readings) > 1:
        raise ValueError("day or month could come first, so write it as 2026-01-31, or give the spec a format")
    return readings.pop() if readings else None


def time_formats(texts: Sequence[str]) -> list[str]:
    """The formats that read every cell that any format reads."""
    fitting = FORMATS
    for text in texts:
        fitting = [layout for layout in fitting if seconds(text, layout) is not None] or fitting
        if len(fitting) == 1 or fitting is FORMATS:
            return [] if fitting is FORMATS else fitting
    return fitting if texts else []


@lru_cache(1024)
def _formats_like(shape: str) -> list[str]:
    """Trying every format is slow, and dates that differ only in their digits have the same few."""
    return [layout for layout in FORMATS if seconds(shape, layout) is not None]


def _plain(text: str) -> str:
    return GROUPING.sub("", text).replace("\u2212", "-")


def _unix(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
