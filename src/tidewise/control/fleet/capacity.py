"""Pools, their nodes, the virtual clusters over them, and the books of who holds what."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

HOUR_S, DAY_S = 3600, 86_400

Kind = Literal["dedicated", "tidal", "preemptible", "idle"]
PRICES: dict[Kind, float] = {"dedicated": 1.0, "tidal": 0.5, "preemptible": 0.35, "idle": 0.25}  # of a core-hour

Seats = dict[int, int]
"""How many of a job's tasks each node has."""
Tags = tuple[tuple[str, str], ...]


class Shape(NamedTuple):
    cores: float
    gpus: float = 0.0
    memory_mb: float = 0.0


SHARD = Shape(1.0)


@dataclass
class Pool:
    name: str
    kind: Kind
    price: float
    region: str = ""
    window: tuple[float, float] | None = None  # it opens and closes at these seconds of the day in UTC
    grams_per_kwh: Sequence[float] = ()  # expected in each hour of the day in UTC

    def open_for_s(self, now_s: float) -> float:
        """0 while it is closed."""
        if self.window is None:
            return math.inf
        opens_s, closes_s = self.window
        return max((closes_s - opens_s) % DAY_S - (now_s - opens_s) % DAY_S, 0.0)


@dataclass(eq=False)
class Cluster:
    """A quota, by the pool's number. A pool that `cores` does not name is closed to it."""

    cores: Mapping[int, float]
    gpus: Mapping[int, float] = field(default_factory=dict)
    held_cores: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    held_gpus: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    def room(self, pool: int, shape: Shape) -> float:
        """For so many more tasks."""
        room = (self.cores.get(pool, 0.0) - self.held_cores[pool]) / shape.cores
        return min(room, (self.gpus.get(pool, math.inf) - self.held_gpus[pool]) / shape.gpus) if shape.gpus else room


@dataclass(eq=False, slots=True)
class Workload:
    """A job, as the planner sees it. One with shards is elastic: it runs with any number of its workers,
    and each can move alone."""

    id: int
    cluster: Cluster
    shape: Shape  # of one worker
    workers: int = 1
    shards: int = 0
    priority: int = 0
    tags: Tags = ()
    data_region: str = ""
    green: bool = False
    resumes: bool = True  # else each move loses all its work
    deadline_s: float = math.inf
    restart_s: float = 0.0
    # Whoever runs it keeps these four up to date.
    left_s: float = math.inf  # at full speed, if known
    unsaved_s: float = 0.0
    at_risk_s: float = 0.0  # the most work that the loss of a node can cost
    waiting_since_s: float = math.inf
    # The planner's.
    seats: Seats = field(default_factory=dict)
    homes: Seats = field(default_factory=dict)  # of its shards
    shunned: dict[int, float] = field(default_factory=dict)  # nodes that it keeps off, and until when
    review_s: float = -math.inf
    reason: str = ""  # why it waits
    cause: str = ""  # why it last moved


class Nodes:
    """A column for each fact, since there may be ten thousand. Whoever watches the nodes keeps them true."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = pools
        self.pool = np.zeros(0, np.intp)
        self.size, self.held = np.zeros((0, 3)), np.zeros((0, 3))  # as in Shape
        self.spare = np.zeros(0)  # the cores that jobs can have now; NaN if that was not measured
        self.since_s = np.zeros(0)  # when it last came up
        self.up = np.zeros(0, bool)  # and not under notice
        self.pressed = np.zeros(0, bool)  # its service has kept the jobs paused, so one of them must go
        self.tags: list[Mapping[str, str]] = []
        self.guests: list[dict[Workload, None]] = []  # in order of arrival, so that a plan can be repeated
        self.members = [np.zeros(0, np.intp) for _ in pools]

    def __len__(self) -> int:
        return len(self.pool)

    def add(self, pool: int, size: Shape, tags: Mapping[str, str], count: int = 1) -> int:
        """Returns the number of the first. They are down."""
        first = len(self)
        self.pool = np.append(self.pool, [pool] * count)
        self.size, self.held = np.vstack([self.size, *[size] * count]), np.vstack([self.held, np.zeros((count, 3))])
        self.spare = np.append(self.spare, np.full(count, size.cores))
        self.since_s = np.append(self.since_s, np.zeros(count))
        self.up, self.pressed = (np.append(each, np.zeros(count, bool)) for each in (self.up, self.pressed))
        self.tags += [tags] * count
        self.guests += [{} for _ in range(count)]
        self.members[pool] = np.flatnonzero(self.pool == pool)
        return first

    def seat(self, job: Workload, seats: Seats, homes: Seats) -> None:
        """In place of those that it had."""
        self._book(job, -1)
        job.seats, job.homes = seats, homes
        self._book(job, 1)

    def _book(self, job: Workload, sign: int) -> None:
        for seats, shape in ((job.seats, job.shape), (job.homes, SHARD)):
            for node, count in seats.items():
                pool = self.pool.item(node)
                job.cluster.held_cores[pool] += sign * count * shape.cores
                job.cluster.held_gpus[pool] += sign * count * shape.gpus
                for column, amount in enumerate(shape):
                    if amount:
                        self.held[node, column] += sign * count * amount
                if sign > 0:
                    self.guests[node][job] = None
                else:
                    self.guests[node].pop(job, None)


def matches(tags: Mapping[str, str], wanted: Tags) -> bool:
    """A value is a path, and stands for all below it: hardware=gpu matches gpu/a100."""
    return all(f"{tags.get(key, '')}/".startswith(f"{value}/") for key, value in wanted)
