"""Traffic traces: one row per arrival, or one per period with a count."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats
from tidewise.data.sql.columns import numbers, seconds
from tidewise.data.sql.table import open_table

TIME = {"time": ("timestamp", "period", "arrival", "datetime", "date", "minute", "seconds", "second", "ts", "t")}
COUNT = {"count": ("requests", "arrivals", "hits")}


@dataclass(frozen=True)
class Trace:
    times_s: Floats  # rising, from 0
    counts: Floats | None = None  # requests in the period that starts at each time, or with no period at that time
    period_s: float = 0.0


def read_trace(path: Path) -> Trace:
    with open_table(path, TIME, COUNT) as table:
        times_s = seconds(table, "time")
        order = np.argsort(times_s, kind="stable")
        times_s = times_s[order] - times_s[order[0]]
        if "count" not in table:
            if len(table.layout.names) > 1 and len(times_s) > 4 and np.ptp(np.diff(times_s)) == 0 < times_s[1]:
                raise InputError(f"{path} has evenly spaced times, like counts per period; name that column 'count'")
            return Trace(times_s)
        counts = numbers(table, "count", signed=False)[order]
    gaps_s = np.diff(np.unique(times_s))
    if not len(gaps_s):
        raise InputError(f"{path} has counts for one time only, which does not say how long a period is")
    # Traces leave out periods with no traffic, so a long gap is not a long period.
    lengths, often = np.unique(gaps_s.round(6), return_counts=True)
    return Trace(times_s, counts, float(lengths[often.argmax()]))


def read_parameters(path: Path) -> list[dict[str, str]]:
    """Each row's cells by column name, to be sent as a request's query."""
    with open_table(path, {}, rest=True) as table:
        columns = [table.texts(column) for column in table.columns]
        return [dict(zip(table.columns, row, strict=True)) for row in zip(*columns, strict=True)]
