"""The log that `plan` reads: one row per request and tier, with its value and cost."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats, Ints
from tidewise.contracts.curves import tier_key
from tidewise.contracts.durable import replacing
from tidewise.data.files.layout import MAX_ROWS
from tidewise.data.sql.columns import numbers
from tidewise.data.sql.table import Coded, Table, database, open_table

MAX_TIERS = 256


@dataclass(frozen=True)
class PlanLog:
    tiers: list[str]  # cheapest first
    values: Floats  # (requests, tiers)
    costs: Floats
    stands_for: Ints | None = None
    """Where requests lack tiers: the column that each cell repeats, which is its own if it was in the log."""

    def gaps(self) -> str | None:
        """A warning if requests lack tiers, which may also be a misspelling."""
        if self.stands_for is None:
            return None
        present = self.stands_for == np.arange(len(self.tiers))
        rarest = int(present.sum(axis=0).argmin())
        return (
            f"{(~present.all(axis=1)).sum():,} request(s) lack some tiers; a fixed tier gives them the next one down. "
            f"The rarest tier, {self.tiers[rarest]!r}, has {present[:, rarest].sum():,} row(s)."
        )


def read_plan_log(path: Path) -> PlanLog:
    with open_table(path, dict.fromkeys(("request", "tier", "value", "cost"), ())) as table:
        requests = table.identities("request")
        values, costs = numbers(table, "value"), numbers(table, "cost", signed=False)
        tiers, names = ordered_tiers(table, costs)
        refuse_repeats(table, requests, tiers, "request")
    shape = int(requests.max()) + 1, len(names)
    if shape[0] * shape[1] > min(MAX_ROWS, max(32 * len(requests), 1_000_000)):
        raise InputError(
            f"{path} has {shape[0]:,} requests and {shape[1]} tiers, but few rows; give each a row per tier"
        )
    rows = np.full(shape, -1)
    rows[requests, tiers] = np.arange(len(requests))
    if len(requests) == rows.size:
        return PlanLog(names, values[rows], costs[rows])
    # A tier that a request lacks stands for its next one down, or else for its lowest.
    columns = np.maximum.accumulate(np.where(rows >= 0, np.arange(shape[1]), -1), axis=1)
    columns = np.maximum(columns, (rows >= 0).argmax(axis=1)[:, None])
    rows = np.take_along_axis(rows, columns, axis=1)
    return PlanLog(names, values[rows], costs[rows], columns)


def ordered_tiers(table: Table, costs: Floats) -> Coded:
    """The column `tier`, coded from the cheapest on average to the dearest."""
    codes, spellings = table.coded("tier")
    keys = [tier_key(spelling) for spelling in spellings]
    usual = {keys[code]: spellings[code] for code in np.argsort(np.bincount(codes), kind="stable")}
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    codes, labels = np.array([places[key] for key in keys])[codes], [usual[key] for key in places]
    if len(labels) > MAX_TIERS:
        raise InputError(f"{table.path} has {len(labels):,} different tiers; the limit is {MAX_TIERS}")
    order = np.argsort(np.bincount(codes, costs) / np.bincount(codes), kind="stable")
    return Coded(np.argsort(order)[codes], [labels[code] for code in order])


def refuse_repeats(table: Table, requests: Ints, tiers: Ints, column: str) -> None:
    cells = requests * MAX_TIERS + tiers
    order = np.argsort(cells, kind="stable")
    if len(repeats := order[1:][np.diff(cells[order]) == 0]):
        row = int(repeats.min())
        pair = f"{column} {table.cell(row, column)} at tier {table.cell(row, 'tier')}"
        raise table.error(row, f"is a duplicate of {table.place(int((cells == cells[row]).argmax()))}: {pair}")


def write_plan_log(path: Path, log: PlanLog) -> None:
    """As Parquet, with the requests numbered from 0."""
    requests, tiers = np.indices(log.values.shape).reshape(2, -1)
    with database() as connection, replacing(path) as draft:
        connection.register("cells", {"r": requests, "t": tiers, "v": log.values.ravel(), "c": log.costs.ravel()})
        query = "select r as request, $tiers[t + 1] as tier, v as value, c as cost from cells"
        connection.sql(query, params={"tiers": log.tiers}).write_parquet(str(draft.absolute()))
