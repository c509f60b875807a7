"""The WSGI adapter."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from http import HTTPStatus
from inspect import isgenerator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tidewise.agent.adapters import frameworks
from tidewise.agent.adapters.options import KEY, ServerOptions
from tidewise.agent.measure.clocks import socket_wait_ms
from tidewise.agent.module import Module
from tidewise.agent.request import Request, current
from tidewise.contracts import headers

VARIABLES = {name: "HTTP_" + name.upper().replace("-", "_") for name in headers.READ}


def arrive(module: Module, environ: WSGIEnvironment) -> Request:
    queued_ms = socket_wait_ms(environ.get("gunicorn.socket") or environ.get("werkzeug.socket"))
    return Request(module, read(environ), queued_ms or 0.0, exclusive=not environ.get("wsgi.multithread", True))


def read(environ: WSGIEnvironment) -> headers.Incoming:
    return headers.read({name: environ[variable] for name, variable in VARIABLES.items() if variable in environ})


class WsgiMiddleware:
    def __init__(self, app: WSGIApplication, module: Module, options: ServerOptions) -> None:
        self.app, self._module, self._options = app, module, options
        # Inside Flask, a shed request gets a reply like any other, which `after_request` and extensions see.
        if flask := frameworks.find(app, "flask", "Flask"):
            flask.preprocess_request = partial(_guard_flask, flask.preprocess_request)
            flask.dispatch_request = partial(_guard_flask, flask.dispatch_request)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if self._options.exempts(environ.get("PATH_INFO", "")) or (KEY in environ and current(self._module)):
            return self.app(environ, start_response)
        with arrive(self._module, environ) as request:
            environ[KEY] = request, self._options

            def reply(status: str, lines: list[tuple[str, str]], *more: Any, **named: Any) -> Any:
                if request.unwinding:  # this is the application's answer to the unwinding
                    return lambda _: None
                lines = headers.uncacheable(lines) if request.unfit_to_share else lines
                offer = request.answer(status.startswith("5"))
                return start_response(status, [*lines, (headers.OFFER, offer)] if offer else lines, *more, **named)

            def serve() -> Iterable[bytes]:
                body = self.app(environ, reply)
                if not request.answered and isgenerator(body):  # its work has yet to begin
                    next(body := _started(body))
                if request.unwinding and hasattr(body, "close"):
                    body.close()
                return body

            refuse = self._options.refuses_early(request)
            body = request.guard(serve, partial(_shed_reply(self._options), environ, reply), refuse)
            request.answer()
            return body


def _started(body: Any) -> Iterator[bytes]:
    """Its first step runs `body` as far as its first chunk."""
    with closing(body):
        first = next(body, b"")
        yield b""
        yield first
        yield from body


def _shed_reply(options: ServerOptions) -> WSGIApplication:
    def reply(_: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        start_response(f"{options.status} {HTTPStatus(options.status).phrase}", list(options.headers.items()))
        return [options.body]

    return options.fallback or reply


def _guard_flask(step: Callable[..., Any], *arguments: Any) -> Any:
    import flask

    if KEY not in (environ := flask.request.environ):
        return step(*arguments)
    request, options = environ[KEY]
    options.guarded = True
    # A response object that serves as the fallback is run, and so copied: `after_request` would change it.
    return request.guard(partial(step, *arguments), lambda: flask.Response.from_app(_shed_reply(options), environ))
