"""Simulated: 20 modules and 1,000 replicas on two real traces, with a random fault for each seed."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workload import GAINS, TIERS
from tidewise.lab.simulation.topology import Topology
from tidewise.lab.simulation.world import World

TARGET_MS = 600.0
SECONDS, SETTLED_S, WINDOW_S = 150, 30, 10
FAULT_S, GRACE_S = 25, 20  # how long a fault lasts, and how long the control may take over each end of it
TRACES = {
    # The match of 8 July 1998, from 18:00 to 22:00.
    "worldcup": {"trace": "worldcup98_per_minute.csv", "start_s": 5_949_000, "speed": 96, "scale": 0.003},
    "azure": {"trace": "azure_llm_2023_code.csv", "start_s": 180, "speed": 4, "scale": 40},
}
CALLS = {
    "gateway": [["user", "context"], ["recall", "ads"], "coarse", "rank", "mix"],
    "user": [["history", "segments"]],
    "recall": [["vectors", "keywords", "graph"]],
    "ads": ["targeting", "pacing"],
    "rank": ["features", ["clicks", "conversions"]],
    "mix": [["creatives", "auction"]],
}
MODULES = list(
    dict.fromkeys(["gateway", *(n for calls in CALLS.values() for s in calls for n in np.atleast_1d(s).tolist())])
)
REMOTE = ("history", "features", "creatives")


def topology(trace, fault, sample):
    """At their top tiers the modules would take about 1.6 times the target."""
    modules = {}
    for name, top_ms in zip(MODULES, np.random.default_rng(0).uniform(50, 110, len(MODULES)).tolist(), strict=True):
        costs_ms = [top_ms * tier / TIERS[-1] for tier in TIERS]
        knob = {"tiers": TIERS, "gains": GAINS, "cost_ms": costs_ms, "remote": name in REMOTE}
        modules[name] = {"replicas": 50, "handling_ms": 0.5, "knobs": {"depth": knob}}
    traffic = {**TRACES[trace], "seconds": SECONDS, "size_sigma": 0.4}
    scenario = {"target_ms": TARGET_MS, "percentile": "mean", "calls": CALLS, "traffic": traffic}
    faults = [fault] if fault else []
    return Topology.model_validate(
        {"modules": modules, "scenarios": {"ads": scenario}, "faults": faults, "sample": sample, "network_ms": 0.5}
    )


def random_fault(seed):
    random = np.random.default_rng(seed)
    fault = {"module": str(random.choice(MODULES)), "start_s": float(random.uniform(35, 65)), "seconds": FAULT_S}
    kinds = [
        {"kind": "slow", "factor": float(random.uniform(2, 10))},
        {"kind": "slow", "factor": 10, "replicas": 25},
        {"kind": "slow", "factor": 10, "module": str(random.choice(REMOTE)), "knob": "depth"},
        {"kind": "fail", "share": float(random.uniform(0.3, 1)), "knob": "depth"},
        {"kind": "lose", "replicas": 25},
    ]
    return fault | kinds[seed % len(kinds)]


def windows(folder, trace, fault, seed, sample):
    """For each window: requests, their mean latency, and the share of the best tiers' value that they got."""
    outcome = World(topology(trace, fault, sample), folder, seed).run().outcomes["ads"]
    run, rows = outcome.run, []
    for start_s in range(0, SECONDS, WINDOW_S):
        inside = (run.planned_s >= start_s) & (run.planned_s < start_s + WINDOW_S)
        served = inside & run.served
        means = (run.latency_ms[served].mean(), outcome.gains[served].mean()) if served.any() else (np.nan, np.nan)
        rows.append([int(served.sum()) * sample, *map(float, means), int((inside & ~run.served).sum()) * sample])
    return rows


def trial(folder, sample, seed):
    trace, fault = list(TRACES)[seed % 2], random_fault(seed)
    return {"trace": trace, "fault": fault, "windows": windows(folder, trace, fault, seed, sample)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds traffic/")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--sample", type=int, default=25, help="simulate one in this many replicas and requests")
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        trials = list(pool.map(partial(trial, arguments.data / "traffic", arguments.sample), range(arguments.seeds)))
    print(json.dumps(trials))


if __name__ == "__main__":
    main()
