"""Figures that a dashboard sampled about evenly, in one series or in several, as requests in even periods."""

from collections.abc import Sequence

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats, Ints

JITTER = 0.25  # of a period, by which a sample may be early or late
REGULAR = 0.8  # of the gaps must be within that
LEAST_SAMPLES = 3  # of a series, on average
MAX_PERIODS = 50_000_000


def series_of(times_s: Floats, labels: Sequence[Ints]) -> Ints:
    """A number for each row's series. The labels tell series apart only if each then has a regular period."""
    one = np.zeros(len(times_s), np.int64)
    few = [codes for codes in labels if LEAST_SAMPLES * (codes.max() + 1) <= len(codes)]
    series: Ints = np.unique(np.stack([one, *few], 1), axis=0, return_inverse=True)[1].ravel() if few else one
    return series if few and common_period(times_s, series) else one


def common_period(times_s: Floats, series: Ints) -> float | None:
    """None unless most rows follow the one before in their series by about the same time."""
    order = np.lexsort((times_s, series))
    gaps_s = np.diff(times_s[order])[np.diff(series[order]) == 0]
    if len(gaps_s) < len(times_s) * (1 - 1 / LEAST_SAMPLES):
        return None
    period_s = float(np.median(gaps_s).round(6))
    return period_s if period_s and (np.abs(gaps_s - period_s) <= JITTER * period_s).mean() >= REGULAR else None


def on_a_grid(times_s: Floats, amounts: Floats, series: Ints, rates: bool) -> tuple[Floats, Floats, float]:
    """Each period's start and requests, and their length. `times_s` start from 0.

    A figure holds until the next of its series. Traces leave out periods with no traffic, so a long gap is not a long
    period.
    """
    if (period_s := common_period(times_s, series)) is None:
        lengths_s, often = np.unique(np.diff(np.unique(times_s)).round(6), return_counts=True)
        period_s = float(lengths_s[often.argmax()])
    if not period_s or times_s.max() / period_s > MAX_PERIODS:
        raise InputError(f"the trace has periods of {period_s:g} s, and the limit is {MAX_PERIODS:,} of them")
    if np.allclose(times_s / period_s, np.round(times_s / period_s), rtol=0, atol=1e-4):
        order = np.argsort(times_s, kind="stable")
        return times_s[order], amounts[order] * (period_s if rates else 1), period_s
    edges_s = period_s * np.arange(np.ceil(times_s.max() / period_s) + 2)
    so_far, order = np.zeros(len(edges_s)), np.argsort(series, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(series[order])) + 1):
        starts_s, places = np.unique(times_s[rows], return_inverse=True)
        gaps_s = np.diff(starts_s, append=np.inf)
        lengths_s = np.where(gaps_s < 1.5 * period_s, gaps_s, period_s)
        counts = np.bincount(places, amounts[rows]) * (lengths_s if rates else 1)
        knots_s = np.column_stack([starts_s, starts_s + lengths_s]).ravel()
        so_far += np.interp(edges_s, knots_s, np.column_stack([counts.cumsum() - counts, counts.cumsum()]).ravel())
    return edges_s[:-1], np.diff(so_far).clip(0), period_s
