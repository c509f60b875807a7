"""One module's upsets: a surge, dearer requests, a slow dependency, and one scenario's surge.

Each case builds its topology, plays it with `run(topology, seed)`, such as `simulate`, and returns its figures.
"""

from pathlib import Path

import numpy as np

from testbed.workload import GAINS, TIERS
from tidewise import solve
from tidewise.lab.simulation.topology import Topology
from tidewise.lab.simulation.world import World

TARGET_MS = 100
COSTS_MS = [8 * tier / TIERS[-1] for tier in TIERS]
DEPTH = {"tiers": TIERS, "gains": GAINS, "cost_ms": COSTS_MS}
HANDLING_MS = 0.35  # a round guess at uvicorn, the agent and the handler; not fitted to the results


def simulate(topology, seed=0):
    return World(topology, Path(), seed).run().outcomes


def topology(scenarios, knobs, faults=()):
    scenarios = {name: {"target_ms": TARGET_MS, "calls": {"engine": []}, **each} for name, each in scenarios.items()}
    modules = {"engine": {"knobs": knobs, "handling_ms": HANDLING_MS}}
    fields = {"modules": modules, "scenarios": scenarios, "faults": faults}
    return Topology.model_validate({**fields, "controller": False, "noise": 0.03})


def slow(knob, factor, start_s, seconds):
    return {"kind": "slow", "module": "engine", "knob": knob, "factor": factor, "start_s": start_s, "seconds": seconds}


def during(outcome, start_s, end_s):
    """Which requests were planned then, which of those were on time, and what each earned."""
    inside = (outcome.run.planned_s >= start_s) & (outcome.run.planned_s < end_s)
    on_time = outcome.run.on_time(TARGET_MS)[inside]
    return inside, on_time, (outcome.worths * outcome.gains)[inside] * on_time


def surge(run, seed):
    """The design's tenfold surge."""
    ads = run(topology({"ads": {"traffic": {"steps": [[60, 2], [600, 8]]}}}, {"depth": DEPTH}), seed)["ads"]
    inside, on_time, earned = during(ads, 2, 10)
    best = solve(np.outer(ads.worths[inside], GAINS), np.array(COSTS_MS), 8000).value
    return {"on time": on_time.mean(), "of hindsight": earned.sum() / best, "mean ms": _mean_ms(ads, inside)}


def dearer(run, seed):
    """At four times the calm load, every tier's cost triples."""
    traffic = {"steps": [[60, 2], [240, 12]]}
    ads = run(topology({"ads": {"traffic": traffic}}, {"depth": DEPTH}, [slow("depth", 3, 8, 6)]), seed)["ads"]
    figures = {"worst second on time": min(during(ads, at, at + 1)[1].mean() for at in range(2, 14))}
    for name, start_s, factor in (("before", 2, 1), ("after", 8, 3)):
        inside, _, earned = during(ads, start_s, start_s + 6)
        best = solve(np.outer(ads.worths[inside], GAINS), factor * np.array(COSTS_MS), 6000).value
        figures[f"of hindsight {name}"] = earned.sum() / best
    inside, on_time, _ = during(ads, 2, 14)
    return {"on time": on_time.mean(), **figures, "mean ms": _mean_ms(ads, inside)}


def dependency(run, seed):
    """One of two scenarios calls an outside service, whose 3 to 24 ms turn into 30 to 240 for 12 s."""
    lookup = {"tiers": [1, 2, 4, 8], "gains": [0.7, 0.85, 0.95, 1], "cost_ms": [3, 6, 12, 24], "remote": True}
    knobs = {"depth": DEPTH, "lookup": {**lookup, "scenarios": ["ads"]}}
    scenarios = {name: {"traffic": {"steps": [[50, 19]]}} for name in ("ads", "feed")}
    calm, upset = (run(topology(scenarios, knobs, faults), seed) for faults in ([], [slow("lookup", 10, 3, 12)]))
    inside, on_time, _ = during(upset["ads"], 3, 15)

    def kept(name, start_s, end_s):
        return during(upset[name], start_s, end_s)[2].sum() / during(calm[name], start_s, end_s)[2].sum()

    return {
        "its users on time": on_time.mean(),
        "others on time": during(upset["feed"], 3, 15)[1].mean(),
        "others' value kept": kept("feed", 3, 15),
        "its users' value kept": kept("ads", 3, 15),
        "from 2 s after": kept("ads", 17, 19),
        "mean ms": _mean_ms(upset["ads"], inside),
    }


def neighbours(run, seed, floor=0.3):
    """Three scenarios have floors of 30%. Search wants 16% of the core, and feed 40%. Ads wants 24%, then surges
    tenfold, and its requests are worth ten times theirs."""
    steps = {"search": [[20, 12]], "feed": [[50, 12]], "ads": [[30, 2], [300, 10]]}
    scenarios = {name: {"floor": floor, "traffic": {"steps": each}} for name, each in steps.items()}
    scenarios["ads"]["traffic"]["value"] = 10
    outcomes = run(topology(scenarios, {"depth": DEPTH}), seed)
    spent, on_time = {}, {}
    for name, outcome in outcomes.items():
        inside, timely, _ = during(outcome, 2, 12)
        spent[name], on_time[name] = np.interp(outcome.gains[inside], GAINS, COSTS_MS), timely.mean()
    return {
        "others on time": min(on_time["search"], on_time["feed"]),
        "search: of its demand": spent["search"].mean() / COSTS_MS[-1],
        "feed: of all spending": spent["feed"].sum() / sum(each.sum() for each in spent.values()),
        "surger on time": on_time["ads"],
        "mean ms": _mean_ms(outcomes["ads"], outcomes["ads"].run.planned_s >= 2),
    }


def no_floors(run, seed):
    """The same without floors."""
    return neighbours(run, seed, floor=0)


def _mean_ms(outcome, inside):
    return outcome.run.latency_ms[inside & outcome.run.served].mean()
