"""Twice the load that the lowest tier can serve: who is admitted, and are they on time?"""

import argparse

import numpy as np

from testbed.trial import load, service

# The lowest tier costs 2 ms here. At the surge benchmark's 0.25 ms, twice its capacity is more than a
# Python server can even turn away.
TOP_MS, LOWEST_MS, CALM_S, SURGE_S = 64.0, 2.0, 2, 8
STEPS = [(5, CALM_S), (2 * 1000 / LOWEST_MS, SURGE_S), (5, 3)]
SHAPES = {
    "event loop": {},
    "two knobs": {"knobs": 2},
    "40 threads, Python work": {"style": "threads"},
    "40 threads, native work": {"style": "threads", "native": True},
    "40 threads, two knobs": {"style": "threads", "native": True, "knobs": 2},
    "gunicorn, 8 threads": {"server": "gunicorn --threads 8"},
    "peer: lowest tier, no agent": {"fixed": 25},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    for name in parser.parse_args().shapes:
        with service(TOP_MS, **SHAPES[name]) as url:
            trial = load(url, STEPS)
        times_s, shed = trial.run.planned_s, trial.run.shed
        surge = (times_s >= CALM_S) & (times_s < CALM_S + SURGE_S)
        admitted = surge & ~shed
        best = np.sort(trial.values[surge])[-int(1000 * SURGE_S / LOWEST_MS) :].sum()
        print(
            f"{name:28} admitted {admitted.sum() / surge.sum():6.1%}, on time {trial.on_time[admitted].mean():7.2%};"
            f" mean value admitted {trial.values[admitted].mean():.2f},"
            f" shed {trial.values[shed].sum() / max(shed.sum(), 1):.2f};"
            f" on-time worth {trial.values[surge & trial.on_time].sum() / best:.2f} of a perfect shedder's",
            flush=True,
        )


if __name__ == "__main__":
    main()
