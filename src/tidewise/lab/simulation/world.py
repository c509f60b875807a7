"""Running a topology: its traffic and faults, through real agents and the real controller."""

import logging
import math
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import ValidationError

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats
from tidewise.contracts.headers import Incoming
from tidewise.contracts.policy import ScenarioPolicy, explain
from tidewise.lab.run import Run
from tidewise.lab.simulation.events import Events
from tidewise.lab.simulation.service import Network, Service, Trace
from tidewise.lab.simulation.timeline import TICK_S, Tick, Timeline
from tidewise.lab.simulation.topology import Fault, Topology, visits
from tidewise.lab.simulation.traffic import draw_all

MAX_VISITS = 50_000_000  # some hours' work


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
        self._topology, self._events = topology, Events()
        self._network = Network(self._events, topology, seed)
        self.services = {
            name: [Service(self._network, topology, name) for _ in range(module.replicas // topology.sample)]
            for name, module in topology.modules.items()
        }
        self._network.live.update(self.services)
        self._arrivals = draw_all(topology, folder, seed)
        total = sum(len(each.times_s) * visits(topology.scenarios[name]) for name, each in self._arrivals.items())
        if total > MAX_VISITS:
            raise InputError(f"that is {total:,} visits to modules, past the limit of {MAX_VISITS:,}; raise sample")
        self.seconds = max(float(each.times_s[-1]) for each in self._arrivals.values())

    def run(self, on_progress: Callable[[float], None] | None = None) -> Result:
        """`on_progress` is told the seconds simulated so far."""
        timeline, outcomes = Timeline(self.services), {name: self._start(name) for name in self._arrivals}
        for fault in self._topology.faults:
            self._events.at(1000 * fault.start_s, self._toggle, fault, True)
            self._events.at(1000 * (fault.start_s + fault.seconds), self._toggle, fault, False)
        with self._controlled() if self._topology.controller else nullcontext():
            for tick in range(1, math.ceil(self.seconds / TICK_S) + 1):
                self._events.run_until(1000 * tick * TICK_S)
                timeline.tick(tick * TICK_S)
                if on_progress:
                    on_progress(tick * TICK_S)
            self._events.finish()
        if any(each.module.faults["internal"] for services in self.services.values() for each in services):
            raise RuntimeError("the agent failed in the simulation; its errors are logged above")
        return Result(outcomes, timeline.ticks)

    @contextmanager
    def _controlled(self) -> Iterator[None]:
        from tidewise.lab.simulation.controller import SimulatedController  # needs the controller's libraries

        with TemporaryDirectory(prefix="tidewise-") as folder:
            host = SimulatedController(self._events, Path(folder), 0.0, secrets.token_hex(), lag_s=self._topology.lag_s)
            alerts = logging.getLogger("tidewise.controller")  # logged with the wall clock's time, they would mislead
            alerts.disabled = True
            try:
                assert host.controller
                for name, scenario in self._topology.scenarios.items():
                    try:
                        policy = ScenarioPolicy.model_validate(scenario.model_dump(exclude={"traffic"}))
                    except ValidationError as error:
                        raise InputError(f"scenarios.{name}.{explain(error.errors())}") from error
                    host.put("scenario", name, policy)
                    host.controller.scenarios.expect(name, self._arrivals[name].forecast)
                for name, services in self.services.items():
                    for place, service in enumerate(services):
                        service.replica.report_to(host.post, f"{name:.150}-{place}")
                yield
            finally:
                alerts.disabled = False
                host.store.engine.dispose()

    def _start(self, name: str) -> Outcome:
        """Each arrival schedules the next, which keeps the heap small."""
        arrivals, scenario = self._arrivals[name], self._topology.scenarios[name]
        size, entry, best = len(arrivals.times_s), scenario.chain().entry, self._best_gains(name)
        run = Run(arrivals.times_s, np.full(size, np.nan), np.zeros(size, np.int16), np.zeros(size))
        gains = np.zeros(size)

        def arrive(index: int) -> None:
            now_ms, trace = self._events.now_ms, Trace(name, float(arrivals.sizes[index]))

            def reply(left_ms: float, _: str | None) -> None:
                run.latency_ms[index], run.status[index] = left_ms - now_ms, trace.status
                gains[index] = trace.gains / best if best else 1.0

            self._network.send(
                entry, trace, Incoming(value=float(arrivals.worths[index]), scenario=name), now_ms, reply
            )
            if index + 1 < size:
                self._events.at(1000 * float(arrivals.times_s[index + 1]), arrive, index + 1)

        self._events.at(1000 * float(arrivals.times_s[0]), arrive, 0)
        return Outcome(run, arrivals.worths, gains)

    def _best_gains(self, name: str) -> float:
        scenario = self._topology.scenarios[name]
        visited, stages = [scenario.chain().entry], scenario.stages
        for module in visited:
            visited += [each for stage in stages.get(module, ()) for each in stage]
        knobs = (knob for module in visited for knob in self._topology.modules[module].knobs.values())
        return sum(max(knob.gains) for knob in knobs if knob.scenarios is None or name in knob.scenarios)

    def _toggle(self, fault: Fault, begins: bool) -> None:
        services = self.services[fault.module]
        for service in services[: math.ceil(fault.replicas / self._topology.sample) if fault.replicas else None]:
            (service.faults.append if begins else service.faults.remove)(fault)
            service.replica.up = all(each.kind != "lose" for each in service.faults)
        self._network.live[fault.module] = [each for each in services if each.replica.up]
