"""One request's passage through the application, shared by its adapter, its knobs and its calls."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidewise.agent.itinerary import Span, Stage
    from tidewise.agent.lane import Lane


class Shed(BaseException):
    """Unwinds a request that is being turned away, from its first `choose` to the adapter.

    A request's value is not known any earlier. Like cancellation this is no error, so it passes
    `except Exception` and error reporters by. It is raised only where an adapter is there to catch it.
    """


class Request:
    __slots__ = (
        "answered", "baggage", "believed", "chosen", "exclusive", "failed", "held_ms", "id", "lane", "last_ms",
        "limit_ms", "logged", "offered", "open", "outside_ms", "price", "queued_ms", "resumed_ms", "served", "shed",
        "sheddable", "spans", "spent_ms", "started_ms", "tiers", "upstream_ms", "visits", "wants_offer", "worth",
    )  # fmt: skip

    def __init__(self, lane: Lane, started_ms: float, queued_ms: float, exclusive: bool) -> None:
        self.lane = lane
        self.started_ms = started_ms
        self.queued_ms = queued_ms  # in the socket and the event loop, before `started_ms`
        self.exclusive = exclusive  # the worker serves nothing else until this request is done
        self.limit_ms = math.inf  # the time that its caller allows
        self.upstream_ms = 0.0  # what it says it had waited before that queue
        self.baggage: tuple[str, ...] = ()  # others' members, to be passed on
        self.id: object = None
        self.logged: float | None = None  # its weight in the decision log, once drawn; 0 if left out
        self.price = 0.0  # fixed at the first choice, for all of its knobs
        self.worth: float | None = None
        self.offered = self.served = 0.0  # the value of its best tiers, and of those that it got
        self.sheddable = True
        self.believed = False  # its deadline comes from a trusted caller, and from none before that
        self.chosen = self.shed = self.answered = self.failed = self.wants_offer = False
        self.spent_ms = 0.0  # the cost of its blocks so far, and its waits on other services
        self.outside_ms = 0.0  # those waits alone
        self.open: dict[object, float] = {}  # its own share of the work under way
        self.tiers: dict[object, int] = {}  # the latest of each knob that others stay within
        self.visits: dict[Stage, int] = {}
        self.spans: list[Span] = []
        self.last_ms: float | None = None  # when its last block or call ended
        self.held_ms = 0.0  # how long its task has held the event loop, up to `resumed_ms`
        self.resumed_ms: float | None = None  # set while its task runs

    @property
    def deadline_ms(self) -> float:
        """The latency that it may have, from its arrival here."""
        deadline_ms = self.lane.deadline_ms - self.upstream_ms
        return deadline_ms if deadline_ms < self.limit_ms else self.limit_ms

    def left_ms(self, now_ms: float) -> float:
        return self.deadline_ms - self.queued_ms - (now_ms - self.started_ms)

    def holding_ms(self, now_ms: float) -> float | None:
        """How long its task has held the loop; None when another task asks."""
        return None if self.resumed_ms is None else self.held_ms + now_ms - self.resumed_ms
