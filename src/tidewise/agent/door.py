"""What the adapters share: who is exempt, a request's start and end, and the refusal."""

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tidewise._errors import InputError
from tidewise.agent import process, wire
from tidewise.agent.module import Module
from tidewise.agent.request import Request
from tidewise.control.skew import Skew

EXEMPT = (
    "/health", "/healthz", "/livez", "/metrics", "/ping", "/ready", "/readyz", "/grpc.health.v1.Health",
)  # fmt: skip
HEADERS = (*wire.READ, "x-request-id")
IDLE_MS = 2.0  # a request that comes this long after the last one left did not wait for a worker


class Door:
    def __init__(self, module: Module, shed: Any, exempt: Iterable[str]) -> None:
        self.module = module
        self._skew = Skew()
        paths = [exempt] if isinstance(exempt, str) else list(exempt)
        if not all(isinstance(path, str) and path.startswith("/") for path in paths):
            raise InputError(f"exempt is {exempt!r}; expected paths that start with a slash")
        self._exempt = tuple(path.rstrip("/") + "/" for path in (*EXEMPT, *paths) if path != "/")
        self._exempt_root = "/" in paths

        self.fallback: Callable[..., Any] | None = shed if callable(shed) else None
        self.status, self.body, kind = 503, b"Overloaded; try again shortly.\n", "text/plain; charset=utf-8"
        if isinstance(shed, str | bytes):
            self.status, self.body = 200, shed.encode() if isinstance(shed, str) else shed
        elif isinstance(shed, dict | list):
            self.status, self.body, kind = 200, json.dumps(shed).encode(), "application/json"
        elif not isinstance(shed, bool) and not callable(shed):
            raise InputError(f"shed is {shed!r}; expected True, False, a reply's text or JSON, or an application")
        self.headers = [
            ("content-type", kind),
            ("content-length", str(len(self.body))),
            ("cache-control", "no-store"),
        ]
        if self.status == 503:
            self.headers.append(("retry-after", "1"))

    def exempts(self, path: str) -> bool:
        return (path + "/").startswith(self._exempt) or (self._exempt_root and path == "/")

    def arrive(
        self, headers: Mapping[str, str], queued_ms: float, exclusive: bool = False, limit_ms: float = math.inf
    ) -> Request:
        """`headers` are those of HEADERS that it has. Unless callers are trusted, they bear on this request alone."""
        module = self.module
        told = wire.read(headers) if headers else wire.NOTHING
        upstream_ms = 0.0
        if told.stamp_ms is not None:
            calm = not module.behind and module.clock_ms() - module.vacated_ms > IDLE_MS
            upstream_ms = self._skew.wait_ms(1000 * time.time() - told.stamp_ms - queued_ms, calm)
        if module.trusting and self._skew.known:
            queued_ms, upstream_ms = queued_ms + upstream_ms, 0.0
        request = module.begin(queued_ms, exclusive)
        request.limit_ms, request.upstream_ms = min(limit_ms, told.limit_ms), upstream_ms
        request.baggage, request.id = told.baggage, headers.get("x-request-id")
        if told.malformed:
            module.faults["bad_header"] += told.malformed
        if module.trusting:
            module.believe(request, told.value, told.scenario or "", None if told.hearsay else request.limit_ms)
            request.wants_offer = told.from_agent
        return request

    def answer(self, request: Request, failed: bool = False) -> str | None:
        """Returns the offer header, if the caller is an agent."""
        module = self.module
        try:
            if not request.answered:
                request.failed = failed
                latency_ms = module.answer(request)
                if not request.shed:
                    process.metrics.latency.labels(module.name).observe(latency_ms / 1000)
                return module.offer(request, latency_ms)
        except Exception:
            module.fault()
        return None

    def leave(self, request: Request) -> None:
        if request.shed:
            self.answer(request)
        request.answered = True  # tasks that outlive it still see it, and must not be shed
        self.module.in_flight.discard(request)
        self.module.vacated_ms = self.module.clock_ms()


def pick_headers(pairs: Iterable[tuple[Any, Any]]) -> dict[str, str]:
    """Those of HEADERS, from names and values in text or bytes. Baggage may come in several lines."""
    headers: dict[str, str] = {}
    for given, value in pairs:
        if (name := _NAMES.get(given.lower())) is not None:
            text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
            headers[name] = f"{headers[name]},{text}" if name == wire.BAGGAGE and name in headers else text
    return headers


_NAMES = {spelling: name for name in HEADERS for spelling in (name, name.encode())}
