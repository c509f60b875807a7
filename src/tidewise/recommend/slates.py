"""One user's slate at many settings at once, and what those settings cost."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from tidewise.allocate.problem import Floats
from tidewise.contracts.bundle import COARSE, Manifest, Tiers
from tidewise.recommend.funnel import Funnel, Scorer, best_first
from tidewise.recommend.history import Array

SHORTLIST = 3  # slates; the best ranker is dear, and picks next to nothing that the cheapest puts lower than this
TIMED_USERS = 12


def slates(
    funnel: Funnel, scorers: Mapping[str, Scorer], manifest: Manifest, user: int, settings: Sequence[Tiers]
) -> tuple[list[Array], Floats]:
    """The items at each setting, and the revenue that the best ranker expects of them. No outcome is looked at."""
    candidates = funnel.retrieve(user, max(tiers.depth for tiers in settings))
    coarse = scorers[COARSE](funnel.history.coarse(*candidates))
    orders = {depth: best_first(coarse[:depth]) for depth in {tiers.depth for tiers in settings}}
    scored = [orders[tiers.depth][: tiers.fine] for tiers in settings]
    used = np.unique(np.concatenate(scored))
    features, cheap, best = funnel.history.fine(user, *candidates.take(used)), *np.zeros((2, len(coarse)), np.float32)
    cheap[used] = scorers[manifest.model[0]](features)
    lengths = [manifest.shown * (1 if tiers.model == manifest.model[0] else SHORTLIST) for tiers in settings]
    shortlists = [each[best_first(cheap[each])[:length]] for each, length in zip(scored, lengths, strict=True)]
    listed = np.unique(np.concatenate(shortlists))
    best[listed] = scorers[manifest.model[-1]](features[np.searchsorted(used, listed)])
    shown = [each[best_first(best[each])[: manifest.shown]] for each in shortlists]
    return [candidates.items[each] for each in shown], np.array([best[each].sum() for each in shown])


def costs_ms(funnel: Funnel, scorers: Mapping[str, Scorer], users: Sequence[int], settings: Sequence[Tiers]) -> Floats:
    """CPU time: the median over a few users. Settings take turns, so that a busy moment favours none."""

    def timed_ms(user: int, tiers: Tiers) -> float:
        began_s = time.thread_time()
        candidates = funnel.shortlist(user, tiers, scorers[COARSE])
        best_first(scorers[tiers.model](funnel.history.fine(user, *candidates)))
        return 1000 * (time.thread_time() - began_s)

    times_ms = np.median([[timed_ms(user, tiers) for tiers in settings] for user in users[:TIMED_USERS]], axis=0)
    # Time is linear in the items at each stage, and a fit to that has less noise than the timings.
    models = np.array([[tiers.model == each for each in scorers] for tiers in settings])
    depths, fines = np.minimum([tiers[:2] for tiers in settings], funnel.items).T
    items = np.column_stack([depths, models, models * fines[:, None]])
    rates = np.linalg.lstsq(items / times_ms[:, None], np.ones(len(settings)))[0]
    return np.asarray(np.maximum(items @ rates, times_ms.min() / 2))
