"""Loaded by gunicorn before it forks."""

import os
import time

from prometheus_client import CollectorRegistry, make_wsgi_app, multiprocess

from tidewise import Agent

agent = Agent("forked", target_ms=5000, log=os.environ["LOG"])
knob = agent.knob("depth", [1, 2])
with knob.choose(id="warm-up"):
    pass
registry = CollectorRegistry()
multiprocess.MultiProcessCollector(registry)


def routes(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        return make_wsgi_app(registry)(environ, start_response)
    if environ["PATH_INFO"] != "/healthz":
        with knob.choose():
            time.sleep(0.01)
    start_response("200 OK", [])
    return [b"%d" % os.getpid()]


app = agent.wsgi(routes)
