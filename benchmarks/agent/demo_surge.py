"""The demo's surge, for longer, against every fixed setting that is near the best."""

import argparse
from pathlib import Path

from tidewise.contracts.bundle import Manifest, Tiers
from tidewise.demo import comparison, journey, surge
from tidewise.lab.schedule import from_steps

NEAR_THE_BEST = [
    Tiers(400, 100, "small"),
    Tiers(800, 200, "small"),
    Tiers(1600, 400, "small"),
    Tiers(800, 50, "large"),
    Tiers(1600, 100, "large"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?", default=Path("tidewise-demo/bundle"))
    parser.add_argument("--stretch", type=float, default=4, help="times as long as the demo")
    options = parser.parse_args()
    baskets = journey.later_baskets(journey.data_folder())
    steps = surge.calibrate(options.bundle, baskets, options.stretch)
    planned_s = from_steps(steps)
    print(f"{len(planned_s):,} baskets at (rate, seconds) {steps}")
    rivals = sorted({*surge.rivals(Manifest.load(options.bundle)), *NEAR_THE_BEST})
    outcomes = [surge.ride(options.bundle, tiers, baskets, planned_s) for tiers in (None, *rivals)]
    for row in comparison.closing_table(steps, outcomes).rows:
        print("{:24}{:>8} on time  p99 {:>7}{:>10}{:>8}  CPU {:>4}, needs {} cores".format(*row))
    print(comparison.verdict(outcomes))


if __name__ == "__main__":
    main()
