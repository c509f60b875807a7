"""The agent's public face."""

import math
import os
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any
from wsgiref.types import WSGIApplication

from tidewise._errors import InputError
from tidewise.agent import process
from tidewise.agent.asgi import App, Asgi
from tidewise.agent.choice import Tier
from tidewise.agent.decisions import DecisionLog
from tidewise.agent.door import Door
from tidewise.agent.knob import TOP, Knob
from tidewise.agent.module import Module
from tidewise.agent.wsgi import Wsgi

MAX_KNOBS = 256


class Agent:
    """Keeps one service inside its latency target by pricing its compute.

    Args:
        name: The module's name in metrics.
        target_ms: The latency to hold, from a request's arrival to the start of its reply.
        shadow: Decide and record, but serve each knob's default tier and turn nothing away.
        shed: What a request gets when even the lowest tiers cannot keep up. True is 503 with
            Retry-After. Text, bytes, a dict or a list is a 200 with that body. An ASGI or WSGI
            application answers for itself. False turns nothing away.
        exempt: Paths that the agent leaves alone, with all below them, besides health and metrics.
        log: A file to append a sample of decisions to, for `tidewise curves`.
        explore: The share of logged decisions that take a random tier, so that curves can be fitted.
    """

    def __init__(
        self,
        name: str,
        target_ms: float,
        *,
        shadow: bool = False,
        shed: Any = True,
        exempt: Iterable[str] = (),
        log: str | os.PathLike[str] | None = None,
        explore: float = 0.0,
    ) -> None:
        _check_name(name)
        if not _is_number(target_ms) or not 0 < target_ms < math.inf:
            raise InputError(f"target_ms is {target_ms!r}; expected a number of milliseconds above zero")
        if not _is_number(explore) or not 0 <= explore <= 1:
            raise InputError(f"explore is {explore!r}; expected a share from 0 to 1")
        if explore and (log is None or shadow):
            raise InputError(
                f"explore is {explore!r}, which needs log= and no shadow mode; set it to 0 or change those"
            )
        decisions = None if log is None else DecisionLog(Path(log), float(explore))
        self._module = Module(name, float(target_ms), shed is not False, bool(shadow), decisions)
        self._door = Door(self._module, shed, exempt)
        process.adopt(self._module)

    @property
    def price(self) -> float:
        """What one CPU-millisecond must earn now; 0 while there is capacity to spare."""
        self._module.catch_up()
        return self._module.regulator.price

    def knob(
        self,
        name: str,
        tiers: Iterable[Tier],
        gains: Iterable[float] | None = None,
        *,
        default: Tier = TOP,
        curves: str | os.PathLike[str] | None = None,
        costs: Iterable[float] | None = None,
        remote: bool = False,
    ) -> Knob[Tier]:
        """Declare a part of the work that requests can buy more or less of.

        Args:
            name: The knob's name in metrics and in the decision log.
            tiers: What `choose` may return, cheapest first.
            gains: The share of a request's value that each tier earns.
            default: The tier for shadow mode and for when the agent itself fails; else the top one.
            curves: A file from `tidewise curves`, used in place of `gains`.
            costs: Each tier's milliseconds of the scarce resource, where that is not this
                process's CPU. Without it, costs are learned.
            remote: The block waits for another service: it spends the deadline and no local CPU.
        """
        _check_name(name)
        module = self._module
        if any(ledger.name == name for ledger in module.ledgers):
            raise InputError(f"knob {name!r} exists already; declare each knob once, at start-up")
        if len(module.ledgers) >= MAX_KNOBS:
            raise InputError(f"knob {name!r} is past the limit of {MAX_KNOBS} knobs in one agent")
        knob = Knob(module, name, tiers, gains, default, curves, costs, remote)
        module.ledgers += (knob._ledger,)
        return knob

    def asgi(self, app: App) -> App:
        """Wrap an ASGI application, outermost, so that the agent sees its queue and can turn requests away."""
        return Asgi(app, self._door)

    def wsgi(self, app: WSGIApplication) -> WSGIApplication:
        """Wrap a WSGI application, as `asgi` does."""
        return Wsgi(app, self._door)


def _is_number(given: object) -> bool:
    return isinstance(given, Real) and not isinstance(given, bool)


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 200:
        raise InputError(f"name is {name!r}; expected text of 1 to 200 characters")
