"""Three real processes in a chain, with users of uneven weight, against the best fixed tiers that a search finds."""

import argparse
from itertools import product

import numpy as np

from benchmarks.agent.live import serve
from testbed.upsets import simulate
from tidewise.lab.simulation.topology import Topology

TARGET_MS = 100
# Steps of 26%, and of 10% for depth, so that fixed tiers can come close to the target.
DEPTHS = [round(50 * 1.1**step) for step in range(38)]
RANKED = [round(25 * 1.26**step) for step in range(13)]


def knob(tiers, ms_each):
    gains = [round(1 + 0.13 * np.log(tier / tiers[-1]), 4) for tier in tiers]
    return {"tiers": tiers, "gains": gains, "cost_ms": [ms_each * tier for tier in tiers]}


def topology(seconds, target_ms=TARGET_MS):
    """A user's work is in proportion to their weight, which is log-normal with mean 1 and sigma 0.7."""
    modules = {
        "gateway": {"handling_ms": 1.5},
        "recall": {"handling_ms": 0.6, "knobs": {"depth": knob(DEPTHS, 0.02)}},
        "rank": {"handling_ms": 0.6, "knobs": {"items": knob(RANKED, 0.06)}},
    }
    traffic = {"steps": [[20, seconds]], "size_sigma": 0.7}
    scenario = {"target_ms": target_ms, "calls": {"gateway": ["recall", "rank"]}, "traffic": traffic}
    return Topology.model_validate(
        {"modules": modules, "scenarios": {"ads": scenario}, "controller": False, "noise": 0.03}
    )


def figures(outcome):
    """After 3 s of warming up. A request with no reply counts as the slowest, and as no depth."""
    kept = outcome.run.planned_s > 3
    latency_ms = np.where(outcome.run.served, outcome.run.latency_ms, 1e4)[kept]
    row = {"p99 ms": np.quantile(latency_ms, 0.99), "mean ms": latency_ms.mean()}
    row["value"] = np.average(outcome.gains[kept], weights=outcome.worths[kept])
    return row | {key: np.nan_to_num(tiers[kept]).mean() for key, tiers in getattr(outcome, "tiers", {}).items()}


def ideal_p99_ms(outcome, depth, items):
    """Two queues in series with no overhead and a core each: a bound that only ranks candidates for the live search."""
    recall_free_ms = rank_free_ms = 0.0
    latencies_ms = []
    for arrived_ms, size in zip(1000 * outcome.run.planned_s, outcome.sizes, strict=True):
        recall_free_ms = max(recall_free_ms, arrived_ms) + 0.02 * depth * size
        rank_free_ms = max(rank_free_ms, recall_free_ms) + 0.06 * items * size
        latencies_ms.append(rank_free_ms - arrived_ms)
    return np.quantile(np.array(latencies_ms)[outcome.run.planned_s > 3], 0.99)


def show(name, row):
    print(f"{name:44}", "  ".join(f"{key} {value:.4g}" for key, value in row.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chain = topology(arguments.seconds)
    ours = serve(chain, arguments.seed)["ads"]
    row = figures(ours)
    show("Tidewise", row)
    show("Tidewise, simulated", figures(simulate(chain, arguments.seed)["ads"]))

    # The fixed tiers get the benefit of the doubt: all pairs are tried on an ideal machine, against our real p99.
    fitting = [pair for pair in product(DEPTHS, RANKED) if ideal_p99_ms(ours, *pair) <= row["p99 ms"]]
    rivals = {"most value": max(fitting, key=lambda pair: pair[0] * pair[1]), "deepest": max(fitting)}
    for name, (depth, items) in rivals.items():
        theirs = figures(serve(chain, arguments.seed, {"recall.depth": depth, "rank.items": items})["ads"])
        show(f"Fixed, {name} (we go {row['recall.depth'] / depth - 1:+.0%} deeper)", theirs)


if __name__ == "__main__":
    main()
