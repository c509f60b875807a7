"""Simulated: 10,000 jobs with deadlines on 500,000 cores, beside greedy spot and Uniform Progress.

python -m benchmarks.fleet.deadlines DATA [--jobs N] [--first-day N] [SCENE ...]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from tidewise.data.inputs.supply import read_supply
from tidewise.lab.fleet.comparison import POLICIES
from tidewise.lab.fleet.machines import Scene
from tidewise.lab.fleet.world import World

CORES_A_JOB = 50
ZONE = "us-east-1f"  # up for 59% of the time, where a deadline needs 67%
SCENES = {"all": {}, "scarce": {"spot": 1.2}, "one-zone": {}, "green": {}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scenes", nargs="*", default=list(SCENES))
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--first-day", type=int, default=22, help="Settings were chosen on days 1 to 17.")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    whole = read_supply(arguments.data / "fleet")
    for name in arguments.scenes:
        spot = {key: lives for key, lives in whole.spot.items() if name != "one-zone" or ZONE in key}
        scene = Scene(CORES_A_JOB * arguments.jobs, arguments.jobs, 14, arguments.first_day, seed=arguments.seed)
        for policy, kind in list(POLICIES.items())[: 1 if name == "green" else None]:
            began_s = time.process_time()
            world = World(replace(whole, spot=spot), replace(scene, **SCENES[name]), green=name == "green")
            found = world.run(world.planner(kind))
            print(
                f"{name:9}{policy:17} on time {found.on_time:.2%}  cost {found.cost:.1%}  "
                f"on dedicated {found.shares['dedicated']:.1%}  restarts {found.restarts:.1f}  "
                f"g/core-hour {found.grams_per_core_hour:.3f}  idle and tidal {found.lent:.1%} of demand  "
                f"{found.cores:,} cores  {time.process_time() - began_s:.0f} CPU-s",
                flush=True,
            )


if __name__ == "__main__":
    main()
