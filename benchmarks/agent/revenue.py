"""Candidates scored, and CPU time, for the revenue of a fixed depth: on weeks that training never saw."""

import argparse
import time
from pathlib import Path

import numpy as np

from tidewise import solve
from tidewise.contracts.bundle import SHOWN, Tiers
from tidewise.demo import journey
from tidewise.recommend.recommender import Recommender
from tidewise.recommend.slates import slates

DEPTHS = np.array([10, 25, 50, 100, 200, 400, 800])
COMPARED = (50, 100, 200)


def measure(model, households, ladder):
    """Each household's slate and its CPU time at each tier."""
    shown, cpu_ms = [], np.empty((len(households), len(ladder)))
    for row, household in enumerate(households):
        shown.append([])
        for column, tiers in enumerate(ladder):
            start = time.process_time()
            items = model.ranked(model.retrieval.query(model.row_of(household)), tiers, SHOWN)[0]
            shown[row].append(model.items.at(items[:SHOWN]))
            cpu_ms[row, column] = 1000 * (time.process_time() - start)
    return shown, cpu_ms


def frontier(values, revenue, cpu_ms):
    """(candidates, CPU ms, revenue) per basket, for plans made from `values` alone at rising budgets."""
    rows = np.arange(len(values))
    plans = (solve(values, DEPTHS, len(rows) * mean).tiers for mean in np.geomspace(DEPTHS[0], 800, 120))
    return np.array(
        [(DEPTHS[tiers].mean(), cpu_ms[rows, tiers].mean(), revenue[rows, tiers].mean()) for tiers in plans]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?", default=Path("tidewise-demo/bundle"))
    model = Recommender(parser.parse_args().bundle)
    baskets = journey.later_baskets(journey.data_folder())
    households, rows = np.unique([basket.household for basket in baskets], return_inverse=True)
    ladder = [Tiers(int(depth), int(depth), model.manifest.top.model) for depth in DEPTHS]

    shown, cpu_ms = measure(model, households.tolist(), ladder)
    revenue = np.array(
        [[basket.revenue(slate) for slate in shown[row]] for basket, row in zip(baskets, rows, strict=True)]
    )
    queries = (model.retrieval.query(model.row_of(household)) for household in households.tolist())
    own = np.array([slates(model.retrieval, model.scorers, query, ladder)[1] for query in queries])[rows]
    cpu_ms = cpu_ms[rows]

    print(f"{len(baskets):,} baskets; every retrieved candidate is scored by the large model")
    for name, values in (
        ("own curve", own),
        ("shared curve x worth", np.outer(own[:, -1], own.mean(axis=0))),
    ):
        points = frontier(values, revenue, cpu_ms)
        for depth in COMPARED:
            column = DEPTHS.tolist().index(depth)
            needed = revenue[:, column].mean()
            # Revenue is noisy along the frontier. Take the point past which it never falls short again.
            enough = np.minimum.accumulate(points[::-1, 2])[::-1] >= needed
            scored, spent_ms, _ = points[enough.argmax()]
            candidates, cpu = scored / depth - 1, spent_ms / cpu_ms[:, column].mean() - 1
            found = f"{scored:.0f} candidates, {candidates:+.0%}; CPU {cpu:+.0%}"
            print(f"{name:21} for depth {depth}'s ${needed:.3f} a basket:", found if enough.any() else "no plan")


if __name__ == "__main__":
    main()
