"""The agent's public face."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, SupportsFloat
from wsgiref.types import WSGIApplication

from pydantic import ValidationError

from tidewise._errors import InputError
from tidewise.agent import process
from tidewise.agent.asgi import App, Asgi
from tidewise.agent.call import Call
from tidewise.agent.choice import Tier
from tidewise.agent.decisions import DecisionLog
from tidewise.agent.door import Door
from tidewise.agent.job import job
from tidewise.agent.knob import TOP, Knob, is_number
from tidewise.agent.module import Module
from tidewise.agent.valuer import number_of
from tidewise.agent.wsgi import Wsgi
from tidewise.contracts.policy import explain
from tidewise.contracts.scenario import MAX_SCENARIOS, Share, check_floors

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
        scenarios: The kinds of request that share this module, each with any of `target_ms`,
            `weight` and `floor`.
        trust: Callers are your own services or proxy. Believe the value and scenario in their
            baggage, and let their deadlines and waits move the price.
        controller: The URL of a controller to report to and take policies from; else the variable
            TIDEWISE_CONTROLLER. Standbys follow it, with commas between.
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
        scenarios: Mapping[str, Mapping[str, float]] | None = None,
        trust: bool = False,
        controller: str | None = None,
    ) -> None:
        _check_name(name)
        if not is_number(target_ms) or not 0 < target_ms < math.inf:
            raise InputError(f"target_ms is {target_ms!r}; expected a number of milliseconds above zero")
        if not is_number(explore) or not 0 <= explore <= 1:
            raise InputError(f"explore is {explore!r}; expected a share from 0 to 1")
        if explore and (log is None or shadow):
            raise InputError(
                f"explore is {explore!r}, which needs log= and no shadow mode; set it to 0 or change those"
            )
        if not isinstance(trust, bool):
            raise InputError(f"trust is {trust!r}; expected True or False")
        shares = _shares(name, scenarios or {})
        decisions = None if log is None else DecisionLog(Path(log), float(explore))
        self._module = Module(name, float(target_ms), shed is not False, bool(shadow), decisions, shares, trust)
        self._door = Door(self._module, shed, exempt)
        process.adopt(self._module)
        if urls := os.environ.get("TIDEWISE_CONTROLLER") if controller is None else controller:
            from tidewise.agent.link import Link

            self._link = Link(self._module, urls)
            self._module.on_first_step.append(self._link.start)
            self._link.start()

    @property
    def price(self) -> float:
        """What one CPU-millisecond must earn now; 0 while there is capacity to spare."""
        self._module.catch_up()
        return self._module.regulator.price

    @property
    def left_ms(self) -> float:
        """What remains of the current request's deadline, down to 0. Outside a request, the target."""
        request = self._module.current()
        return max(0.0, request.left_ms(self._module.clock_ms())) if request else self._module.target_ms

    def tag(self, *, scenario: str | None = None, value: SupportsFloat | None = None) -> None:
        """Say what the current request is, ahead of its first choice or call. Both travel on with its calls."""
        module = self._module
        if (request := module.current()) is None:
            return
        if isinstance(scenario, str) and len(scenario) <= 200:
            request.lane = module.lane(scenario)
        elif scenario is not None:
            module.faults["unknown_scenario"] += 1
        if value is not None and (worth := number_of(value, module)) is not None:
            request.worth = worth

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
        budget_ms: float | None = None,
        percentile: float | None = None,
        within: Knob[Any] | None = None,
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
            budget_ms: Hold each group's mean latency in the block to this.
            percentile: Hold this percentile to the budget, in place of the mean.
            within: An earlier knob whose tier this one's may not exceed. The two are chosen jointly.
        """
        _check_name(name)
        module = self._module
        if any(ledger.name == name for ledger in module.ledgers):
            raise InputError(f"knob {name!r} exists already; declare each knob once, at start-up")
        if len(module.ledgers) >= MAX_KNOBS:
            raise InputError(f"knob {name!r} is past the limit of {MAX_KNOBS} knobs in one agent")
        return Knob(module, name, tiers, gains, default, curves, costs, remote, budget_ms, percentile, within)

    def asgi(self, app: App) -> App:
        """Wrap an ASGI application, outermost, so that the agent sees its queue and can turn requests away."""
        return Asgi(app, self._door)

    def wsgi(self, app: WSGIApplication) -> WSGIApplication:
        """Wrap a WSGI application, as `asgi` does."""
        return Wsgi(app, self._door)

    def job(
        self, headers: Mapping[Any, Any] | None = None, *, waited_ms: float = 0.0
    ) -> AbstractContextManager[None, Any]:
        """Treat the `with` block as one request: a message that spent `waited_ms` in a queue. None is shed."""
        return job(self._door, headers or {}, waited_ms)

    def grpc_server(self, *, aio: bool = False) -> Any:
        """An interceptor for `grpc.server`, or with `aio` for `grpc.aio.server`."""
        from tidewise.agent import rpc

        return (rpc.AioServer if aio else rpc.Server)(self._door)

    def call(self, module: str) -> Call:
        """Time a call to another module, and give the headers that carry the deadline, value and scenario to it."""
        return Call(self._module, module)

    def httpx(self, module: str, transport: Any = None) -> Any:
        """A transport for an httpx client that calls `module`. It wraps `transport`, or a default one."""
        from tidewise.agent.http_client import Transport

        _check_name(module)
        return Transport(self._module, module, transport)

    def grpc_client(self, module: str, *, aio: bool = False) -> Any:
        """An interceptor for a channel to `module`: for `grpc.intercept_channel`, or with `aio` for `grpc.aio`."""
        from tidewise.agent import rpc

        _check_name(module)
        return (rpc.AioClient if aio else rpc.Client)(self._module, module)


def _shares(module: str, scenarios: Mapping[str, Mapping[str, float]]) -> dict[str, Share]:
    if not isinstance(scenarios, Mapping) or len(scenarios) > MAX_SCENARIOS:
        raise InputError(f"scenarios is {scenarios!r:.80}; expected a dict of up to {MAX_SCENARIOS}, by name")
    shares = {}
    for name, fields in scenarios.items():
        _check_name(name)
        try:
            shares[name] = Share.model_validate(fields)
        except ValidationError as error:
            placed = [{**each, "loc": ("scenarios", name, *each["loc"])} for each in error.errors()]
            raise InputError(explain(placed)) from error
    check_floors(shares, module)
    return shares


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 200:
        raise InputError(f"name is {name!r}; expected text of 1 to 200 characters")
