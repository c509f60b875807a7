"""Streamed replies: their targets, and choices that last as long as they do."""

import asyncio
import json
import time

import flask
import numpy as np
import pytest
from django.http import StreamingHttpResponse
from django.test import RequestFactory
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from testbed.model_server import TARGET_MS, TOKENS, play_streams
from tests.agent.hosts import configure_django, over_asgi, over_wsgi
from tests.agent.probes import metric
from tests.agent.test_contract import outcomes
from tidewise.agent.reporting import process
from tidewise.control.floor import Floor


def with_fastapi(agent, handler, on_loop=False):
    async def awaited(chunks):
        for chunk in chunks:
            yield chunk

    async def endpoint():
        return StreamingResponse(awaited(handler()) if on_loop else handler())

    (app := FastAPI()).get("/")(endpoint)
    return over_asgi(agent.asgi(app))


def with_flask(agent, handler):
    (app := flask.Flask(__name__)).get("/")(lambda: flask.Response(handler()))
    return over_wsgi(agent.wsgi(app))


def with_django(agent, handler):
    configure_django()
    view = agent.django()(lambda _: StreamingHttpResponse(handler()))

    def app(environ, start_response):
        response = view(RequestFactory().request(**environ))
        start_response("200 OK", [])
        return response

    return over_wsgi(app)


HOSTS = {
    "fastapi, in threads": with_fastapi,
    "fastapi": lambda agent, handler: with_fastapi(agent, handler, on_loop=True),
    "flask": with_flask,
    "django": with_django,
}
everywhere = pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
either_way = pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])


class Model:
    """It moves the agent's clock, so that a busy machine changes nothing."""

    def __init__(self, agent, inside, first_ms=20, **options):
        self.agent, self.inside, self.first_ms, self.now_ms = agent, inside, first_ms, 1.0
        self.knob = agent.knob("length", [2, 8, 32], remote=True, **options)
        agent._module.clock_ms = lambda: self.now_ms

    def tokens(self, count):
        self.now_ms += self.first_ms
        for _ in range(count):
            yield "x"
            self.now_ms += 100
        if self.agent._module.budgets:
            self.agent.spend("tokens", 1)

    def choosing(self):
        with self.knob.choose() as count:
            yield from self.tokens(count)

    def __call__(self):
        if self.inside:
            return self.choosing()
        with self.knob.choose() as count:
            return self.tokens(count)


@everywhere
@either_way
@pytest.mark.parametrize(("first_ms", "outcome"), [(20, "on_time"), (1500, "late")])
def test_a_stream_is_judged_by_its_first_chunk(new_agent, host, inside, first_ms, outcome):
    agent = new_agent(target_ms=1000)
    assert host(agent, Model(agent, inside, first_ms))().text == "x" * 32
    assert outcomes(agent) == {outcome: 1}


@everywhere
@either_way
@pytest.mark.parametrize(("whole_ms", "length"), [(None, 32), (2000, 8)])
def test_a_choice_lasts_until_its_stream_ends_and_fits_the_target_for_that(new_agent, host, inside, whole_ms, length):
    agent = new_agent(target_ms=1000, whole_ms=whole_ms)
    get = host(agent, Model(agent, inside))
    assert [len(get().text) for _ in range(8)][2:] == [length] * 6
    assert metric("knob_seconds_total", agent, knob="length", at="served") > 6 * length * 0.1
    assert outcomes(agent) == ({"on_time": 6, "late": 2} if whole_ms else {"on_time": 8})
    assert not agent._module.knobs[0].meter.open


@everywhere
def test_what_a_stream_reports_spending_replaces_its_reservation(new_agent, host):
    agent = new_agent()
    agent.budget("tokens", 1e6, per_s=60)
    get = host(agent, Model(agent, inside=False, spends={"tokens": [2, 8, 32]}))
    get()  # it shows that the knob's blocks stream
    before = metric("budget_used", agent, budget="tokens")
    get(), get()
    assert metric("budget_used", agent, budget="tokens") == before + 2


@everywhere
def test_choices_anywhere_in_a_stream_keep_the_requests_id(new_agent, host, tmp_path):
    agent = new_agent(log=tmp_path / "log")
    knob = agent.knob("length", [1, 2])

    def chunks():
        for _ in range(3):
            with knob.choose():
                yield "x"

    host(agent, chunks)({"x-request-id": "r7"})
    process.close()
    assert [json.loads(line)["id"] for line in (tmp_path / "log").read_text().splitlines()] == ["r7"] * 3


def test_a_stream_of_events_with_no_knob_is_not_late_for_being_silent(new_agent):
    agent, now_ms = new_agent(target_ms=1000), [0.0]
    agent._module.clock_ms = lambda: now_ms[0]

    def events():
        now_ms[0] += 60_000
        yield "x"

    with_fastapi(agent, events)()
    assert outcomes(agent) == {"on_time": 1}


def test_local_work_in_a_stream_is_its_choices_cost(new_agent):
    agent = new_agent()
    knob = agent.knob("length", [1, 10])

    async def chunks(count):
        for _ in range(count):
            end_s = time.thread_time() + 0.002
            while time.thread_time() < end_s:
                pass
            yield "x"
            await asyncio.sleep(0.001)

    async def endpoint():
        with knob.choose() as count:
            return StreamingResponse(chunks(count))

    (app := FastAPI()).get("/")(endpoint)
    get = over_asgi(agent.asgi(app))
    for _ in range(5):
        get()
    assert metric("tier_cost_seconds", agent, knob="length", tier="10") > 0.019


class Printer(Model):
    """Its work is local, and its lowest tier's stream is over in a millisecond."""

    def __init__(self, agent):
        super().__init__(agent, inside=False, first_ms=0.5)
        self.knob = agent.knob("pages", [1, 40])

    def tokens(self, count):
        self.now_ms += self.first_ms
        for _ in range(count):
            yield "x"
            self.now_ms += 0.5


def test_the_short_streams_of_a_low_tier_do_not_make_it_forget_the_long_ones(new_agent):
    agent = new_agent()
    get, knob = with_flask(agent, Printer(agent)), agent._module.knobs[1]
    assert [len(get().text) for _ in range(5)] == [40] * 5
    streams, agent._module.floor = knob.meter.streams, Floor(0.01)
    agent._module.floor.price = 1e9
    assert [len(get().text) for _ in range(100)].count(1) > 90
    assert streams is not None and knob.meter.streams is streams


@either_way
def test_a_process_that_starts_in_a_surge_of_streams_leaves_slots_free(inside):
    played = [play_streams(25, [(3, 20)], seed, inside, concurrency=4) for seed in range(4)]
    assert np.mean([each.on_time(TARGET_MS).mean() for each in played]) > 0.8
    assert all(each.between(10).tier.max() > 0 for each in played)


@either_way
def test_it_recovers_without_being_told_the_slots(inside):
    played = [play_streams(30, [(2.5, 60)], seed, inside).between(30) for seed in range(4)]
    assert np.mean([each.on_time(TARGET_MS).mean() for each in played]) > 0.7


@either_way
def test_first_streams_that_do_not_wait_get_the_top_tier(inside):
    assert set(play_streams(5, [(1, 10)], 0, inside).tier) == {len(TOKENS) - 1}
