"""The tenfold step at simulated back ends of several kinds, and with several replicas."""

import argparse

import numpy as np

from testbed import model_server
from testbed.back_ends import Batches, Cores, play
from testbed.workload import TIERS
from tidewise.lab.simulation.slots import Slots

STEP = [(60, 3), (600, 8)]
CASES = {
    "Four slots": (Slots, 4, 1),
    "Four slots, four replicas": (Slots, 4, 4),
    "Four slots, sixteen replicas": (Slots, 4, 16),
    "Two cores that all requests share": (Cores, 2, 1),
    "The same, four replicas": (Cores, 2, 4),
    "Batches": (Batches, 1, 1),
}


def streams(calm_s, **options):
    """The share on time, and the value as a share of the top tier's for all."""
    figures, steps = [], [(0.3, calm_s), (3, 20)]
    for seed in range(8):
        surge = model_server.play_streams(25, steps, seed, **options).between(calm_s)
        on_time = surge.on_time(model_server.TARGET_MS)
        gains = np.take(model_server.GAINS, surge.tier) * on_time
        figures.append((on_time.mean(), np.average(gains, weights=surge.value)))
    return np.mean(figures, 0)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, (kind, speed, replicas) in CASES.items():
        costs_ms = [8 * speed * tier / TIERS[-1] for tier in TIERS]
        surges = [play(kind(speed), costs_ms, STEP, seed, replicas).between(3) for seed in range(3)]
        on_time, value = np.mean(
            [(each.on_time().mean(), each.of_hindsight(costs_ms, 8000 * speed)) for each in surges], 0
        )
        print(f"{name:36} on time {on_time:.1%}, value {value:.2f}")
    for calm_s in (0, 12, 300):
        fixed = max((streams(calm_s, fixed=tokens) for tokens in model_server.TOKENS), key=lambda each: each[1])
        rows = {"concurrency=4": streams(calm_s, concurrency=4), "unstated": streams(calm_s), "best fixed tier": fixed}
        for name, (on_time, value) in rows.items():
            print(f"Streams after {calm_s:3} s, {name:15} on time {on_time:.1%}, value {value:.2f}")


if __name__ == "__main__":
    main()
