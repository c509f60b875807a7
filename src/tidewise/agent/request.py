"""One request's passage through the application, shared by its adapter and its knobs."""


class Shed(BaseException):
    """Unwinds a request that is being turned away, from its first `choose` to the adapter.

    A request's value is not known any earlier. Like cancellation this is no error, so it passes
    `except Exception` and error reporters by. It is raised only where an adapter is there to catch it.
    """


class Request:
    __slots__ = (
        "answered", "chosen", "exclusive", "held_ms", "id", "logged", "open", "price", "queued_ms", "resumed_ms",
        "shed", "spent_ms", "started_ms", "tails", "worth",
    )  # fmt: skip

    def __init__(self, started_ms: float, queued_ms: float, exclusive: bool) -> None:
        self.started_ms = started_ms
        self.queued_ms = queued_ms  # in the socket and the event loop, before `started_ms`
        self.exclusive = exclusive  # the worker serves nothing else until this request is done
        self.id: object = None
        self.logged: float | None = None  # its weight in the decision log, once drawn; 0 if left out
        self.price = 0.0  # fixed at the first choice, for all of its knobs
        self.worth: float | None = None
        self.chosen = self.shed = self.answered = False
        self.spent_ms = 0.0  # the cost of its blocks so far
        self.open: dict[object, float] = {}  # its own share of the work under way
        self.tails: dict[object, float] = {}  # when each knob's last block ended
        self.held_ms = 0.0  # how long its task has held the event loop, up to `resumed_ms`
        self.resumed_ms: float | None = None  # set while its task runs

    def holding_ms(self, now_ms: float) -> float | None:
        """How long its task has held the loop; None when another task asks."""
        return None if self.resumed_ms is None else self.held_ms + now_ms - self.resumed_ms
