"""A table's column as numbers or times. DuckDB casts the plainest cells, and the rules in `cells/` read the rest."""

import math
from collections.abc import Callable

import numpy as np

from tidewise.allocate.problem import Floats
from tidewise.data.cells import times
from tidewise.data.cells.numbers import EVIDENCE, decimal_mark, file_mark, number
from tidewise.data.sql.table import Table

PLAIN = r"-?\d+(MARK\d+)?([eE][-+]?\d+)?"
ISO = r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z| UTC|[-+][01]\d:[0-5]\d)?)?"
NO_NUMBER = r"^[\pL_]+[\pL\d_-]*\d"  # an ID such as u17, of which a column may have millions


def numbers_or_nan(table: Table, column: str, unit: str = "") -> Floats:
    return _numbers(table, column, unit)[0]


def numbers(table: Table, column: str, signed: bool = True) -> Floats:
    values, faults = _numbers(table, column, "")
    for row in np.flatnonzero(~np.isfinite(values))[:1].tolist():
        raise table.error(row, faults.get(table.text(row, column), "expected a finite number"), column)
    if not signed:
        table.refuse(values < 0, "it cannot be negative", column)
    return values


def seconds(table: Table, column: str) -> Floats:
    """Dates as Unix time. Plain numbers are seconds, or Unix time in a unit that their size gives away."""
    text = f"{table.sql(column)}::varchar"
    if table.scalar(rf"select regexp_full_match({text}, '[-+]?\d*([.,]\d+)?([eE][-+]?\d+)?') from t limit 1"):
        values = numbers(table, column)
        if times.SERIAL_DAYS[0] < values.min() and values.max() < times.SERIAL_DAYS[1]:
            raise table.error(0, "it could be a spreadsheet's day number, so use dates, or seconds from 0", column)
        return values / times.epoch_unit(values.min())
    plain = f"case when regexp_full_match({text}, '{ISO}') then epoch(try_cast({text} as timestamptz)) end"
    layout = times.file_format(table.different(column, f"{plain} is null"))
    values, faults = _read(table, column, plain, lambda cell: times.read_time(cell, layout))
    for row in np.flatnonzero(np.isnan(values))[:1].tolist():
        fault = faults.get(table.text(row, column), times.EXPECTED)
        raise table.error(row, fault.partition(", or give")[0], column)  # these files have no spec
    return values


def _numbers(table: Table, column: str, unit: str) -> tuple[Floats, dict[str, str]]:
    name = table.sql(column)
    if not table.is_text(column):
        return table.array(f"coalesce(try_cast({name} as double), 'nan'::double)"), {}
    mark = _decimal_mark(table, column)
    pattern = PLAIN.replace("MARK", f"[{mark or '.'}]")
    cell = f"replace({name}, ',', '.')" if mark == "," else name
    plain = f"""case when regexp_full_match({name}, '{pattern}') then try_cast({cell} as double)
        when regexp_matches({name}, '{NO_NUMBER}') then 'nan'::double end"""
    return _read(table, column, plain, lambda text: number(text, mark, unit))


def _read(table: Table, column: str, plain: str, read: Callable[[str], float]) -> tuple[Floats, dict[str, str]]:
    """`read` gets each different cell for which the SQL in `plain` is null. Also returns why it refused any."""
    found = table.array(f"coalesce({plain}, 'nan'::double)")
    if not np.isnan(found).any():
        return found, {}
    rows, texts = table.where(column, f"{plain} is null")
    values, faults = dict[str, float](), dict[str, str]()
    for text in set(texts):
        try:
            values[text] = read(text)
        except ValueError as error:
            faults[text] = str(error)
    found = found.copy()
    found[rows] = [values.get(text, math.nan) for text in texts]
    return found, faults


def _decimal_mark(table: Table, column: str) -> str | None:
    """By the column's own cells, else by the whole file's."""

    def marked(name: str) -> list[str]:
        return table.different(name, rf"regexp_matches({table.sql(name)}::varchar, '^[^\pL\[]*[.,]')", EVIDENCE)

    if not (own := marked(column)):
        return None
    others = (text for other in table.columns if table.is_text(other) for text in marked(other))
    return decimal_mark(own) or file_mark(list(others), table.layout.separator)
