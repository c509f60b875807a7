"""Simulated: 20 modules and 1,000 replicas on two real traces, with a random fault for each seed."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from testbed.workload import GAINS, TIERS
from tidewise.lab.simulation.topology import Topology
from tidewise.lab.simulation.world import World

TARGET_MS = 600.0
SECONDS, SETTLED_S, WINDOW_S = 100, 20, 10
FAULT_S, RECOVERED_S = 25, 80  # faults end by 70 s
LOADED = 100  # requests a second, with tiers held back
TRACES = {
    # The match of 8 July 1998, from 18:00 to 22:00.
    "worldcup": {"trace": "worldcup98_per_minute.csv", "start_s": 5_949_000, "speed": 144, "scale": 0.002},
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
    fault = {"module": str(random.choice(MODULES)), "start_s": float(random.uniform(25, 45)), "seconds": FAULT_S}
    kinds = [
        {"kind": "slow", "factor": float(random.uniform(2, 10))},
        {"kind": "slow", "factor": 10, "replicas": 25},
        {"kind": "slow", "factor": 10, "module": str(random.choice(REMOTE)), "knob": "depth"},
        {"kind": "fail", "share": float(random.uniform(0.3, 1)), "knob": "depth"},
        {"kind": "lose", "replicas": 25},
    ]
    return fault | kinds[seed % len(kinds)]


def trial(folder, sample, seed):
    """For each second: the requests served, and their summed latency and gains. A negative seed has no fault."""
    trace, fault = list(TRACES)[seed % 2], random_fault(seed) if seed >= 0 else None
    outcome = World(topology(trace, fault, sample), folder, seed if fault else 1000 - seed).run().outcomes["ads"]
    run = outcome.run
    second = run.planned_s[run.served].astype(int)
    sums = [
        np.bincount(second, each, SECONDS) for each in (None, run.latency_ms[run.served], outcome.gains[run.served])
    ]
    return {
        "trace": trace,
        "fault": fault,
        "sums": np.array(sums),
        "lost_s": run.planned_s[~run.served],
        "sample": sample,
    }


def errors(each, width_s, start_s=SETTLED_S):
    """The start of each loaded window, and how far its mean latency is off the target."""
    counts, latencies_ms, gains = each["sums"].reshape(3, -1, width_s).sum(axis=2)
    starts_s = width_s * np.arange(len(counts))
    loaded = (starts_s >= start_s) & (counts * each["sample"] >= LOADED * width_s) & (gains < 0.995 * counts)
    return starts_s[loaded], latencies_ms[loaded] / counts[loaded] / TARGET_MS - 1


def aftermath(each):
    """Once every fault is over: the share of value, the scatter of 2 s means, and the requests not served."""
    counts, _, gains = each["sums"][:, RECOVERED_S:].sum(axis=1)
    return gains / counts, np.sqrt(np.mean(errors(each, 2, RECOVERED_S)[1] ** 2)), np.sum(each["lost_s"] >= RECOVERED_S)


def summarise(trials):
    for trace in TRACES:
        faulty = [each for each in trials if each["trace"] == trace and each["fault"]]
        calm = np.mean([aftermath(each) for each in trials if each["trace"] == trace and not each["fault"]], axis=0)
        offs = np.concatenate([errors(each, WINDOW_S)[1] for each in faulty])
        gains, scatters, lost = np.array([aftermath(each) for each in faulty]).T
        gains /= calm[0]
        print(f"{trace}, simulated: {len(faulty)} faults, {len(offs)} loaded windows of {WINDOW_S} s")
        print(
            f"  within 5% of the target: {np.mean(abs(offs) <= 0.05):.2%}; from {offs.min():+.1%} to {offs.max():+.1%}"
        )
        print(f"  over by more than 5%: {np.sum(offs > 0.05)}; under: {np.sum(offs < -0.05)}")
        print(f"  scatter after: median {np.median(scatters):.1%}, most {scatters.max():.1%}; no fault {calm[1]:.1%}")
        print(f"  value after, of no fault's: median {np.median(gains):.3f}, least {gains.min():.3f}")
        print(f"  not served after: {lost.sum():.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds traffic/")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--sample", type=int, default=25, help="simulate one in this many replicas and requests")
    arguments = parser.parse_args()
    seeds = range(-max(2, arguments.seeds // 25), arguments.seeds)
    with ProcessPoolExecutor() as pool:
        summarise(list(pool.map(partial(trial, arguments.data / "traffic", arguments.sample), seeds)))


if __name__ == "__main__":
    main()
