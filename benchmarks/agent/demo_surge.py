"""The demo's surge, for longer."""

import argparse
from functools import partial
from pathlib import Path

from tidewise.demo import comparison, journey, surge
from tidewise.demo.rivals import ride_rivals
from tidewise.lab.schedule import from_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?", default=Path("tidewise-demo/bundle"))
    parser.add_argument("--stretch", type=float, default=4, help="times as long as the demo")
    options = parser.parse_args()
    baskets = journey.later_baskets(journey.data_folder())
    steps = surge.calibrate(options.bundle, baskets, options.stretch)
    planned_s = from_steps(steps)
    print(f"{len(planned_s):,} baskets at (rate, seconds) {steps}")
    ride = partial(surge.ride, options.bundle, baskets=baskets, planned_s=planned_s)
    ours = ride(None)
    fixed, untried = ride_rivals(options.bundle, baskets, steps, ride)
    outcomes = [ours, *fixed]
    for row in comparison.closing_table(steps, outcomes).rows:
        print("{:24}{:>8} on time  p99 {:>7}{:>10}{:>8}  CPU {:>4}, needs {} cores".format(*row))
    print(comparison.verdict(outcomes, untried))


if __name__ == "__main__":
    main()
