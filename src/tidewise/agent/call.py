"""One call to another service: gives it its part of the deadline, and learns what it takes."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from tidewise.agent import wire
from tidewise.agent.callee import Callee
from tidewise.agent.itinerary import MAX_SPANS, Rest
from tidewise.agent.module import Module
from tidewise.agent.request import Request
from tidewise.control.deadline import MARGIN
from tidewise.control.stages import grant

HEARSAY = 0.75  # a deadline that a stranger cut to less than this share must not set the pace downstream


class Call:
    """Made by `Agent.call`. Inside a remote knob's block it is that block's work, and else a stage of its own."""

    def __init__(self, module: Module, name: str, baggage: Iterable[str] = ()) -> None:
        self._module, self._name, self._baggage = module, name, baggage
        self._stage: tuple[Request, Callee, Rest, float] | None = None
        self._block: Any = None
        self._failed = False
        self._offer: str | None = None
        self.headers: dict[str, str] = {}
        """To be sent with the call."""

    def replied(self, status: int, headers: Mapping[str, str]) -> None:
        """Pass on an HTTP reply, for its failure and for what the callee says that more time would earn."""
        try:
            self._failed, self._offer = status >= 500 or status == 429, headers.get(wire.OFFER)
        except Exception:
            self._module.fault()

    def __enter__(self) -> Self:
        try:
            if request := self._module.current():
                baggage = (*self._baggage, *request.baggage)
                hearsay = not request.believed and request.deadline_ms < HEARSAY * request.lane.deadline_ms
                self.headers = wire.write(self._begin(request), request.worth, request.lane.name, baggage, hearsay)
        except Exception:
            self._module.fault()
        return self

    def __exit__(self, raised: object, error: object, traceback: object) -> None:
        try:
            self._end(self._module.clock_ms())
        except Exception:
            self._module.fault()

    def _begin(self, request: Request) -> float:
        """Returns the time that the callee may take."""
        module = self._module
        now_ms = module.clock_ms()
        left_ms = request.left_ms(now_ms) - MARGIN * module.pace_ms
        if (block := module.remote_block.get()) and block.serves(request):
            self._block = block
            rest: Rest = self._block.rest
            return grant(self._block.frontier(), *rest.frontiers(), left_ms - rest.tail_ms)
        callee = request.lane.callee(self._name)
        rest = request.lane.itinerary.visit(request, callee, module.steps)
        self._stage, left_ms = (request, callee, rest, now_ms), left_ms - rest.tail_ms
        own = callee.frontier()
        if rest.after and callee.budget_ms():  # what earlier stages saved or lost is shared in proportion
            own_ms = max(own.ms[0], rest.beside_ms)
            left_ms *= own_ms / (own_ms + rest.most_ms)
        elif rest.after:
            left_ms = grant(own, *rest.frontiers(), left_ms)
        return left_ms - callee.transit_ms

    def _end(self, now_ms: float) -> None:
        if self._block and self._failed:
            self._block.failed = True
        if self._stage:
            request, callee, rest, began_ms = self._stage
            request.last_ms = now_ms
            callee.note(now_ms - began_ms, self._offer)
            request.spent_ms += now_ms - began_ms
            request.outside_ms += now_ms - began_ms
            if len(request.spans) < MAX_SPANS:
                request.spans.append((began_ms, now_ms, callee, rest))
