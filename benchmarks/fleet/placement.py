"""Simulated: the speed of jobs with workers on spare capacity, placed at random and with each mechanism added.

python -m benchmarks.fleet.placement DATA [--first-day N] [--seed N] [--spot X] [--ends]
"""

import argparse
from pathlib import Path

import numpy as np

from tidewise.control.fleet.placement import Placement
from tidewise.control.fleet.planner import Planner
from tidewise.control.fleet.profiles import Profiles
from tidewise.data.inputs.supply import read_supply
from tidewise.lab.fleet.machines import STEP_S, Scene
from tidewise.lab.fleet.world import REVIEW_S, World

PLACEMENT = {
    "shards": "shards on stable nodes",
    "pattern": "nodes by their daily pattern",
    "survival": "pools by price and survival",
    "region": "region by supply and data",
    "moves": "moves to a better place",
}
TUNING = {"shares": "batch shares", "interval": "checkpoint interval"}
FIXED_EVERY_S = 1800.0


class Partial(Placement):
    """With a random choice, among the places that have room, for each mechanism that is off."""

    def __init__(self, nodes, on):
        super().__init__(nodes, Profiles(nodes), 0.0)
        self._on, self._random = on, np.random.default_rng(0)

    def look(self, now_s):
        if "pattern" not in self._on:
            self.profiles.firm = self.profiles.spare
        super().look(now_s)

    def _shuffled(self, items):
        return [items[place] for place in self._random.permutation(len(items))]

    def _order(self, pool, nodes, slots, wanted):
        guided = "pattern" if self.nodes.pools[pool].kind == "idle" else "survival"
        return (
            super()._order(pool, nodes, slots, wanted) if guided in self._on else self._random.permutation(len(nodes))
        )

    def _preferred(self, job, pools):
        return super()._preferred(job, pools) if "survival" in self._on else self._shuffled(pools)

    def _stable(self, pools):
        return super()._stable(pools) if "shards" in self._on else self._shuffled(pools)

    def best(self, job, pools, kept, below):
        pools = [pool for pool in pools if self.nodes.pools[pool].kind != "dedicated"]  # that is for shards alone
        region_of = [pool.region for pool in self.nodes.pools]
        if kept and "moves" not in self._on:  # it only fills its empty seats
            region = region_of[self.nodes.pool[next(iter(kept))]]
            seats = self._filled(job, self._preferred(job, [pool for pool in pools if region_of[pool] == region]), kept)
            return self._with_homes(job, region, seats)
        if "region" in self._on:
            return super().best(job, pools, kept, below)
        for region in self._shuffled(sorted(set(region_of))):
            if found := super().best(job, [pool for pool in pools if region_of[pool] == region], kept, below):
                return found
        return None


class Untuned(World):
    def pace(self, job, speeds):
        return super().pace(job, speeds) if "shares" in self.on else min(speeds) * len(speeds) / job.workers

    def checkpoint_every_s(self, job):
        return super().checkpoint_every_s(job) if "interval" in self.on else FIXED_EVERY_S


def outcome(supply, scene, on):
    world = Untuned(supply, scene, elastic=True)
    world.on = on
    return world.run(Planner(Partial(world.nodes, on), STEP_S, REVIEW_S))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--first-day", type=int, default=22, help="Settings were chosen on days 1 to 17.")
    parser.add_argument("--days", type=int, default=14)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--spot", type=float, default=2.5)
    parser.add_argument("--ends", action="store_true", help="Only the first step and the last.")
    arguments = parser.parse_args()
    supply, names = read_supply(arguments.data / "fleet"), {**PLACEMENT, **TUNING}
    scene = Scene(25_000, 36 * arguments.days, arguments.days, arguments.first_day, arguments.spot, arguments.seed)
    steps = {f"+ {text}": list(names)[: place + 1] for place, text in enumerate(names.values())}
    steps = {"all": names} if arguments.ends else {**steps, "random, with tuning": TUNING}
    first = None
    for name, on in {"random": (), **steps}.items():
        found = outcome(supply, scene, on)
        first = first or found.speed
        print(f"{name:32} speed {found.speed:.3f}  {found.speed / first:.2f}x  cost {found.cost:.1%}", flush=True)


if __name__ == "__main__":
    main()
