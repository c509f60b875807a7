"""Numbers and times as people write them. What could be read two ways is refused."""

import numpy as np

from tidewise.allocate.problem import Floats
from tidewise.data.sql.table import Table

EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 and 1.234
EPOCH_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))  # above these sizes a Unix time is in ns, us or ms
SERIAL_DAYS = 32_874, 54_789  # 1990 to 2050, as spreadsheets count
CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%n", " %I:%M %p", " %I:%M:%S %p", " %I:%M:%S.%n %p")
CALENDARS = (
    ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%Y"),
    ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y"),
    ("%d.%m.%y", "%d.%m.%Y"),
    ("%d %b %Y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%Y-%m-%d", "%Y/%m/%d"),
)


def numbers_or_nan(table: Table, column: str) -> Floats:
    return table.array(f"coalesce({_as_number(table, column)}, 'nan'::double)")


def numbers(table: Table, column: str, signed: bool = True) -> Floats:
    values = numbers_or_nan(table, column)
    table.refuse(~np.isfinite(values), "expected a finite number", column)
    if not signed:
        table.refuse(values < 0, "it cannot be negative", column)
    return values


def seconds(table: Table, column: str) -> Floats:
    """Dates as Unix time. Plain numbers are seconds, or Unix time in a unit that their size gives away."""
    text = f"{table.sql(column)}::varchar"
    if table.scalar(rf"select regexp_full_match({text}, '[-+]?\d*([.,]\d+)?([eE][-+]?\d+)?') from t limit 1"):
        values = numbers(table, column)
        if SERIAL_DAYS[0] < values.min() and values.max() < SERIAL_DAYS[1]:
            raise table.error(0, "it could be a spreadsheet's day number, so use dates, or seconds from 0", column)
        return values / next((unit for size, unit in EPOCH_UNITS if values.min() > size), 1.0)
    iso = rf"case when regexp_matches({text}, '^\d{{4}}') then try_cast({text} as timestamptz) end"
    readings = [_epochs(table, iso)]
    if np.isnan(readings[0]).any():
        layouts = [[day + clock for day in days for clock in CLOCKS] for days in CALENDARS]
        readings += [_epochs(table, f"try_strptime({text}, {formats!r})") for formats in layouts]
    readings.sort(key=lambda reading: np.isnan(reading).sum())
    table.refuse(np.isnan(readings[0]), "expected a time such as 2026-01-31 14:05:00, or seconds", column)
    if len(readings) > 1 and not np.isnan(readings[1]).any():
        table.refuse(readings[0] != readings[1], "day or month could come first, so write it as 2026-01-31", column)
    return readings[0]


def _epochs(table: Table, expression: str) -> Floats:
    return table.array(f"coalesce(epoch({expression}), 'nan'::double)")


def _as_number(table: Table, column: str) -> str:
    name = table.sql(column)
    if not table.is_text(column):
        return f"try_cast({name} as double)"
    semicolons = table.layout.separator == ";"
    if not semicolons and not table.scalar(f"select bool_or(try_cast({name} as double) is null) from t"):
        return f"{name}::double"
    mark = _decimal_mark(table, column)
    text = _unspaced(name)
    plain = f"replace(replace({text}, '{_other(mark)}', ''), ',', '.')"
    return f"case when regexp_full_match({text}, '{number_pattern(mark)}') then try_cast({plain} as double) end"


def _decimal_mark(table: Table, column: str) -> str:
    """By the column's own cells, else by the other columns', else by the convention of the separator."""
    text = _unspaced(table.sql(column))
    if mark := _shown_mark(table, column):
        return mark
    comma, point = (table.scalar(f"select bool_or(contains({text}, '{mark}')) from t") for mark in ",.")
    if not comma and not point:
        return "."
    others = {_shown_mark(table, other) for other in table.columns if other != column} - {None}
    if not comma and "," not in others:
        return "."
    if not point and (others == {","} or (not others and table.layout.separator == ";")):
        return ","
    doubt = "that could be decimals or thousands, so write the column without thousands separators"
    table.refuse(f"regexp_full_match({text}, '{EITHER}')", f"{doubt} and with a decimal point", column)
    return "."


def _shown_mark(table: Table, column: str) -> str | None:
    """The mark that most of the cells which can be read only one way use."""
    text = _unspaced(table.sql(column))
    comma, point = (f"regexp_full_match({text}, '{number_pattern(mark)}')" for mark in ",.")
    lead = table.scalar(f"select sum({comma}::int - {point}::int) from t")
    if not lead:
        lead = table.scalar(f"select {comma}::int - {point}::int from t where {comma} <> {point} limit 1")
    return None if not lead else "," if lead > 0 else "."


def number_pattern(mark: str) -> str:
    return rf"[-+]?([1-9]\d{{0,2}}([{_other(mark)}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?"


def _other(mark: str) -> str:
    return "." if mark == "," else ","


def _unspaced(name: str) -> str:
    """Without the spaces or apostrophes that group thousands, and with a plain minus."""
    grouping = r"[ ''\x{a0}\x{202f}\x{2019}](\d{3})"
    return rf"replace(regexp_replace({name}::varchar, '{grouping}', '\1', 'g'), chr(8722), '-')"
