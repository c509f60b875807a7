"""Which settings of the funnel are worth having as tiers, and each user's curve over them."""

from collections.abc import Callable, Mapping

import numpy as np

from tidewise.allocate.calibration import Calibration, calibrate
from tidewise.contracts.bundle import Manifest
from tidewise.contracts.curves import Curve, CurvesFile, Feature
from tidewise.curves.search import thinned
from tidewise.recommend.funnel import Funnel, Scorer
from tidewise.recommend.history import Array, Purchases
from tidewise.recommend.slates import costs_ms, slates

MOST_TIERS = 12
MOST_JUDGES = 2000  # users


def with_settings(
    manifest: Manifest,
    funnel: Funnel,
    scorers: Mapping[str, Scorer],
    unseen: Purchases,
    progress: Callable[[float], None],
) -> Manifest:
    """Judged on purchases that neither the funnel nor the rankers have seen."""
    grid, baskets = manifest.grid, unseen.baskets_per_user(int(unseen.users.max()) + 1)
    users = np.flatnonzero(baskets)[:MOST_JUDGES]
    expected, earned = np.empty((2, len(users), len(grid)))
    for row, user in enumerate(users.tolist()):
        own = unseen.users == user
        spend = np.bincount(unseen.items[own], unseen.spend[own], funnel.items) / baskets[user]
        shown, expected[row] = slates(funnel, scorers, manifest, user, grid)
        earned[row] = [spend[items].sum() for items in shown]
        progress(row / len(users))
    costs, weights = costs_ms(funnel, scorers, users.tolist(), grid), baskets[users].astype(float)
    points = zip(costs.tolist(), np.average(expected, axis=0, weights=weights).tolist(), strict=True)
    kept = thinned(dict(enumerate(points)), MOST_TIERS)
    calibration = calibrate(expected[:, kept], earned[:, kept], np.ones((len(users), len(kept))), weights)
    kept = [at for tier, at in enumerate(kept) if tier not in calibration.unearned]
    return manifest.model_copy(
        update={
            "settings": tuple(grid[at] for at in kept),
            "costs_ms": tuple(costs[kept].round(4).tolist()),
            "calibration": Calibration(calibration.level, tuple(filter(None, calibration.steps))),
        }
    )


def user_curves(
    manifest: Manifest,
    funnel: Funnel,
    scorers: Mapping[str, Scorer],
    user_ids: Array,
    progress: Callable[[float], None],
) -> CurvesFile:
    expected = np.empty((len(user_ids) + 1, len(manifest.settings)))  # the last row is a stranger's
    for user in range(len(expected)):
        expected[user] = slates(funnel, scorers, manifest, user, manifest.settings)[1]
        progress(user / len(expected))
    values = manifest.calibration.apply(expected) if manifest.calibration else expected
    *known, stranger = values.clip(0).round(5).tolist()
    free = (0.0,) * len(stranger)  # every user's cost is the usual one
    return CurvesFile(
        tiers=tuple(map(str, manifest.settings)),
        by=(Feature(name="user"),),
        overall=Curve(values=stranger, costs=manifest.costs_ms or free),
        groups={str(user): Curve(values=row, costs=free) for user, row in zip(user_ids, known, strict=True)},
    )
