"""Traces of a fleet's supply: spot machines coming and going, a service's use of its cores, and the grid's carbon."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats
from tidewise.contracts.stored import read_json
from tidewise.data.inputs.trace import TIME
from tidewise.data.sql.columns import numbers, seconds
from tidewise.data.sql.table import open_table

MAX_BYTES, MAX_FILES, MAX_SLOTS, LONGEST_S = 2**26, 200, 1000, 2 * 366 * 86_400
USE_STEP_S, LEAST_S = 300.0, 3600.0
TABLES = (".csv", ".tsv", ".txt")
USE = {"cpu": ("cpu_util_percent", "cpu util percent", "avg_cpu", "avg cpu", "cpu_percent", "use")}
CARBON = {"carbon": ("avg_ci", "avg ci", "carbon_intensity", "carbon intensity", "intensity", "grams_per_kwh")}
EVENT = re.compile(
    r"""[\s"]*(\d+(?:\.0+|(?:\.\d+)?e\+?\d\d?)?)[\s",;|]+(add|remove)[\s",;|]+([^",;|]*[^\s",;|])[\s",;|]*""",
    re.IGNORECASE,
)


class Lives(NamedTuple):
    """Each row is a slot, and a machine's start and end in it. A zone that comes and goes as one has a single slot."""

    rows: list[tuple[int, float, float]]
    length_s: float
    region: str


class Series(NamedTuple):
    times_s: Floats  # rising. A service's start from 0, and carbon's from a midnight in UTC
    values: Floats


@dataclass
class Supply:
    spot: dict[str, Lives] = field(default_factory=dict)
    use: dict[str, Series] = field(default_factory=dict)  # from 0 to 1
    carbon: dict[str, Series] = field(default_factory=dict)  # grams of CO2 a kWh


class _Metadata(BaseModel):
    gap_seconds: float = Field(ge=1, le=86_400)


class Zone(BaseModel):
    metadata: _Metadata
    data: list[NonNegativeInt] = Field(min_length=1)


def read_supply(folder: Path) -> Supply:
    """A file's name says what it is: JSON is a zone, tables have cpu or carbon in theirs, and others are events."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    found = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    paths = sorted(path for path in found if path.suffix.lower() in (".json", *TABLES) and path.name[0] != ".")
    if not 0 < len(paths) <= MAX_FILES:
        raise InputError(f"{folder} has {len(paths):,} CSV and JSON files; expected from 1 to {MAX_FILES} traces")
    supply = Supply()
    for path in paths:
        name = path.relative_to(folder).as_posix()
        if path.suffix.lower() == ".json":
            supply.spot[name] = _zone(path)
        elif "cpu" in path.name.lower():
            supply.use[name] = _use(path)
        elif "carbon" in path.name.lower():
            supply.carbon[name] = _carbon(path)
        else:
            supply.spot[name] = _events(path)
    return supply


def _zone(path: Path) -> Lives:
    """Each sample is the number of machines that could be had. The file's name starts with the zone's."""
    zone = read_json(Zone, path, MAX_BYTES)
    counts, gap_s, rows = np.array(zone.data), zone.metadata.gap_seconds, []
    if counts.max() > MAX_SLOTS:
        raise InputError(f"{path} has a count of {counts.max():,}; the limit is {MAX_SLOTS:,}")
    for slot in range(counts.max()):
        edges = gap_s * np.flatnonzero(np.diff(counts > slot, prepend=False, append=False))
        rows += [(slot, start_s, end_s) for start_s, end_s in edges.reshape(-1, 2).tolist()]
    return Lives(rows, _length_s(path, gap_s * len(counts)), re.sub(r"(?<=\d)-?[a-z]$", "", path.stem.split("_")[0]))


def _events(path: Path) -> Lives:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
    events = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if found := EVENT.fullmatch(line[:500]):
            events.append((float(found[1]) / 1000, found[2].lower() == "add", found[3]))
        elif line.strip(' \t",;|') and (
            events or re.search(r"\b(add|remove)\b", line.lower())
        ):  # else a title or a header
            raise InputError(f"{path}, line {number}: expected milliseconds, add or remove, and a node's name")
    if not events:
        raise InputError(f"{path} has no line such as 60000,add,node1; if it is of CPU use or carbon, name it so")
    events.sort(key=lambda event: event[0])
    first_s, length_s = events[0][0], _length_s(path, events[-1][0] - events[0][0])
    rows, up = [], dict[str, tuple[int, float]]()
    for time_s, added, node in events:
        if added and node not in up:
            if len(up) == MAX_SLOTS:
                raise InputError(f"{path} has over {MAX_SLOTS:,} nodes at once, which is the limit")
            up[node] = min(set(range(len(up) + 1)) - {slot for slot, _ in up.values()}), time_s - first_s
        elif not added and node in up:
            rows.append((*up.pop(node), time_s - first_s))
    return Lives([*rows, *((*each, length_s) for each in up.values())], length_s, "")


def _use(path: Path) -> Series:
    """A row every five minutes, unless it has times. Shares of 1, or percentages."""
    with open_table(path, USE, TIME) as table:
        values = numbers(table, "cpu", signed=False)
        table.refuse(values > 100, "expected a share of 1, or a percentage", "cpu")
        times_s = seconds(table, "time") if "time" in table else USE_STEP_S * np.arange(len(values))
    order = np.argsort(times_s, kind="stable")
    _length_s(path, float(np.ptp(times_s)))
    return Series(times_s[order] - times_s.min(), values[order] / (100 if values.max() > 1 else 1))


def _carbon(path: Path) -> Series:
    with open_table(path, {**TIME, **CARBON}) as table:
        known = table.array(f"{table.sql('carbon')} is not null")
        if not known.any():
            raise InputError(f"{path} has no figure for carbon")
        table.keep(known)
        times_s, values = seconds(table, "time"), numbers(table, "carbon", signed=False)
    order = np.argsort(times_s, kind="stable")
    _length_s(path, float(np.ptp(times_s)))
    return Series(times_s[order] - times_s.min() // 86_400 * 86_400, values[order])


def _length_s(path: Path, length_s: float) -> float:
    if not LEAST_S <= length_s <= LONGEST_S:
        raise InputError(f"{path} covers {length_s / 3600:,.1f} hours; expected from one hour to two years")
    return length_s
