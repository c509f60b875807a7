"""The cost of `with knob.choose(value=v)` beside prometheus_client's `Histogram.time()`, and its memory."""

import argparse
import resource
import time

import numpy as np
from prometheus_client import Histogram

from testbed.workload import GAINS, TIERS
from tidewise import Agent

VALUES = np.random.default_rng(0).lognormal(0, 1.2, 20_000).tolist()


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    agent = Agent("overhead", target_ms=100)
    knob = agent.knob("depth", tiers=TIERS, gains=GAINS)
    histogram = Histogram("peer_seconds", "The peer")

    def ours():
        for value in VALUES:
            with knob.choose(value=value):
                pass

    def theirs():
        for _ in VALUES:
            with histogram.time():
                pass

    def microseconds(loop):
        start = time.perf_counter()
        loop()
        return 1e6 * (time.perf_counter() - start) / len(VALUES)

    def peak_mb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    mine, peer = np.median([(microseconds(ours), microseconds(theirs)) for _ in range(50)], axis=0)
    print(f"choose {mine:.2f} us, Histogram.time() {peer:.2f} us: {mine / peer:.2f}x")
    module = agent._module
    module.common.price, module.next_step_ms = 1e3, float("inf")  # as in a surge, with every tier weighed
    mine, peer = np.median([(microseconds(ours), microseconds(theirs)) for _ in range(50)], axis=0)
    print(f"with a price held above zero: {mine:.2f} us against {peer:.2f} us: {mine / peer:.2f}x")
    module.next_step_ms = 0.0
    before_mb = peak_mb()
    for _ in range(10_000_000 // len(VALUES)):
        ours()
    print(f"peak memory {before_mb:.1f} MB before 10M more requests, {peak_mb():.1f} MB after")


if __name__ == "__main__":
    main()
