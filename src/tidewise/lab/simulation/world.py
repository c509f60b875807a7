"""The event loop of a simulation: requests, faults and the controller's ticks, in order of time."""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats
from tidewise.lab.run import Run
from tidewise.lab.simulation.overseer import TICK_S, Overseer, Tick
from tidewise.lab.simulation.replica import Journey, Replica, Visit
from tidewise.lab.simulation.topology import Fault, Topology, visits
from tidewise.lab.simulation.traffic import draw_all

MAX_VISITS = 50_000_000  # about an hour's work
JITTERS = 10_007


@dataclass(frozen=True)
class Outcome:
    """Of one scenario, with an entry for each request."""

    run: Run  # a request that any module turned away has status 503, and one that any failed 500
    worths: Floats
    gains: Floats  # the share of its best tiers' value that it got


@dataclass(frozen=True)
class Result:
    outcomes: Mapping[str, Outcome]
    ticks: list[Tick]


class World:
    def __init__(self, topology: Topology, folder: Path, seed: int) -> None:
        self._topology, self.controlled, self.network_ms = topology, topology.controller, topology.network_ms
        self.random = Random(seed)
        noise = np.random.default_rng([seed, 2]).lognormal(-(topology.noise**2) / 2, topology.noise, JITTERS)
        self.jitter: Callable[[], float] = cycle(noise.tolist()).__next__
        self._events: list[tuple[float, int, Callable[[float, Any], None], Any]] = []
        self._order = count()
        self.replicas = {
            name: [Replica(self, topology, name) for _ in range(module.replicas // topology.sample)]
            for name, module in topology.modules.items()
        }
        self._live = dict(self.replicas)
        self._arrivals = draw_all(topology, folder, seed)
        total = sum(len(each.times_s) * visits(topology.scenarios[name]) for name, each in self._arrivals.items())
        if total > MAX_VISITS:
            raise InputError(f"that is {total:,} visits to modules, past the limit of {MAX_VISITS:,}; raise sample")
        self.seconds = max(float(each.times_s[-1]) for each in self._arrivals.values())

    def at(self, time_ms: float, action: Callable[[float, Any], None], subject: Any) -> None:
        heapq.heappush(self._events, (time_ms, next(self._order), action, subject))

    def send(self, module: str, visit: Visit) -> None:
        """To a replica at random, as a load balancer that knows only which are up."""
        if replicas := self._live[module]:
            self.at(visit.arrived_ms, replicas[int(self.random.random() * len(replicas))].take, visit)
        else:
            visit.journey.status = 500
            visit.reply(visit.arrived_ms, None)

    def run(self, on_progress: Callable[[float], None] | None = None) -> Result:
        """`on_progress` is told the seconds simulated so far."""
        forecasts = {name: each.forecast for name, each in self._arrivals.items()}
        overseer = Overseer(self._topology, self.replicas, forecasts)
        outcomes = {name: self._start(name) for name in self._arrivals}
        for fault in self._topology.faults:
            self.at(1000 * fault.start_s, self._toggle, (fault, True))
            self.at(1000 * (fault.start_s + fault.seconds), self._toggle, (fault, False))
        for tick in range(1, math.ceil(self.seconds / TICK_S) + 1):
            self._run_until(1000 * tick * TICK_S)
            overseer.tick(tick * TICK_S, self._live)
            if on_progress:
                on_progress(tick * TICK_S)
        self._run_until(math.inf)
        if any(each.module.faults["internal"] for replicas in self.replicas.values() for each in replicas):
            raise RuntimeError("the agent failed in the simulation; its errors are logged above")
        return Result(outcomes, overseer.ticks)

    def _run_until(self, end_ms: float) -> None:
        events = self._events
        while events and events[0][0] < end_ms:
            time_ms, _, action, subject = heapq.heappop(events)
            action(time_ms, subject)

    def _start(self, name: str) -> Outcome:
        """Each arrival schedules the next, which keeps the heap small."""
        arrivals, scenario = self._arrivals[name], self._topology.scenarios[name]
        size, entry, best = len(arrivals.times_s), scenario.chain().entry, self._best_gains(name)
        run = Run(arrivals.times_s, np.full(size, np.nan), np.zeros(size, np.int16), np.zeros(size))
        gains = np.zeros(size)

        def arrive(now_ms: float, index: int) -> None:
            journey = Journey(name, float(arrivals.worths[index]), float(arrivals.sizes[index]))

            def reply(left_ms: float, _: str | None) -> None:
                run.latency_ms[index], run.status[index] = left_ms - now_ms, journey.status
                gains[index] = journey.gains / best if best else 1.0

            self.send(entry, Visit(journey, now_ms, math.inf, reply))
            if index + 1 < size:
                self.at(1000 * float(arrivals.times_s[index + 1]), arrive, index + 1)

        self.at(1000 * float(arrivals.times_s[0]), arrive, 0)
        return Outcome(run, arrivals.worths, gains)

    def _best_gains(self, name: str) -> float:
        scenario = self._topology.scenarios[name]
        visited, stages = [scenario.chain().entry], scenario.stages
        for module in visited:
            visited += [each for stage in stages.get(module, ()) for each in stage]
        knobs = (knob for module in visited for knob in self._topology.modules[module].knobs.values())
        return sum(max(knob.gains) for knob in knobs if knob.scenarios is None or name in knob.scenarios)

    def _toggle(self, _: float, change: tuple[Fault, bool]) -> None:
        fault, begins = change
        replicas = self.replicas[fault.module]
        for replica in replicas[: math.ceil(fault.replicas / self._topology.sample) if fault.replicas else None]:
            (replica.faults.append if begins else replica.faults.remove)(fault)
        self._live[fault.module] = [each for each in replicas if all(one.kind != "lose" for one in each.faults)]
