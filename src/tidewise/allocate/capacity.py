"""What a number of cores earns over a traffic trace, if each moment's requests are priced to fit them."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.frontier import frontier
from tidewise.allocate.problem import Floats, Ints, Problem

USABLE = 0.9  # of a core; with random arrivals, the rest is the price of a short queue
MAX_CORES = 10**9


@dataclass(frozen=True)
class Sample:
    """Requests that stand for the traffic. Each makes one choice or more, with a value and a cost at each tier."""

    values: Floats  # (choices, tiers)
    costs_ms: Floats
    requests: Ints  # per choice, numbered from 0
    weights: Floats  # per request

    @property
    def margin(self) -> float:
        """How far the requests' mean value may be from the traffic's, as a share of it, at 95%."""
        best = np.bincount(self.requests, self.values.max(axis=1))
        mean = np.average(best, weights=self.weights)
        return float(1.96 * np.linalg.norm(self.weights * (best / mean - 1)) / self.weights.sum())


@dataclass(frozen=True)
class Traffic:
    rates: Floats  # requests a second
    seconds: Floats  # spent at each rate
    span_s: float  # with the times of no traffic

    @property
    def requests(self) -> float:
        return float(self.rates @ self.seconds)


@dataclass(frozen=True)
class Forecast:
    cores: int
    value: float
    busy_core_s: float
    shed: float  # a share of the requests


class Capacity:
    def __init__(self, sample: Sample, traffic: Traffic, overhead_ms: float) -> None:
        """`overhead_ms` is what a request costs outside its knobs, whether it is served or turned away."""
        self._traffic, self._overhead_ms = traffic, overhead_ms
        # Scaling a choice's values and costs alike leaves its tier at every price as it was.
        shares = (sample.weights / sample.weights.sum())[sample.requests, None]
        values, costs_ms = sample.values * shares, sample.costs_ms * shares
        problem = Problem(values, costs_ms)
        best, cheapest = problem.respond(0.0), problem.respond(np.inf)
        self._full_ms = float(best.costs.sum())
        if not best.values.sum() > 0:
            raise InputError("the log's requests earn nothing even at their best tiers; give them values above zero")
        # Under the cost of the lowest tiers, the least valuable requests are turned away.
        order = np.argsort(-np.bincount(sample.requests, best.values) / sample.weights, kind="stable")
        low_ms, low = (np.bincount(sample.requests, each)[order].cumsum() for each in (cheapest.costs, cheapest.values))
        high_ms, high = np.array(frontier(values, costs_ms, 60)).T
        self._ms, self._values = np.r_[0, low_ms, np.maximum(high_ms, low_ms[-1])], np.r_[0, low, high]
        self._admitted = np.r_[0, sample.weights[order].cumsum() / sample.weights.sum(), np.ones(len(high))]
        needed = traffic.rates.max() * (self._full_ms + overhead_ms) / 1000 / USABLE
        if not needed <= MAX_CORES:
            raise InputError(f"the peak would need {needed:.3g} cores; check that costs are in milliseconds")
        self.peak = self.at(max(1, math.ceil(needed - 1e-9)))
        """With enough cores for every request's best tier at the busiest moment."""

    def at(self, cores: int) -> Forecast:
        rates, seconds = self._traffic.rates, self._traffic.seconds
        each_ms = np.minimum(1000 * USABLE * cores / rates - self._overhead_ms, self._full_ms)
        counts = rates * seconds
        value, admitted = (counts @ np.interp(each_ms, self._ms, ys, left=0) for ys in (self._values, self._admitted))
        busy_core_s = counts @ (each_ms + self._overhead_ms) / 1000
        return Forecast(cores, float(value), float(busy_core_s), max(0.0, float(1 - admitted / counts.sum())))

    def busy_ms(self, share: float) -> float:
        """A request's CPU time under an agent that has room, and keeps this share of the value."""
        served = self._admitted >= self._admitted[-1] * (1 - 1e-9)
        return self._overhead_ms + float(np.interp(share * self._values[-1], self._values[served], self._ms[served]))

    def unqueued(self, share: float) -> int:
        """The cores at which such an agent has room even at the peak."""
        return max(1, math.ceil(self._traffic.rates.max() * self.busy_ms(share) / 1000 / USABLE - 1e-9))

    def fewest(self, share: float) -> Forecast:
        """The fewest cores that keep this share of the peak's value."""
        wanted = share * self.peak.value * (1 - 1e-12)
        return self.at(1 + bisect_left(range(1, self.peak.cores), True, key=lambda n: self.at(n).value >= wanted))
