"""Finding the fixed setting that earns most, in hindsight, on the very baskets and peak that Tidewise met.

What a setting's slates would earn if all were on time is the most that it can earn live. So settings are replayed in
that order, until one has earned more than the next could.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, product
from pathlib import Path

from tidewise.contracts.bundle import Manifest, Tiers
from tidewise.demo.journey import Basket
from tidewise.demo.surge import Outcome
from tidewise.lab.schedule import Step
from tidewise.serve.pipeline import Pipeline

TIMED_REQUESTS = 40
MOST_CORES = 1.1  # a setting that seems to need more in the surge cannot keep up; the estimate may be a tenth out
MOST_REPLAYS = 5


def ride_rivals(
    bundle: Path,
    baskets: Sequence[Basket],
    steps: Sequence[Step],
    ride: Callable[[Tiers], Outcome],
    on_progress: Callable[[float], None] = lambda _: None,
) -> tuple[list[Outcome], float]:
    """The lowest tiers, the top ones and the contenders. Also the most that a setting which was not run could earn."""
    pipeline = Pipeline(bundle)
    manifest = pipeline.manifest
    outcomes = {tiers: ride(tiers) for tiers in (manifest.lowest, manifest.top)}
    cores = {tiers: steps[1][0] * _cpu_s(pipeline, tiers, baskets) for tiers in settings(manifest)}
    serving = max(outcomes[manifest.lowest].cores_needed(steps) - cores[manifest.lowest], 0.0)
    fitting = [tiers for tiers in cores if cores[tiers] + serving <= MOST_CORES and tiers not in outcomes]
    sent = [baskets[place % len(baskets)] for place in range(len(outcomes[manifest.top].revenue))]
    untried = search(revenue_if_on_time(pipeline, fitting, sent, on_progress), outcomes, ride)
    return [outcomes[tiers] for tiers in settings(manifest) if tiers in outcomes], untried


def search(bounds: Mapping[Tiers, float], outcomes: dict[Tiers, Outcome], ride: Callable[[Tiers], Outcome]) -> float:
    """Add to `outcomes`. Returns the highest bound of those left out."""
    for tried, tiers in enumerate(sorted(bounds, key=lambda tiers: -bounds[tiers])):
        if tried == MOST_REPLAYS or bounds[tiers] <= max(each.revenue.sum() for each in outcomes.values()):
            return bounds[tiers]
        outcomes[tiers] = ride(tiers)
    return 0.0


def settings(manifest: Manifest) -> Iterator[Tiers]:
    for model, depth, fine in product(manifest.model, manifest.depth, manifest.fine):
        if fine <= depth:
            yield Tiers(depth, fine, model)


def revenue_if_on_time(
    pipeline: Pipeline, candidates: Sequence[Tiers], baskets: Sequence[Basket], on_progress: Callable[[float], None]
) -> dict[Tiers, float]:
    """Settings that differ only in `fine` share one retrieval and one scoring."""
    revenue, by_household = dict.fromkeys(candidates, 0.0), defaultdict(list)
    for basket in baskets:
        by_household[basket.household].append(basket)
    families = [list(family) for _, family in groupby(candidates, lambda tiers: (tiers.model, tiers.depth))]
    for done, (household, own) in enumerate(by_household.items()):
        on_progress(done / len(by_household))
        user = pipeline.row_of(household)
        retrieved = {depth: pipeline.retrieve(user, depth) for depth in {tiers.depth for tiers in candidates}}
        for family in families:
            ranked = retrieved[family[0].depth].take(slice(max(tiers.fine for tiers in family)))
            scores = pipeline.scores(user, ranked, family[0].model)
            for tiers in family:
                shown = pipeline.best(ranked, scores[: tiers.fine])
                revenue[tiers] += sum(basket.revenue(shown) for basket in own)
    return revenue


def _cpu_s(pipeline: Pipeline, tiers: Tiers, baskets: Sequence[Basket]) -> float:
    pipeline.rank(baskets[-1].household, tiers)  # the first call allocates
    sample, began_s = baskets[:TIMED_REQUESTS], time.thread_time()
    for basket in sample:
        pipeline.rank(basket.household, tiers)
    return (time.thread_time() - began_s) / len(sample)
