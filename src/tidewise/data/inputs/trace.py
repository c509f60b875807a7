"""Traffic traces: a row for each arrival, as in an access log, or for each period, with a count or a rate."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats
from tidewise.data.cells.numbers import ABSENT, conversion, number, split_unit
from tidewise.data.inputs.series import common_period, on_a_grid, series_of
from tidewise.data.sql.columns import numbers, numbers_or_nan, seconds
from tidewise.data.sql.table import Table, open_table

TIMES = ("timestamp", "period", "arrival", "datetime", "date", "minute", "seconds", "second", "ts", "t")
LOGGED_TIMES = ("@timestamp", "time_local", "time_iso8601", "msec", "start_time", "startutc", "_time")
TIME = {"time": (*TIMES, *LOGGED_TIMES)}
COUNT = {"count": ("requests", "arrivals", "hits")}
RATE = {"rate": ("qps", "rps", "req/s", "requests/s", "requests_per_second", "requests per second")}
PATH = {"path": ("request_uri", "uri", "url", "requestpath", "request")}
PER_SECOND = ("req/s", "reqps", "rps", "qps", "ops/s", "/s")  # as dashboards print a rate
MAX_SERIES_COLUMNS = 256


@dataclass(frozen=True)
class Trace:
    times_s: Floats  # rising, from 0
    counts: Floats | None = None  # requests in the period that starts at each time, or with no period at that time
    period_s: float = 0.0
    paths: list[str] | None = None  # of each arrival, with its query


def read_trace(path: Path, rate: str | None = None, count: str | None = None, paths: bool = False) -> Trace:
    """`rate` names the columns of requests a second, or `count` those of requests in a period, with commas between."""
    if rate and count:
        raise InputError("give --rate or --count, not both")
    with open_table(path, TIME, {**COUNT, **RATE, **(PATH if paths else {})}) as table:
        times_s = seconds(table, "time")
        names = [name.strip() for name in table.layout.names if name.strip()]
        if not (rate or count):
            count = table.name_of("count") if "count" in table else None
            rate = table.name_of("rate") if "rate" in table and not count else None
        if paths and (rate or count or "path" not in table):
            raise InputError(
                f"--paths needs an access log, or a row for each request with a column 'path', and {path} is neither"
            )
        arrivals = _arrivals(times_s, table.texts("path").tolist() if paths else None)
        others = [name for name in names if name != table.name_of("time")][:MAX_SERIES_COLUMNS]
        if not (rate or count) and (paths or not others or table.layout.kind == "access"):
            return arrivals
    with open_table(path, {}, {name.casefold(): () for name in others} | TIME) as table:
        if rate or count:
            return _periods(table, times_s, rate or count or "", bool(rate))
        _refuse_periods(table, times_s)
    return arrivals


def read_parameters(path: Path) -> list[dict[str, str]]:
    """Each row's cells by column name, to be sent as a request's query."""
    with open_table(path, {}, rest=True) as table:
        columns = [table.texts(column) for column in table.columns]
        return [dict(zip(table.columns, row, strict=True)) for row in zip(*columns, strict=True)]


def _arrivals(times_s: Floats, targets: list[str] | None) -> Trace:
    """A server's clock gives whole seconds, so requests that share one are spread over it."""
    order = np.argsort(times_s, kind="stable")
    times_s, logged = times_s[order], times_s.min() > 1e8 and (times_s == times_s.round()).all()
    times_s = times_s - times_s[0]
    if logged:
        _, firsts, places, counts = np.unique(times_s, return_index=True, return_inverse=True, return_counts=True)
        times_s = times_s + (np.arange(len(times_s)) - firsts[places]) / counts[places]
    return Trace(times_s, paths=None if targets is None else [_path_of(targets[row]) for row in order.tolist()])


def _path_of(target: str) -> str:
    """Of `/a?b`, `GET /a?b HTTP/1.1` or a whole URL. It never leads to another host."""
    target = next((word for word in target.split() if "/" in word), "/")
    try:
        parts = urlsplit(target if "://" in target[:9] else "//host" + target * target.startswith("/"))
    except ValueError:
        return "/"
    return (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


def _periods(table: Table, times_s: Floats, named: str, rates: bool) -> Trace:
    columns = [name.strip().casefold() for name in ([named] if named.strip().casefold() in table else named.split(","))]
    for column in (column for column in columns if column not in table):
        found = ", ".join(repr(name[:40]) for name in table.layout.names[:20])
        raise InputError(
            f"{table.path} has no column {column!r}, which --{'rate' if rates else 'count'} names; it has {found}"
        )
    amounts = sum(_amounts(table, column, rates) for column in columns)
    assert isinstance(amounts, np.ndarray)
    times_s = times_s - times_s.min()
    if not np.ptp(times_s):
        raise InputError(f"{table.path} has figures for one time only, which does not say how long a period is")
    labels = [table.coded(column, allow_empty=True).codes for column in _kinds(table)[1] if column not in columns]
    return Trace(*on_a_grid(times_s, amounts, series_of(times_s, labels), rates))


def _amounts(table: Table, column: str, rates: bool) -> Floats:
    """A dashboard leaves a cell empty where a series has no figure, and may print `1.2K req/s`."""
    name = table.sql(column)
    if table.is_text(column) and rates:
        table.replace(column, rf"nullif(regexp_replace({name}, '\s*({'|'.join(PER_SECOND)})$', '', 'i'), '')")
    values = numbers_or_nan(table, column)
    if np.isfinite(values).all():
        return numbers(table, column, signed=False)
    absent = np.isin(table.texts(column), (*ABSENT, "undefined"))
    table.refuse(~absent & ~((values >= 0) & (values < np.inf)), "expected a number of zero or more", column)
    return np.where(absent, 0.0, values)


def _kinds(table: Table) -> tuple[list[str], list[str]]:
    """Besides the time: the columns of numbers, and those that may say which series a row is of."""
    amounts, labels = list[str](), list[str]()
    for column in (column for column in table.columns if column != "time"):
        texts = table.different(column, "true", 100)
        (amounts if texts and all(map(_is_amount, texts)) else labels).append(column)
    return amounts, labels


def _is_amount(text: str) -> bool:
    digits, unit = split_unit(text.split()[0] if text.endswith(PER_SECOND) else text)
    try:
        number(digits, "," if "," in digits[-3:] else ".")
    except ValueError:
        return text in ABSENT
    return conversion(unit, "") is not None or unit in PER_SECOND


def _refuse_periods(table: Table, times_s: Floats) -> None:
    """Real arrivals come unevenly. Rows that come like clockwork beside a number are a dashboard's."""
    amounts, labels = _kinds(table)
    if not amounts or len(times_s) < 5:
        return
    series = series_of(times_s, [table.coded(column, allow_empty=True).codes for column in labels])
    if period_s := common_period(times_s, series):
        names = ",".join(map(table.name_of, amounts[:10]))
        raise InputError(
            f"{table.path} has a row about every {period_s:g} s, as a dashboard's export has. Pass --rate {names!r} "
            f"if that is requests a second, or --count {names!r} if it is requests in each period. "
            "If each row is one request, keep only the times"
        )
