"""One service for several workers, with nothing set up for its metrics."""

import os
import time

from prometheus_client import make_asgi_app, make_wsgi_app

from tidewise import Agent

agent = Agent("workers", target_ms=5000)
knob = agent.knob("depth", [1, 2])


def work():
    with knob.choose():
        time.sleep(0.01)
    return b"%d" % os.getpid()


def routes(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        return make_wsgi_app()(environ, start_response)
    body = work() if environ["PATH_INFO"] == "/" else b""
    start_response("200 OK", [])
    return [body]


async def async_routes(scope, receive, send):
    if scope["path"] == "/metrics":
        return await make_asgi_app()(scope, receive, send)
    body = work() if scope["path"] == "/" else b""
    await send({"type": "http.response.start", "status": 200})
    return await send({"type": "http.response.body", "body": body})


wsgi, asgi = agent.wsgi(routes), agent.asgi(async_routes)
