"""Alerts on the World Cup trace with injected faults, simulated: the real detector on a fluid model of one module.

The module has ten replicas, a local knob and a remote one. It is provisioned so that the top tier just fits at the
trailing day's mean traffic, so its tiers are down for much of every day.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from testbed.workload import GAINS, TIERS
from tidewise.control.anomalies import Detector, Vitals
from tidewise.data.inputs.trace import read_trace

STEP_S, DAY_S = 2, 86_400
REPLICAS, TOP_MS, CALL_MS, CALL_BUDGET_MS = 10, 8.0, 20.0, 30.0
FAULT_EVERY_S, FAULT_S, AFTERMATH_S, DEADLINE_S = 7200, 600, 120, 120
CAUSES = ("traffic", "cost", "capacity", "dependency")
MATTERS = 0.15  # a fault that lowers no knob by this much of its range needs no alert
SURGE = 1.5  # the trace's own traffic, against the quarter of an hour before


def depth_by_share(random):
    """The mean tier that requests of log-normal value buy, against the share of the full cost that they spend."""
    values, costs = random.lognormal(0, 1.2, 20_000), np.array(TIERS) / TIERS[-1]
    tiers = [np.argmax(np.outer(values, GAINS) - price * costs, axis=1) for price in np.geomspace(1e3, 1e-4, 80)]
    return [costs[each].mean() for each in tiers], [each.mean() / (len(TIERS) - 1) for each in tiers]


def depths(curve, rate, cost_ms, capacity, wait_ms, failures):
    share = 1000 * capacity / np.maximum(rate * cost_ms, 1e-9)
    calls = np.clip(1 + np.log2(CALL_BUDGET_MS / wait_ms) / 3, 0, 1) * np.where(failures > 0.25, 0.3, 1)
    return np.interp(share, *curve), calls, np.minimum(share / curve[0][0], 1)


def traffic(path):
    """Requests a second at each step. Within a minute the trace is steady, and it jumps between them."""
    trace = read_trace(path)
    minutes = np.bincount((trace.times_s // 60).astype(int), trace.counts)
    usual = np.convolve(minutes, np.ones(1440) / 1440)[: len(minutes)]
    return np.repeat((minutes / np.maximum(usual, 1))[1440:], 60 // STEP_S) * REPLICAS * 1000 / TOP_MS


def inject(random, world):
    """One fault every two hours, of random size and taking up to a minute to set in. Yields its steps and cause."""
    for start_s in range(3600, len(world[0]) * STEP_S - FAULT_EVERY_S, FAULT_EVERY_S):
        start = (start_s + random.integers(3600)) // STEP_S
        during, cause = slice(start, start + FAULT_S // STEP_S), random.integers(5)
        onset = np.minimum(np.arange(1, FAULT_S // STEP_S + 1) * STEP_S / random.uniform(1, 60), 1)
        if cause == 4:
            world[4][during] += random.uniform(0.3, 0.9) * onset
        else:
            world[cause][during] *= random.uniform(*[(2, 8), (2, 5), (0.2, 0.5), (3, 10)][cause]) ** onset
        yield during, CAUSES[min(cause, 3)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds traffic/worldcup98_per_minute.csv")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--days", type=float, default=100)
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    curve, rate = depth_by_share(random), traffic(options.data / "traffic/worldcup98_per_minute.csv")
    rate = rate[-int(options.days * DAY_S / STEP_S) :]
    steps, ones = len(rate), np.ones(len(rate))

    # What is no fault: costs that drift, a daily deployment that takes one replica out at a time, and bursts.
    drift = 1 + 0.2 * np.sin(np.arange(steps) * STEP_S / 40_000)
    deploying = np.arange(steps) * STEP_S % DAY_S < 600
    bursts = np.where(random.random(steps) < STEP_S / 1800, 3.0, 1.0)
    world = [rate * bursts, TOP_MS * drift, REPLICAS - 1.0 * deploying, CALL_MS * ones, 0.002 * ones]
    calm = np.array(depths(curve, *world))
    faults = list(inject(random, world))
    true = np.array(depths(curve, *world))

    requests = random.poisson(world[0] * STEP_S)
    seen = [
        requests / STEP_S,
        *(
            each * random.lognormal(0, noise, steps)
            for each, noise in zip(world[1:], (0.1, 0.03, 0.2, 0.2), strict=True)
        ),
    ]
    tiers = np.clip(true + (true < 1) * random.normal(0, 0.03, true.shape), 0, 1)
    detector, alerts = Detector(), []
    for step, (count, *levels) in enumerate(map(np.ndarray.tolist, np.column_stack([requests, *tiers, *seen]))):
        if count:
            detector.step(step * STEP_S, STEP_S, dict(zip("abc", levels, strict=False)), Vitals(*levels[3:]))
            alerts += [(step, cause) for cause, each in detector.firing.items() if each.began_s == step * STEP_S]

    # The peer is the usual rule: a knob under three quarters of its range for a minute. It names no cause.
    low = np.convolve(tiers.min(axis=0) < 0.75, np.ones(60 // STEP_S))[:steps] == 60 // STEP_S
    rule = [(step, None) for step in np.flatnonzero(low[1:] & ~low[:-1])]
    quiet, outcomes, delays_s, by_rule = np.ones(steps, bool), Counter(), [], 0
    for during, cause in faults:
        quiet[during.start : during.stop + AFTERMATH_S // STEP_S] = False
        soon = slice(during.start + 60 // STEP_S, during.start + DEADLINE_S // STEP_S)
        if (calm[:, soon] - true[:, soon]).mean(axis=1).max() >= MATTERS:
            step, named = next((each for each in alerts if during.start <= each[0] < soon.stop), (None, None))
            outcomes[cause, "right" if named == cause else "wrong cause" if named else "missed"] += 1
            delays_s += [(step - during.start) * STEP_S] if named else []
            by_rule += any(during.start <= step < soon.stop for step, _ in rule)
    days, counted = quiet.sum() * STEP_S / DAY_S, outcomes.total()
    print(f"{steps * STEP_S / DAY_S:.0f} days, {len(faults)} faults, of which {counted} lower a knob by {MATTERS:.0%}")
    for cause in CAUSES:
        print(f"  {cause:10}", *(f"{outcomes[cause, each]:4} {each}" for each in ("right", "wrong cause", "missed")))
    right = sum(outcomes[cause, "right"] for cause in CAUSES)
    unasked = [(step, cause) for step, cause in alerts if quiet[step]]
    surges = sum(
        cause == "traffic" and rate[step] > SURGE * rate[max(0, step - 450) : step].mean() for step, cause in unasked
    )
    print(f"Tidewise: {right / counted:.1%} caught with the right cause, in a median of {np.median(delays_s):.0f} s")
    print(
        f"  alerts with no injected fault: {len(unasked) / days:.2f} a day, "
        f"of which {surges / days:.2f} are on the trace's own surges"
    )
    print(
        f"Fixed threshold: {by_rule / counted:.1%} caught, no cause; "
        f"{sum(quiet[step] for step, _ in rule) / days:.1f} a day with no fault"
    )


if __name__ == "__main__":
    main()
