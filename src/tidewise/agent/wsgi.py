"""The WSGI adapter."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tidewise.agent import wire
from tidewise.agent.backlog import socket_wait_ms
from tidewise.agent.door import HEADERS, Door
from tidewise.agent.request import Request, Shed

VARIABLES = {name: "HTTP_" + name.upper().replace("-", "_") for name in HEADERS}


class Wsgi:
    def __init__(self, app: WSGIApplication, door: Door) -> None:
        self.app, self._door = app, door

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        door = self._door
        request = None if door.exempts(environ.get("PATH_INFO", "")) else self._arrive(environ)
        if request is None:
            return self.app(environ, start_response)

        def reply(status: str, headers: list[tuple[str, str]], *more: Any, **named: Any) -> Any:
            request.shed = False  # the application has caught the unwinding and answers for itself
            offer = door.answer(request, status.startswith("5"))
            return start_response(status, [*headers, (wire.OFFER, offer)] if offer else headers, *more, **named)

        token = door.module.request.set(request)
        try:
            if not request.shed:
                return self.app(environ, reply)
        except Shed:
            pass
        except Exception:
            door.answer(request, failed=True)
            raise
        finally:
            door.module.request.reset(token)
            door.leave(request)
        if door.fallback:
            body: Iterable[bytes] = door.fallback(environ, start_response)
            return body
        start_response(f"{door.status} {HTTPStatus(door.status).phrase}", list(door.headers))
        return [door.body]

    def _arrive(self, environ: WSGIEnvironment) -> Request | None:
        module = self._door.module
        try:
            queued_ms = socket_wait_ms(environ.get("gunicorn.socket") or environ.get("werkzeug.socket"))
            headers = {name: environ[variable] for name, variable in VARIABLES.items() if variable in environ}
            return self._door.arrive(headers, queued_ms or 0.0, not environ.get("wsgi.multithread", True))
        except Exception:
            module.fault()
            return None
