"""What the ASGI and WSGI adapters share: who is exempt, a request's start and end, and the refusal."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from tidewise._errors import InputError
from tidewise.agent import process
from tidewise.agent.module import Module
from tidewise.agent.request import Request

EXEMPT = ("/health", "/healthz", "/livez", "/metrics", "/ping", "/ready", "/readyz")


class Door:
    def __init__(self, module: Module, shed: Any, exempt: Iterable[str]) -> None:
        self.module = module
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

    def answer(self, request: Request) -> None:
        try:
            if not request.answered:
                latency_ms = self.module.answer(request)
                if not request.shed:
                    process.metrics.latency.labels(self.module.name).observe(latency_ms / 1000)
        except Exception:
            self.module.fault()

    def leave(self, request: Request) -> None:
        if request.shed:
            self.answer(request)
        request.answered = True  # tasks that outlive it still see it, and must not be shed
        self.module.in_flight.discard(request)
