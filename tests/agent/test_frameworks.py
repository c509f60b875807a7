"""The agent leaves its host's framework whole."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from tests.agent.hosts import django_app
from tests.agent.probes import eventually, start_shedding
from tests.agent.test_contract import Shop
from tidewise.lab.servers import fetch, free_port, running

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("form", ["middleware", "wrapped"])
@pytest.mark.parametrize("server", ["uvicorn", "gunicorn"])
def test_django_gets_its_connections_back_and_sentry_hears_of_no_shed(postgresql, server, form):
    port, module = free_port(), "tests.agent.apps.django_pool"
    command = {
        "uvicorn": f"uvicorn --factory {module}:asgi --port {port} --lifespan off --no-access-log",
        "gunicorn": f"gunicorn {module}:wsgi() --threads 8 -b 127.0.0.1:{port}",
    }[server]
    variables = {"FORM": form, "PORT": postgresql.rpartition(":")[2]}
    with (
        running([sys.executable, "-m", *command.split()], port, variables) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        assert {client.get(f"{path}?value=1").status_code for path in ["/search", "/early"] * 10} == {503}
        assert client.get("/search?value=9").json() == {"tier": 2, "reported": 0}
        assert client.get("/broken").status_code == 500
        assert client.get("/search?value=9").json()["reported"] == 1


def test_sentrys_own_middleware_hears_of_no_shed():
    code = """
import httpx, sentry_sdk
from sentry_sdk.integrations.wsgi import SentryWsgiMiddleware
from tests.agent.probes import start_shedding
from tidewise import Agent

sentry_sdk.init("http://key@127.0.0.1:1/1", before_send=lambda event, _: print("reported"))
agent = Agent("bare", 5000)
knob = agent.knob("depth", [1])
start_shedding(agent)
app = agent.wsgi(SentryWsgiMiddleware(lambda *_: knob.choose(value=1).__enter__()))
print(httpx.Client(transport=httpx.WSGITransport(app)).get("http://shop/").status_code)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split() == ["503"]


@pytest.mark.parametrize("asgi", [False, True])
@pytest.mark.parametrize("form", ["first", "wrapped"])
def test_under_django_a_fallback_is_a_view_or_an_application(new_agent, asgi, form):
    from django.http import HttpResponse
    from fastapi.responses import PlainTextResponse
    from flask import Response

    application = PlainTextResponse("popular") if asgi else Response("popular")
    agent = new_agent(shed=application if form == "wrapped" else lambda request: HttpResponse("popular"))
    shop = Shop(agent)
    start_shedding(agent)
    with django_app(agent, shop, asgi, form) as get:
        assert get()[:2] == (200, "popular")


def test_a_wrapped_fastapi_application_stays_itself(new_agent):
    agent, app = new_agent(), FastAPI()

    def database():
        raise ConnectionError

    app.get("/", dependencies=[Depends(database)])(lambda: agent.left_ms)
    wrapped = agent.asgi(app)
    wrapped.dependency_overrides[database] = lambda: ""
    assert wrapped is app and TestClient(app).get("/", headers={"grpc-timeout": "1S"}).json() < 1000


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_shed_closes_fastapis_dependencies_at_once(new_agent, in_thread):
    agent, app, closed = new_agent(), FastAPI(), []
    shop = Shop(agent)

    def session():
        try:
            yield
        finally:
            closed.append("sync")

    async def async_session():
        try:
            yield
        finally:
            closed.append("async")

    async def on_loop():
        return shop()

    app.get("/", dependencies=[Depends(session), Depends(async_session)])((lambda: shop()) if in_thread else on_loop)
    app.add_middleware(agent.asgi)
    start_shedding(agent)
    gc.disable()
    try:
        with TestClient(app) as client:
            assert [client.get("/").status_code for _ in range(3)] == [503] * 3
            eventually(lambda: sorted(closed) == ["async"] * 3 + ["sync"] * 3, 10)  # by a task, after the reply
    finally:
        gc.enable()


@pytest.mark.parametrize("form", ["app.add_middleware(agent.asgi)", "app = agent.asgi(app)", "outer = agent.asgi(app)"])
def test_fastapi_run_serves_it_protected(tmp_path, form):
    source, port = (ROOT / "examples/service.py").read_text(), free_port()
    assert "app.add_middleware(agent.asgi)" in source
    (tmp_path / "main.py").write_text(source.replace("app.add_middleware(agent.asgi)", form))
    command = [sys.executable, "-m", "fastapi", "run", tmp_path / "main.py", "--host", "127.0.0.1", "--port", port]
    with running(list(map(str, command)), port, health="/metrics/") as url:
        assert json.loads(fetch(f"{url}/search"))["depth"]
        assert b'tidewise_request_seconds_count{module="ranker"} 1.0' in fetch(f"{url}/metrics/")
