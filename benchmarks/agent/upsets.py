"""One live module through three upsets: dearer requests, a slow dependency, and one scenario's surge.

Each is also simulated, on the same requests, to measure the simulator's error.
"""

import argparse

import numpy as np

from benchmarks.agent.live import serve
from testbed.upsets import dearer, dependency, neighbours, no_floors, simulate, surge


def main():
    cases = {case.__name__: case for case in (surge, dearer, dependency, neighbours, no_floors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--simulated-only", action="store_true")
    arguments = parser.parse_args()
    runs = {"simulated": simulate} | ({} if arguments.simulated_only else {"live": serve})
    for name in arguments.cases:
        print(f"{name}: {cases[name].__doc__} Median (least to most) of {arguments.seeds} seeds.")
        for kind, run in runs.items():
            trials = [cases[name](run, seed) for seed in range(arguments.seeds)]
            for figure in trials[0]:
                least, median, most = np.quantile([trial[figure] for trial in trials], [0, 0.5, 1])
                print(f"  {kind:10}{figure:26}{median:.4g} ({least:.4g} to {most:.4g})", flush=True)


if __name__ == "__main__":
    main()
