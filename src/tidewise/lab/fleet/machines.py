"""A simulated fleet's machines, which replay the traces. A trace that is too short starts over."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tidewise.allocate.problem import Floats
from tidewise.control.fleet.capacity import DAY_S, HOUR_S, PRICES, Kind, Nodes, Pool, Shape
from tidewise.control.yielding import SATURATED
from tidewise.data.inputs.supply import Lives, Series, Supply

STEP_S = 300.0
DAY_STEPS = int(DAY_S // STEP_S)
NODE = Shape(64)
# Of the mean demand: what dedicated machines hold, and the mean supply of the two kinds that are held under a third.
DEDICATED, IDLE, TIDAL = 1.3, 0.2, 0.12
TIDE_S = 8 * HOUR_S
REGION_SHIFT_S = 1.5 * HOUR_S  # between one region's day and the next one's
LOAD_SPREAD, PHASE_SPREAD_S = (0.6, 1.4), 2 * HOUR_S  # the traces are means, and services differ from them by this
STARVED = 0.5  # with less than this share of their cores, a node's jobs are paused long enough for an eviction


@dataclass(frozen=True)
class Scene:
    cores: int  # in all pools
    jobs: int
    days: int = 14  # over which they arrive
    first_day: int = 0  # of the traces
    spot: float = 2.5  # the preemptible pools when all are up, beside the mean demand
    seed: int = 0


class Machines:
    def __init__(self, supply: Supply, scene: Scene) -> None:
        random, self._first = np.random.default_rng([scene.seed, 0]), scene.first_day * DAY_STEPS
        self.regions = sorted({lives.region for lives in supply.spot.values()} - {""}) or ["one"]
        self._use = [_stepped(series) for series in supply.use.values()]
        self._carbon = _stepped(next(iter(supply.carbon.values())))
        spare = 1 - float(np.mean([use.mean() for use in self._use]))
        sizes = {"dedicated": DEDICATED, "idle": IDLE / max(spare, 0.05), "tidal": TIDAL * DAY_S / TIDE_S}
        self.demand_cores = scene.cores / (sum(sizes.values()) + scene.spot)
        pools, counts, shifts_s = [], [], []
        for place, region in enumerate(self.regions):
            kind: Kind
            for kind in ("dedicated", "tidal", "idle"):
                opens_s = place * REGION_SHIFT_S
                window = (opens_s % DAY_S, (opens_s + TIDE_S) % DAY_S) if kind == "tidal" else None
                pools.append(Pool(f"{region} {kind}", kind, PRICES[kind], region, window))
                counts.append(sizes[kind] / len(self.regions))
                shifts_s.append(opens_s)
        self._spot = {}
        for place, (name, lives) in enumerate(supply.spot.items()):
            self._spot[len(pools)] = _life_numbers(lives)
            region = lives.region or self.regions[place % len(self.regions)]
            pools.append(Pool(name, "preemptible", PRICES["preemptible"], region))
            counts.append(scene.spot / len(supply.spot))
        self.nodes = nodes = Nodes(pools)
        bounds = np.round(np.cumsum([0, *counts]) * self.demand_cores / NODE.cores).astype(int)
        for pool, count in enumerate(np.diff(bounds).tolist()):
            nodes.add(pool, NODE, {"region": pools[pool].region}, count)
        self.idle = np.flatnonzero([pools[pool].kind == "idle" for pool in nodes.pool])
        shifts = np.array(shifts_s)[nodes.pool[self.idle]] + random.normal(0, PHASE_SPREAD_S, len(self.idle))
        self._offsets = DAY_STEPS * random.integers(366, size=len(self.idle)) - (shifts // STEP_S).astype(int)
        self._loads = random.uniform(*LOAD_SPREAD, len(self.idle))
        self._lives = np.zeros(len(nodes), int)
        self.lost = np.zeros(len(nodes), bool)  # in the last step, without notice

    def advance(self, step: int) -> None:
        """Set the nodes as they are at that step, which is all that a planner gets to see of the traces."""
        nodes, at, lives = self.nodes, self._first + step, np.ones(len(self.nodes), int)
        for pool, numbers in self._spot.items():
            lives[nodes.members[pool]] = np.resize(numbers[at % len(numbers)], len(nodes.members[pool]))
        self.lost = (self._lives > 0) & (lives != self._lives)
        # A machine that was replaced within the step is down for it, so that its jobs are seen to lose it.
        lives[self.lost] = 0
        nodes.since_s[lives != self._lives] = step * STEP_S
        nodes.up, self._lives = lives > 0, lives
        use = np.empty(len(self.idle))
        for place, trace in enumerate(self._use):
            mine = slice(place, None, len(self._use))
            use[mine] = trace[(at + self._offsets[mine]) % len(trace)] * self._loads[mine]
        nodes.spare[self.idle] = NODE.cores * np.where(use > SATURATED, 0, 1 - use)
        nodes.pressed = nodes.spare < STARVED * nodes.held[:, 0]

    def grams_per_kwh(self, step: int) -> float:
        return float(self._carbon[(self._first + step) % len(self._carbon)])

    def lent_cores(self, step: int) -> float:
        """What the idle and tidal pools offer."""
        nodes = self.nodes
        lent = (pool for pool, each in enumerate(nodes.pools) if each.window and each.open_for_s(step * STEP_S))
        return float(nodes.spare[self.idle].sum() + NODE.cores * sum(len(nodes.members[pool]) for pool in lent))


def _stepped(series: Series) -> Floats:
    """Over whole days where it has any, so that the time of day holds when it starts over."""
    steps = int(series.times_s[-1] // STEP_S) + 1
    steps = (steps + DAY_STEPS // 20) // DAY_STEPS * DAY_STEPS or steps
    latest = np.searchsorted(series.times_s, STEP_S * np.arange(steps), "right") - 1
    return series.values[np.maximum(latest, 0)]


def _life_numbers(lives: Lives) -> NDArray[np.int32]:
    """For each step and slot, which machine is there, or 0."""
    slots = max((slot for slot, _, _ in lives.rows), default=0) + 1
    numbers = np.zeros((int(lives.length_s // STEP_S), slots), np.int32)
    for number, (slot, start_s, end_s) in enumerate(lives.rows, 1):
        numbers[int(-(-start_s // STEP_S)) : int(-(-end_s // STEP_S)), slot] = number
    return numbers
