"""What a module of a topology does for a request: its knobs in order, then its calls, with any faults."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from random import Random

import numpy as np

from tidewise._errors import InputError
from tidewise.agent.call import Call
from tidewise.agent.knob import Knob
from tidewise.agent.module import Module
from tidewise.contracts import headers
from tidewise.lab.simulation.events import Events
from tidewise.lab.simulation.replica import Replica, Visit
from tidewise.lab.simulation.topology import Fault, KnobSpec, Topology

REFUSAL = 0.5  # of a request's handling, for turning it away
FAILING = 0.3  # of a block's time, before it fails
JITTERS = 10_007


class InjectedError(Exception):
    pass


@dataclass(slots=True)
class Trace:
    """One request from outside, through all the modules that it visits."""

    scenario: str
    size: float
    gains: float = 0.0
    status: int = 200


class Network:
    """Sends each request to a replica at random, as a load balancer does that knows only which are up."""

    def __init__(self, events: Events, topology: Topology, seed: int) -> None:
        self.events, self.delay_ms, self.random = events, topology.network_ms, Random(seed)
        noise = np.random.default_rng([seed, 2]).lognormal(-(topology.noise**2) / 2, topology.noise, JITTERS)
        self.jitter: Callable[[], float] = cycle(noise.tolist()).__next__
        self.live: dict[str, Sequence[Service]] = {}

    def send(
        self,
        module: str,
        trace: Trace,
        told: headers.Incoming,
        at_ms: float,
        reply: Callable[[float, str | None], None],
    ) -> None:
        """It arrives at `at_ms`. `reply` is told when the reply leaves, and the offer that it carries."""

        def replied(visit: Visit) -> None:
            trace.status = trace.status if visit.status == 200 else visit.status
            reply(visit.replied_ms, visit.offer)

        if services := self.live[module]:
            service = services[int(self.random.random() * len(services))]
            visit = Visit(partial(service.handle, trace), replied, told, REFUSAL * service.handling_ms)
            self.events.at(at_ms, service.replica.take, visit)
        else:
            trace.status = 500
            reply(at_ms, None)


class Service:
    def __init__(self, network: Network, topology: Topology, name: str) -> None:
        self._network, self._spec = network, topology.modules[name]
        shares = {each: scenario for each, scenario in topology.scenarios.items() if name in scenario.modules}
        self._stages: Mapping[str, Sequence[Sequence[str]]] = {
            each: scenario.stages.get(name, ()) for each, scenario in shares.items()
        }
        target_ms = max((scenario.target_ms for scenario in shares.values()), default=1.0)
        self.module = Module(name, target_ms, self._spec.shed, scenarios=shares, trusting=True, keep=self._spec.keep)
        self.replica = Replica(network.events, self.module)
        self.faults: list[Fault] = []
        self._knobs: dict[str, Knob[float]] = {}
        for each, spec in self._spec.knobs.items():
            options = spec.model_dump(include={"remote", "budget_ms", "percentile"})
            try:
                leader = self._knobs[spec.within] if spec.within else None
                self._knobs[each] = Knob(self.module, each, spec.tiers, spec.gains, within=leader, **options)
            except InputError as error:
                raise InputError(f"modules.{name}: {error}") from error

    @property
    def handling_ms(self) -> float:
        return self._spec.handling_ms * (self._slowness(None) if self.faults else 1.0)

    async def handle(self, trace: Trace, visit: Visit) -> bool:
        for name, spec in self._spec.knobs.items():
            if spec.scenarios is None or trace.scenario in spec.scenarios:
                try:
                    await self._block(trace, visit, self._knobs[name], spec)
                except InjectedError:
                    if not spec.remote:  # a service goes on without what a dependency failed to give
                        return False
        if not self._knobs and self._fails(None):
            return False
        for stage in self._stages[trace.scenario]:
            for name in stage:
                self._call(trace, visit, name)
            await self.replica.wait(visit, len(stage))
        self.replica.work((1 - REFUSAL) * self.handling_ms)
        return True

    async def _block(self, trace: Trace, visit: Visit, knob: Knob[float], spec: KnobSpec) -> None:
        size, replica = trace.size if spec.sized else 1.0, self.replica
        with knob.choose(size=None if size == 1 else size) as tier:
            place = spec.tiers.index(tier)
            took_ms, fails = spec.cost_ms[place] * size * self._network.jitter(), False
            if self.faults and took_ms:  # a tier that costs nothing skips the work, and its faults with it
                fails = self._fails(knob.name)
                took_ms *= self._slowness(knob.name) * (FAILING if fails else 1.0)
            if spec.remote:
                replica.events.at(replica.now_ms + took_ms, replica.resume, visit)
                await replica.wait(visit)
            else:
                replica.work(took_ms)
            if fails:
                raise InjectedError
            trace.gains += spec.gains[place]

    def _call(self, trace: Trace, visit: Visit, name: str) -> None:
        network, replica, call = self._network, self.replica, Call(self.module, name).__enter__()

        def returned(offer: str | None) -> None:
            replica.pause()
            call.replied(200, {headers.OFFER: offer} if offer else {})
            call.__exit__(None, None, None)
            replica.resume(visit)

        def reply(left_ms: float, offer: str | None) -> None:
            network.events.at(left_ms + network.delay_ms, returned, offer)

        network.send(name, trace, headers.read(call.headers), replica.now_ms + network.delay_ms, reply)

    def _striking(self, kind: str, knob: str | None) -> list[Fault]:
        """A fault of the whole module spares its remote knobs, which are other services."""
        remote = knob is not None and self._spec.knobs[knob].remote
        return [each for each in self.faults if each.kind == kind and (each.knob == knob or not (each.knob or remote))]

    def _slowness(self, knob: str | None) -> float:
        return max((fault.factor for fault in self._striking("slow", knob)), default=1.0)

    def _fails(self, knob: str | None) -> bool:
        return any(self._network.random.random() < fault.share for fault in self._striking("fail", knob))
