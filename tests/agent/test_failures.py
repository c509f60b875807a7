"""What counts against a tier."""

import asyncio
from contextlib import nullcontext, suppress
from urllib.error import HTTPError

import httpx
import pytest
from django.core.exceptions import PermissionDenied
from django.http import Http404
from fastapi import HTTPException
from werkzeug.exceptions import NotFound

from tests.agent.probes import metric
from tidewise.lab.servers import free_port


def status_error(status):
    request = httpx.Request("GET", "http://backend/")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status, request=request))


def tier_after_ten(knob, fail):
    for _ in range(10):
        with suppress(Exception), knob.choose():
            fail()
    with knob.choose() as tier:
        return tier


def raising(error):
    def fail():
        raise error

    return fail


CLIENTS = [
    HTTPException(404),
    NotFound(),
    Http404(),
    PermissionDenied(),
    status_error(422),
    HTTPError("", 403, "", {}, None),
]
SERVERS = [HTTPException(502), HTTPException(429), status_error(503), TimeoutError(), KeyError()]


@pytest.mark.parametrize(
    "error", [*CLIENTS, *SERVERS, ExceptionGroup("", CLIENTS), ExceptionGroup("", SERVERS)], ids=repr
)
def test_a_clients_error_is_no_failure_of_the_tier(new_agent, error):
    knob = new_agent().knob("depth", [1, 2, 3], remote=True)
    innocent = getattr(error, "exceptions", [error])[0] in CLIENTS
    assert tier_after_ten(knob, raising(error)) == (3 if innocent else 1)


def test_users_say_what_a_failure_is(new_agent):
    agent = new_agent()
    one, other = (
        agent.knob(name, [1, 2, 3], remote=True, is_failure=lambda error: not isinstance(error, KeyError))
        for name in "ab"
    )
    assert [tier_after_ten(one, raising(KeyError())), tier_after_ten(other, raising(HTTPException(404)))] == [3, 1]


def test_a_rule_that_fails_does_not_replace_the_blocks_own_error(new_agent):
    agent = new_agent()
    with pytest.raises(KeyError), agent.knob("depth", [1], is_failure=lambda _: 1 / 0).choose():
        raise KeyError
    assert metric("faults_total", agent, kind="internal") == 1 and not agent._module.load.open


@pytest.mark.parametrize("in_request", [False, True])
def test_a_connection_error_in_a_call_counts_even_if_the_block_catches_it(new_agent, in_request):
    agent = new_agent()
    knob, url = agent.knob("depth", [1, 2, 3], remote=True), f"http://127.0.0.1:{free_port()}"
    with httpx.Client(transport=agent.httpx("down"), trust_env=False) as client:
        for _ in range(10):
            with agent.job() if in_request else nullcontext(), knob.choose() as tier, suppress(httpx.ConnectError):
                client.get(url)
    assert (tier, metric("block_failures_total", agent, knob="depth")) == (1, 10)


def test_a_call_that_times_out_inside_the_block_counts(new_agent):
    agent = new_agent(target_ms=100)
    knob = agent.knob("depth", [1], remote=True)

    async def call():
        with agent.call("slow"):
            await asyncio.sleep(60)

    async def main():
        with knob.choose(), suppress(TimeoutError):
            await asyncio.wait_for(call(), 0.05)

    asyncio.run(main())
    assert metric("block_failures_total", agent, knob="depth") == 1


def test_quick_refusals_do_not_make_a_callee_look_fast(new_agent):
    agent, now_ms = new_agent(), 0.0
    agent._module.clock_ms = lambda: now_ms
    for down in [False] * 40 + [True] * 40:
        with suppress(ConnectionError), agent.job(), agent.call("rank"):
            now_ms += 1 if down else 50
            if down:
                raise ConnectionError
    assert agent._module.common.callees["rank"].range_ms() == (50, 50)
