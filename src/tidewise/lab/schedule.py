"""When to send each request, in seconds from the start."""

import math
from collections.abc import Sequence

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats, Ints
from tidewise.data.inputs.trace import Trace

MAX_REQUESTS = 20_000_000
MAX_SECONDS = 24 * 3600

Step = tuple[float, float]
"""Requests a second, and for how many seconds."""


def parse_steps(text: str) -> list[Step]:
    try:
        steps = [(float(rate), float(length)) for rate, length in (step.split(":") for step in text.split(","))]
    except ValueError:
        steps = []
    if not steps or not all(0 <= rate < math.inf and 0 < length < math.inf for rate, length in steps):
        raise InputError(f"--step is {text!r}; expected RATE:SECONDS pairs, such as 60:4,600:8,60:4")
    return steps


def from_steps(steps: Sequence[Step], seed: int = 0) -> Floats:
    """Poisson arrivals at each step's rate."""
    rates, lengths_s = np.array(steps, float).T
    _check(float(rates @ lengths_s), float(lengths_s.sum()))
    random = np.random.default_rng(seed)
    return _scatter(np.cumsum(lengths_s) - lengths_s, lengths_s, random.poisson(rates * lengths_s), random)


def from_trace(
    trace: Trace,
    speed: float = 1,
    scale: float = 1,
    start_s: float = 0,
    length_s: float = math.inf,
    seed: int = 0,
) -> Floats:
    """Play for `length_s` from `start_s` into the trace, `speed` times as fast, with `scale` times the requests."""
    return with_rows(trace, speed, scale, start_s, length_s, seed)[0]


def with_rows(
    trace: Trace, speed: float, scale: float, start_s: float, length_s: float, seed: int
) -> tuple[Floats, Ints]:
    """The same times and, of a trace of arrivals, the row that each stands for."""
    if not (0 < speed < math.inf and 0 < scale < math.inf):
        raise InputError(f"--speed is {speed:g} and --scale is {scale:g}; expected numbers above zero")
    starts_s, period_s = (trace.times_s - start_s) / speed, trace.period_s / speed
    counts = scale * (np.ones(len(starts_s)) if trace.counts is None else trace.counts)
    ends_s = np.minimum(starts_s + period_s, length_s)
    inside = (starts_s + period_s >= 0) & (starts_s < length_s)
    starts_s, ends_s, counts = np.maximum(starts_s[inside], 0), ends_s[inside], counts[inside]
    if period_s:
        counts = counts * (ends_s - starts_s) / period_s
    _check(float(counts.sum()), float(ends_s.max(initial=0)))
    random = np.random.default_rng(seed)
    whole = np.floor(counts.round(9) + random.random(len(counts)))  # fractions count on average
    return _scatter(starts_s, ends_s - starts_s, whole, random), np.flatnonzero(inside).repeat(whole.astype(np.intp))


def _scatter(starts_s: Floats, lengths_s: Floats, counts: np.ndarray, random: np.random.Generator) -> Floats:
    periods = np.repeat(np.arange(len(counts)), counts.astype(np.intp))
    if not len(periods):
        raise InputError("there is no request to send; check the rates, --start, --seconds and --scale")
    return np.sort(starts_s[periods] + lengths_s[periods] * random.random(len(periods)))


def _check(requests: float, length_s: float) -> None:
    if requests > MAX_REQUESTS or length_s > MAX_SECONDS:
        raise InputError(
            f"that is {requests:,.0f} requests over {length_s:,.0f} s; the limits are {MAX_REQUESTS:,} and "
            f"{MAX_SECONDS:,} s. Shorten it, or for a trace use --seconds, --speed or --scale"
        )
