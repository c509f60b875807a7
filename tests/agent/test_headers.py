import math
import time

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

from tests.agent.probes import metric
from tidewise import Agent
from tidewise.contracts import headers as wire


@pytest.mark.parametrize(
    ("headers", "limit_ms"),
    [
        ({wire.GRPC: "2H"}, 7.2e6),
        ({wire.GRPC: "2M"}, 120_000),
        ({wire.GRPC: "2S"}, 2000),
        ({wire.GRPC: "2m"}, 2),
        ({wire.GRPC: "99999999u"}, 99_999.999),
        ({wire.GRPC: "2000000n"}, 2),
        ({wire.ENVOY: " 15 "}, 15),
        ({wire.ENVOY: "0"}, math.inf),
        ({wire.ENVOY: "15", wire.GRPC: "9m", wire.BAGGAGE: "tidewise.left_ms=12.5"}, 9),
    ],
)
def test_deadlines_are_read(headers, limit_ms):
    told = wire.read(headers)
    assert (told.limit_ms, told.malformed) == (pytest.approx(limit_ms), 0)


@pytest.mark.parametrize("text", ["t=1700000000.123", "1700000000123", "t=1700000000123000", "t=1700000000123000 D=42"])
def test_each_proxys_stamp_is_read(text):
    assert wire.read({wire.START: text}).stamp_ms == pytest.approx(1_700_000_000_123, abs=0.01)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((wire.GRPC, text) for text in ("", "5", "5s", "-5m", "1.5S", "123456789m", "\N{ARABIC-INDIC DIGIT FIVE}m")),
        *((wire.ENVOY, text) for text in ("-1", "1e3", "nan", "9" * 5000)),
        *((wire.START, text) for text in ("t=", "t=0", "t=-1700000000", "t=inf", "yesterday")),
        *((wire.BAGGAGE, text) for text in ("a", "tidewise.value=nan", "tidewise.value=1e999", "a=b\r\nc: d")),
    ],
)
def test_a_malformed_header_is_ignored_and_counted(name, text):
    assert wire.read({name: text}) == wire.NOTHING._replace(malformed=1)


@given(st.dictionaries(st.sampled_from(wire.READ), st.text() | st.from_regex(r"[0-9t=.,;%a-cmS ]*", fullmatch=True)))
def test_whatever_comes_in_a_valid_header_goes_out(headers):
    told = wire.read(headers)
    sent = wire.write(min(told.limit_ms, 100), told.value, told.scenario or "", told.baggage)
    assert not wire.read(sent).malformed and sent[wire.BAGGAGE].isascii()


@given(st.floats(0, 1e100), st.text(min_size=1, max_size=200))
def test_value_and_scenario_survive_the_trip(value, scenario):
    told = wire.read(wire.write(20, value, scenario, ["user=a%20b;secret"]))
    assert (told.value, told.scenario) == (pytest.approx(value, rel=1e-5), scenario)
    assert (told.limit_ms, told.baggage) == (20, ("user=a%20b;secret",))


@pytest.mark.parametrize("length", [1, 500])
def test_baggage_keeps_to_its_limits_by_whole_members(length):
    others = [f"key{number}={'x' * length}" for number in range(100)]
    baggage = wire.write(20, 1, "ads", others)[wire.BAGGAGE]
    members = baggage.split(",")
    assert len(baggage) <= 8192 and members[3:] == others[: len(members) - 3]
    assert len(members) == 64 or len(baggage) > 8192 - length - 10


def service(agent):
    knob, app = agent.knob("depth", [1, 2, 3], costs=[100, 1000, 4000]), FastAPI()

    @app.get("/")
    async def handle():
        with knob.choose() as tier, agent.call("next") as call:
            return {
                "tier": tier,
                "left_ms": agent.left_ms,
                "sent": wire.read(call.headers)._replace(limit_ms=0)._asdict(),
            }

    return TestClient(agent.asgi(app))


def test_a_header_tightens_its_own_requests_deadline_and_never_loosens_it(new_agent):
    agent = new_agent()
    client = service(agent)
    waited = f"t={time.time() - 3:.3f}"
    headers = [{wire.GRPC: "2S"}, {}, {wire.ENVOY: "500"}, {wire.START: waited}, {wire.GRPC: "1H"}, {wire.GRPC: "soon"}]
    replies = [client.get("/", headers=each).json() for each in headers]
    assert [reply["tier"] for reply in replies] == [2, 3, 1, 2, 3, 3]
    assert max(reply["left_ms"] for reply in replies) < 5000
    assert metric("faults_total", agent, kind="bad_header") == 1
    assert metric("requests_total", agent, outcome="on_time") == 6


@pytest.mark.parametrize("trust", [False, True])
def test_baggage_is_believed_and_an_offer_made_only_when_callers_are_trusted(new_agent, trust):
    client = service(new_agent(trust=trust))
    lines = [("baggage", "tidewise.value=7, other=1"), ("baggage", "tidewise.scenario=ads,tidewise.left_ms=4900")]
    response = client.get("/", headers=lines)
    sent = response.json()["sent"]
    assert (sent["value"], sent["scenario"]) == ((7, "ads") if trust else (None, None))
    assert sent["baggage"] == ["other=1"]
    assert (wire.OFFER in response.headers) == trust
    assert wire.OFFER not in client.get("/").headers


@pytest.mark.parametrize("skew_s", [-30, 0, 30])
def test_a_proxys_steady_skew_is_taken_out_and_a_real_wait_is_not(new_agent, skew_s):
    client = service(new_agent())

    def tier(waited_s):
        time.sleep(0.003)
        return client.get("/", headers={wire.START: f"t={time.time() + skew_s - waited_s:.3f}"}).json()["tier"]

    with client:
        for _ in range(100):
            tier(0)
        assert (tier(0), tier(3)) == (3, 2)


def test_a_strangers_deadline_travels_on_but_sets_no_pace_downstream(new_agent):
    edge, inner = Agent("edge", 5000), new_agent(trust=True)

    def pass_on(headers):
        with edge.job(headers), edge.call("inner") as call, inner.job(call.headers):
            return inner.left_ms

    assert max(pass_on({wire.GRPC: "9m"}) for _ in range(100)) < 9
    assert inner._module.common.pace_ms() == 5000
    assert pass_on({}) > 3000
    assert 3000 < inner._module.common.pace_ms() < 5000
