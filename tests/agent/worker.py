"""One replica of the simulator, whose requests take a knob's tiers in proportion."""

from dataclasses import dataclass

import numpy as np

from testbed.workload import GAINS, TIERS
from tidewise import Agent
from tidewise.contracts.headers import read
from tidewise.lab.schedule import from_steps
from tidewise.lab.simulation.events import Events
from tidewise.lab.simulation.replica import Replica, Visit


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


class Worker(Replica):
    def __init__(self, top_ms=8.0, target_ms=100, knobs=1, handling_ms=0.15, event_loop=False, **options):
        self.agent = Agent("simulated", target_ms=target_ms, **options)
        super().__init__(Events(), self.agent._module, event_loop)
        self.knobs = [self.agent.knob(f"knob{n}", TIERS, GAINS) for n in range(knobs)]
        self.top_ms, self.handling_ms = top_ms, handling_ms

    def _visit(self, value, tiers, extra_ms=0.0, **fields):
        async def handle(_):
            for knob in self.knobs:
                with knob.choose(value=value) as tier:
                    self.work(max(0.0, self.top_ms * tier / TIERS[-1] / len(self.knobs) + extra_ms))
                    tiers.append(tier)
            return True

        return Visit(handle, handling_ms=self.handling_ms, **fields)

    def handle(self, arrived_ms, value, headers=None):
        """Serve one request now. Returns its tiers, or none if it was shed."""
        visit = self._visit(value, tiers := [], told=read(headers or {}))
        visit.arrived_ms, self.now_ms = arrived_ms, max(self.now_ms, arrived_ms)
        self.run(visit)
        assert not self.module.faults["internal"]
        return tiers

    def play(self, steps, seed=0, unit=1.0, sigma=1.2, extra_ms=None, stalls=(), values=None):
        """`extra_ms` maps a time in seconds to what the next request takes beyond its tier's cost.

        `stalls` has (time in seconds, ms) for the whole process. `values` may change the drawn values.
        """
        times_s = from_steps(steps, seed)
        drawn = unit * np.random.default_rng(seed).lognormal(0, sigma, len(times_s))
        stated = values(times_s, drawn) if values else drawn.tolist()
        extras = {np.searchsorted(times_s, time_s): ms for time_s, ms in (extra_ms or {}).items()}
        rows = np.zeros((len(times_s), 3))

        def arrive(index):
            def note(visit):
                rows[index] = tiers[0] if tiers else 0, visit.replied_ms - visit.arrived_ms, self.module.regulator.price

            self.take(self._visit(stated[index], tiers := [], extras.get(index, 0.0), reply=note))

        for time_s, ms in stalls:
            self.events.at(1000 * time_s, self.pause, ms)
        for index, time_s in enumerate(times_s.tolist()):
            self.events.at(1000 * time_s, arrive, index)
        self.events.finish()
        assert not self.module.faults["internal"]
        return Served(times_s, drawn, *rows.T)
