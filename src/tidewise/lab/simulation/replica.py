"""One simulated process: a single core and an event loop's queue, around the real agent on a simulated clock."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from contextvars import Context
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tidewise._errors import InputError
from tidewise.agent.call import Call
from tidewise.agent.knob import TOP, Knob
from tidewise.agent.module import Module
from tidewise.agent.request import Request, Shed
from tidewise.lab.simulation.topology import Fault, KnobSpec, Topology

if TYPE_CHECKING:
    from tidewise.lab.simulation.world import World

REFUSAL = 0.5  # of a request's handling, for turning it away
FAILING = 0.3  # of a block's time, before it fails


class InjectedError(Exception):
    pass


@dataclass(slots=True)
class Journey:
    """One request from outside, through all the modules that it visits."""

    scenario: str
    worth: float
    size: float
    gains: float = 0.0
    status: int = 200


@dataclass(slots=True)
class Visit:
    journey: Journey
    arrived_ms: float
    limit_ms: float
    reply: Callable[[float, str | None], None]  # when the reply leaves, and the offer that it carries
    context: Context | None = None
    steps: Generator[None, None, None] | None = None
    awaited: int = 0


class Replica:
    def __init__(self, world: World, topology: Topology, name: str) -> None:
        self._world, self._spec = world, topology.modules[name]
        shares = {each: scenario for each, scenario in topology.scenarios.items() if name in scenario.modules}
        self._stages = {each: scenario.stages.get(name, ()) for each, scenario in shares.items()}
        target_ms = max((scenario.target_ms for scenario in shares.values()), default=1.0)
        self.module = Module(name, target_ms, self._spec.shed, scenarios=shares, trusting=True)
        self.now_ms = self.busy_ms = 0.0
        self.module.clock_ms, self.module.cpu_clock_ms = lambda: self.now_ms, lambda: self.busy_ms
        self.faults: list[Fault] = []
        self._arrived: deque[Visit] = deque()
        self._resumed: deque[Visit] = deque()  # these are past the turnstile, and so go first
        self._waking = False
        self._knobs: dict[str, tuple[Knob[float], KnobSpec]] = {}
        for knob_name, spec in self._spec.knobs.items():
            limits = spec.budget_ms, spec.percentile, self._knobs[spec.within][0] if spec.within else None
            try:
                knob = Knob(self.module, knob_name, spec.tiers, spec.gains, TOP, None, None, spec.remote, *limits)
            except InputError as error:
                raise InputError(f"modules.{name}: {error}") from error
            self._knobs[knob_name] = knob, spec

    def take(self, now_ms: float, visit: Visit) -> None:
        """A request arrives, or one of the things that it waits for comes back."""
        if visit.steps:
            visit.awaited -= 1
            if visit.awaited:
                return
        (self._resumed if visit.steps else self._arrived).append(visit)
        if not self._waking:
            self._turn(now_ms, None)

    def _turn(self, now_ms: float, _: None) -> None:
        if now_ms >= self.now_ms:
            self.now_ms = now_ms
            visit = (self._resumed or self._arrived).popleft()
            self.module.behind = len(self._arrived)
            if visit.context is None or visit.steps is None:
                visit.context, visit.steps = Context(), self._serve(visit)
            visit.context.run(next, visit.steps, None)
            self.busy_ms += self.now_ms - now_ms
        self._waking = bool(self._resumed or self._arrived)
        if self._waking:
            self._world.at(self.now_ms, self._turn, None)

    def _serve(self, visit: Visit) -> Generator[None, None, None]:
        module, journey = self.module, visit.journey
        request = module.begin(self.now_ms - visit.arrived_ms, exclusive=True)
        module.believe(request, journey.worth, journey.scenario, visit.limit_ms)
        module.request.set(request)
        handling_ms = self._spec.handling_ms * (self._slowness(None) if self.faults else 1.0)
        self.now_ms += REFUSAL * handling_ms
        try:
            if request.shed:
                raise Shed
            for knob, spec in self._knobs.values():
                if spec.scenarios is None or journey.scenario in spec.scenarios:
                    yield from self._block(visit, knob, spec)
            if not self._knobs and self._fails(None):
                raise InjectedError
            for stage in self._stages[journey.scenario]:
                visit.awaited = len(stage)
                for name in stage:
                    self._call(visit, request, name)
                yield
            self.now_ms += (1 - REFUSAL) * handling_ms
        except Shed:
            journey.status = 503
        except InjectedError:
            journey.status, request.failed = 500, True
        request.wants_offer = not self._world.controlled
        offer = module.offer(request, module.answer(request))
        module.in_flight.discard(request)
        visit.reply(self.now_ms, offer)

    def _block(self, visit: Visit, knob: Knob[float], spec: KnobSpec) -> Generator[None, None, None]:
        journey, world = visit.journey, self._world
        size = journey.size if spec.sized else 1.0
        try:
            with knob.choose(size=None if size == 1 else size) as tier:
                place = spec.tiers.index(tier)
                took_ms, fails = spec.cost_ms[place] * size * world.jitter(), False
                if self.faults and took_ms:  # a tier that costs nothing skips the work, and its faults with it
                    fails = self._fails(knob.name)
                    took_ms *= self._slowness(knob.name) * (FAILING if fails else 1.0)
                if spec.remote:
                    visit.awaited = 1
                    world.at(self.now_ms + took_ms, self.take, visit)
                    yield
                else:
                    self.now_ms += took_ms
                if fails:
                    raise InjectedError
                journey.gains += spec.gains[place]
        except InjectedError:
            if not spec.remote:  # a service goes on without what a dependency failed to give
                raise

    def _call(self, visit: Visit, request: Request, name: str) -> None:
        world, call = self._world, Call(self.module, name)
        limit_ms = call._begin(request)

        def returned(now_ms: float, offer: str | None) -> None:
            call._offer = offer
            call._end(max(now_ms, self.now_ms))
            self.take(now_ms, visit)

        def reply(now_ms: float, offer: str | None) -> None:
            world.at(now_ms + world.network_ms, returned, offer)

        world.send(name, Visit(visit.journey, self.now_ms + world.network_ms, limit_ms, reply))

    def _striking(self, kind: str, knob: str | None) -> list[Fault]:
        """A fault of the whole module spares its remote knobs, which are other services."""
        remote = knob is not None and self._spec.knobs[knob].remote
        return [each for each in self.faults if each.kind == kind and (each.knob == knob or not (each.knob or remote))]

    def _slowness(self, knob: str | None) -> float:
        return max((fault.factor for fault in self._striking("slow", knob)), default=1.0)

    def _fails(self, knob: str | None) -> bool:
        return any(self._world.random.random() < fault.share for fault in self._striking("fail", knob))

    def idle_until(self, now_ms: float) -> None:
        """Let an idle agent's price fall, as a scrape of its metrics would."""
        self.now_ms = max(self.now_ms, now_ms)
        self.module.catch_up()
