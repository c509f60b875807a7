"""The WSGI adapter."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tidewise.agent.backlog import socket_wait_ms
from tidewise.agent.door import Door
from tidewise.agent.request import Request, Shed


class Wsgi:
    def __init__(self, app: WSGIApplication, door: Door) -> None:
        self.app, self._door = app, door

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        door = self._door
        request = None if door.exempts(environ.get("PATH_INFO", "")) else self._arrive(environ)
        if request is None:
            return self.app(environ, start_response)

        def reply(*arguments: Any, **named: Any) -> Any:
            request.shed = False  # the application has caught the unwinding and answers for itself
            door.answer(request)
            return start_response(*arguments, **named)

        token = door.module.request.set(request)
        try:
            if not request.shed:
                return self.app(environ, reply)
        except Shed:
            pass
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
            request = module.begin(queued_ms or 0.0, exclusive=not environ.get("wsgi.multithread", True))
            request.id = environ.get("HTTP_X_REQUEST_ID")
        except Exception:
            module.fault()
            return None
        return request
