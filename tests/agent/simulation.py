"""The real agent in front of a simulated single worker, on a clock that only the simulation moves."""

from dataclasses import dataclass

import numpy as np

from tidewise import Agent
from tidewise.agent.request import Shed
from tidewise.lab.schedule import from_steps

TIERS = [25, 50, 100, 200, 400, 800]
GAINS = [0.55, 0.68, 0.79, 0.88, 0.95, 1.0]


@dataclass
class Served:
    time_s: np.ndarray
    value: np.ndarray
    tier: np.ndarray  # of the first knob; 0 if shed
    latency_ms: np.ndarray
    price: np.ndarray

    def between(self, start_s, end_s=np.inf):
        return self.where((self.time_s >= start_s) & (self.time_s < end_s))

    def where(self, kept):
        return Served(*(column[kept] for column in vars(self).values()))

    def on_time(self, target_ms=100):
        return np.mean((self.tier > 0) & (self.latency_ms <= target_ms))


class Worker:
    def __init__(self, top_ms=8.0, target_ms=100, knobs=1, handling_ms=0.15, **options):
        self.agent = Agent("simulated", target_ms=target_ms, **options)
        self.knobs = [self.agent.knob(f"knob{n}", TIERS, GAINS) for n in range(knobs)]
        self.module = self.agent._module
        self.module.clock_ms = lambda: self.now_ms
        self.module.cpu_clock_ms = lambda: 0.0
        self.now_ms, self.top_ms, self.handling_ms = 0.0, top_ms, handling_ms

    def handle(self, arrived_ms, value, extra_ms=0.0, headers=None):
        """Returns the tiers served, or none if the request was shed."""
        self.now_ms = max(self.now_ms, arrived_ms)
        request = self.agent._door.arrive(headers or {}, self.now_ms - arrived_ms, exclusive=True)
        token, tiers = self.module.request.set(request), []
        self.now_ms += self.handling_ms
        try:
            for knob in () if request.shed else self.knobs:
                with knob.choose(value=value) as tier:
                    self.now_ms += max(0.0, self.top_ms * tier / TIERS[-1] / len(self.knobs) + extra_ms)
                    tiers.append(tier)
        except Shed:
            pass
        self.module.answer(request)
        self.module.request.reset(token)
        self.module.in_flight.discard(request)
        assert not self.module.faults["internal"]
        return tiers

    def run(self, steps, seed=0, unit=1.0, sigma=1.2, extra_ms=None, stalls=(), visible=False):
        """`extra_ms` maps a time in seconds to what the next request takes beyond its tier's cost.

        `stalls` has (time in seconds, ms) for the whole process. A `visible` queue is one behind a turnstile.
        """
        stalls = list(stalls)
        times_s = from_steps(steps, seed)
        values = unit * np.random.default_rng(seed).lognormal(0, sigma, len(times_s))
        extras = {np.searchsorted(times_s, time_s): ms for time_s, ms in (extra_ms or {}).items()}
        rows = []
        for index, (time_s, value) in enumerate(zip(times_s.tolist(), values.tolist(), strict=True)):
            self.now_ms = max(self.now_ms, 1000 * time_s)
            while stalls and 1000 * stalls[0][0] <= self.now_ms:
                self.now_ms += stalls.pop(0)[1]
            self.module.behind = visible * max(0, int(np.searchsorted(times_s, self.now_ms / 1000)) - index - 1)
            tiers = self.handle(1000 * time_s, value, extras.get(index, 0.0))
            rows.append((tiers[0] if tiers else 0, self.now_ms - 1000 * time_s, self.module.regulator.price))
        return Served(times_s, values, *np.array(rows).T)
