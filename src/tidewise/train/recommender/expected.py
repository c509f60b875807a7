"""What a user's slate is expected to earn at each tier, by the best ranker. No outcome is looked at."""

from collections.abc import Mapping, Sequence

import numpy as np

from tidewise.contracts.bundle import COARSE, Manifest, Tiers
from tidewise.recommend.funnel import Funnel, Scorer, best_first
from tidewise.recommend.history import Array

SHORTLIST = 3  # slates; the best ranker is dear, and picks next to nothing that the cheapest puts lower than this


def expected_revenue(
    funnel: Funnel, scorers: Mapping[str, Scorer], manifest: Manifest, user: int, ladder: Sequence[Tiers]
) -> Array:
    candidates = funnel.retrieve(user, max(tiers.depth for tiers in ladder))
    coarse = scorers[COARSE](funnel.history.coarse(*candidates))
    features = funnel.history.fine(user, *candidates)
    cheap = scorers[manifest.model[0]](features)
    shortlists = []
    for tiers in ladder:
        scored = best_first(coarse[: tiers.depth])[: tiers.fine]
        length = manifest.shown * (1 if tiers.model == manifest.model[0] else SHORTLIST)
        shortlists.append(scored[best_first(cheap[scored])[:length]])
    best, listed = np.zeros(len(cheap)), np.unique(np.concatenate(shortlists))
    best[listed] = scorers[manifest.model[-1]](features[listed])
    return np.array([np.sort(best[shortlist])[-manifest.shown :].sum() for shortlist in shortlists])
