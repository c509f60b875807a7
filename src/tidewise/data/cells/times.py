"""Times as people write them. What could be read two ways is refused."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

from tidewise.data.cells.numbers import ABSENT

EPOCH_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))  # above these sizes a Unix time is in ns, us or ms
SERIAL_DAYS = 32_874, 54_789  # 1990 to 2050, as spreadsheets count
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %I:%M:%S.%f %p")
DAYS = (
    *("%d/%m/%y", "%d/%m/%Y", "%d-%m-%Y", "%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y", "%d.%m.%y", "%d.%m.%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%Y-%m-%d", "%Y/%m/%d"),
)
SERVERS = ("%d/%b/%Y:%H:%M:%S", "%d/%b/%Y:%H:%M:%S.%f", "%a, %d %b %Y %H:%M:%S")  # access logs, and HTTP's own
FORMATS = [*(day + clock for day in DAYS for clock in CLOCKS), *SERVERS]
ZONE = re.compile(
    r"(?P<clock>\d:\d\d(?:[.,]\d{1,6})?)\d*(?P<half> ?[AP]M)? ?"
    r"(?:(?:UTC|GMT)?(?P<hours>[-+]\d\d?):?(?P<minutes>\d\d)?(?: [A-Z]{3,4})?|UTC|GMT|Z|(?P<name>[A-Z]\w+(?:/\w+)+))?$",
    re.IGNORECASE | re.ASCII,
)
EXPECTED = "expected a time such as 2026-01-31 14:05:00, or Unix time"


def read_time(text: str, layout: str | None) -> float:
    """Unix time, or NaN for a cell that stands for none. `layout` is its file's. Raises ValueError, saying why."""
    if (value := plain_seconds(text)) is None:
        value = seconds(text, layout) if layout else own_seconds(text)
    if value is None:
        raise ValueError(EXPECTED)
    return value


def plain_seconds(text: str) -> float | None:
    """Unix time, if the cell is ISO 8601 or a Unix time in any unit. With no zone it is UTC.

    A number that could be a spreadsheet's day number is neither.
    """
    if text in ABSENT:
        return math.nan
    try:
        if text[4:5] == "-":
            local, zone = _split_zone(text)
            return _unix(datetime.fromisoformat(local), zone)
        value = float(text)
    except ValueError:
        return None
    value /= epoch_unit(value)
    return value if abs(value) < EPOCH_UNITS[-1][0] and not SERIAL_DAYS[0] < value < SERIAL_DAYS[1] else None


def epoch_unit(value: float) -> float:
    """How many of a Unix time's units make a second."""
    return next((unit for size, unit in EPOCH_UNITS if value > size), 1.0)


def seconds(text: str, layout: str) -> float | None:
    """A zone may follow what the layout reads."""
    try:
        local, zone = (text, UTC) if re.search("%[zZ]|Z$|UTC$|GMT$", layout) else _split_zone(text)
        return _unix(datetime.strptime(local, layout), zone)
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


def file_format(texts: Sequence[str]) -> str | None:
    """The format of a column's dates, if its cells leave just one."""
    fitting = time_formats([text for text in texts if plain_seconds(text) is None])
    return fitting[0] if len(fitting) == 1 else None


@lru_cache(1024)
def _formats_like(shape: str) -> list[str]:
    """Trying every format is slow, and dates that differ only in their digits have the same few."""
    return [layout for layout in FORMATS if seconds(shape, layout) is not None]


def _split_zone(text: str) -> tuple[str, tzinfo]:
    """Digits past the microsecond go too."""
    if not (found := ZONE.search(text)):
        return text, UTC
    local = text[: found.end("clock")] + (found["half"] or "")
    if hours := found["hours"]:
        return local, timezone(timedelta(hours=int(hours), minutes=int(hours[0] + (found["minutes"] or "0"))))
    try:
        return local, ZoneInfo(found["name"]) if found["name"] else UTC
    except (KeyError, OSError):
        raise ValueError(EXPECTED) from None


def _unix(moment: datetime, zone: tzinfo) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()
