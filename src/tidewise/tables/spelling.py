"""Numbers and times in a stream of cells, as people write them. What could be read two ways is refused."""

import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from tidewise.tables.cells import CALENDARS, CLOCKS, EITHER, EPOCH_UNITS, SERIAL_DAYS, number_pattern

ABSENT = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None", "\\N", "?", "-")
NUMBERS = {mark: re.compile(number_pattern(mark)) for mark in ".,"}
GROUPING = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3})|\s*[$€£¥]\s*")
AMBIGUOUS = re.compile(EITHER)
FORMATS = [day + clock.replace("%n", "%f") for days in CALENDARS for day in days for clock in CLOCKS]


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that most of the cells which can be read only one way use."""
    lead = sum(bool(NUMBERS[","].fullmatch(text)) - bool(NUMBERS["."].fullmatch(text)) for text in map(_plain, texts))
    return None if not lead else "," if lead > 0 else "."


def number(text: str, mark: str | None) -> float:
    """NaN for a cell that stands for none. Raises ValueError, saying why."""
    if text in ABSENT:
        return math.nan
    text = _plain(text)
    if mark is None and "," in text and AMBIGUOUS.fullmatch(text):
        raise ValueError("that could be decimals or thousands, so write the column with a decimal point only")
    mark = mark or "."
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


def time_formats(texts: Sequence[str]) -> list[str]:
    """The formats that read every cell that any format reads. More than one is left only if they disagree."""
    fitting = FORMATS
    for text in texts:
        fitting = [layout for layout in fitting if seconds(text, layout) is not None] or fitting
        if len(fitting) == 1 or fitting is FORMATS:
            return [] if fitting is FORMATS else fitting
    return list({tuple(seconds(text, layout) for text in texts): layout for layout in fitting}.values())


def _plain(text: str) -> str:
    return GROUPING.sub("", text).replace("\u2212", "-")


def _unix(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
