import copy
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.agent.probes import metric
from tidewise import Agent
from tidewise.agent.request import Request
from tidewise.contracts.curves import Curve, CurvesFile, Feature


def pin_price(agent, price):
    agent._module.common.price, agent._module.next_step_ms = price, math.inf


def tier_of(knob, **asked):
    with knob.choose(**asked) as tier:
        return tier


@pytest.fixture
def priced(new_agent):
    """At this price the steps up pay from a value of 2 and of 20."""
    agent = new_agent()
    knob = agent.knob("depth", tiers=["a", "b", "c"], gains=[0.4, 0.9, 1.0], costs=[1, 2, 4])
    pin_price(agent, 1.0)
    return agent, knob


def test_a_request_takes_the_tier_with_the_most_surplus(priced):
    _, knob = priced
    assert [tier_of(knob, value=value) for value in (0, 1, 5, 50, np.float32(5), Decimal(50))] == list("aabcbc")
    assert tier_of(knob, values=[1, 1, 9]) == "c"
    assert tier_of(knob, values=np.array([1, 9, 2])) == "b"
    assert tier_of(knob, value=50, size=10) == "b"


@pytest.mark.parametrize("bad", [math.nan, -1, math.inf, "much", [1], 10**400])
def test_a_bad_value_is_counted_and_taken_as_average(priced, bad):
    agent, knob = priced
    for value in (1, 9):
        tier_of(knob, value=value)
    assert tier_of(knob, value=bad) == tier_of(knob, values=[1, bad, 2]) == tier_of(knob) == "b"
    assert metric("faults_total", agent, kind="bad_value") == 2


anything = st.none() | st.floats() | st.integers() | st.text() | st.lists(st.floats(), max_size=4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(value=anything, values=anything, group=anything, size=anything)
def test_no_argument_gets_an_error_or_upsets_the_agent(new_agent, value, values, group, size):
    agent = new_agent(target_ms=0.001)
    knob = agent.knob("depth", [1, 2, 3])
    for _ in range(3):
        assert tier_of(knob, value=value, values=values, group=group, size=size) in (1, 2, 3)
    agent._module.read_demand(0.0)
    assert math.isfinite(agent._module.regulator.shares.terms(0.5)[0])


def test_when_the_agent_fails_the_default_is_served(new_agent, monkeypatch, caplog):
    agent = new_agent()
    knob = agent.knob("depth", [1, 2, 3], default=2)
    monkeypatch.setattr(knob._state.values, "read", lambda *_: 1 / 0)
    assert [tier_of(knob) for _ in range(10)] == [2] * 10
    assert metric("faults_total", agent, kind="internal") == 10
    assert len(caplog.records) == 3


def test_the_blocks_own_exception_passes_through_and_releases_it(new_agent):
    agent = new_agent()
    with pytest.raises(KeyError), agent.knob("depth", [1, 2]).choose():
        raise KeyError
    assert len(agent._module.load.open) == 0


def test_threads_lose_no_count(new_agent):
    agent = new_agent()
    knob = agent.knob("depth", [1, 2])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: [tier_of(knob, value=1) for _ in range(2000)], range(8)))
    assert sum(metric("choices_total", agent, knob="depth", tier=tier) for tier in "12") == 16_000
    assert len(agent._module.load.open) == 0


def test_memory_stays_flat(new_agent):
    knob = new_agent().knob("depth", [1, 2, 3])
    tracemalloc.start()
    sizes = []
    for start in (0, 10_000):
        for number in range(start, start + 10_000):
            tier_of(knob, value=number, group=number)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000


def test_a_group_picks_its_own_curve(new_agent, tmp_path):
    def curve(*values):
        return Curve(values=values, costs=(1, 2, 4))

    groups = {"7": curve(9, 9, 9), "8": curve(1, 2, 9)}
    curves = CurvesFile(tiers=("25", "50", "100"), by=(Feature(name="user"),), overall=curve(1, 3, 3), groups=groups)
    (tmp_path / "curves.json").write_text(curves.model_dump_json())
    agent = new_agent()
    knob = agent.knob("depth", [25, 50, 100], curves=tmp_path / "curves.json", costs=[1, 2, 4])
    pin_price(agent, 1.0)
    assert [tier_of(knob, group=group) for group in (7, "8", 8.0, np.int64(8), "new")] == [
        25,
        100,
        100,
        100,
        50,
    ]
    assert tier_of(knob, group=8, value=0.1) == 25
    assert metric("faults_total", agent, kind="unknown_group") == 1
    with pytest.raises(ValueError, match="has no tier 200"):
        agent.knob("other", [25, 200], curves=tmp_path / "curves.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tiers": []}, "1 to 256 different tiers"),
        ({"tiers": [1, 1]}, "different tiers"),
        ({"gains": [1]}, "expected 2 numbers"),
        ({"gains": [1, math.nan]}, "expected 2 numbers"),
        ({"gains": [1, 0.5]}, "cheapest first"),
        ({"costs": [-1, 1]}, "zero or more"),
        ({"costs": [2, 1]}, "cheapest first"),
        ({"default": 3}, "default is 3"),
        ({"curves": "missing.json"}, "cannot read missing.json"),
        ({"budget_ms": 0}, "budget_ms is 0"),
        ({"percentile": 99}, "with budget_ms"),
        ({"budget_ms": 5, "percentile": 0.99}, "percentile is 0.99"),
        ({"within": "taken"}, "expected another knob"),
        ({"is_failure": (KeyError,)}, "expected a function"),
        ({"name": "taken"}, "exists already"),
    ],
)
def test_a_knob_is_checked_when_declared(new_agent, arguments, message):
    agent = new_agent()
    agent.knob("taken", [1])
    with pytest.raises(ValueError, match=message):
        agent.knob(**{"name": "depth", "tiers": [1, 2], **arguments})


@pytest.mark.parametrize(
    "arguments",
    [
        {"target_ms": 0},
        {"target_ms": math.nan},
        {"target_ms": "100"},
        {"shed": 3},
        {"exempt": ["x"]},
        {"explore": 0.1},
        {"trust": "no"},
        {"scenarios": ["ads"]},
    ],
)
def test_an_agent_is_checked_when_made(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} is"):
        Agent("ranker", **{"target_ms": 100, **arguments})


@pytest.mark.parametrize(
    ("scenarios", "message"),
    [
        ({"ads": {"floor": 0.7}, "feed": {"floor": 0.4}}, "add up to 1.1, .*'ads' 0.7, 'feed' 0.4"),
        ({"ads": {"weight": 0}}, "scenarios.ads.weight is 0"),
        ({"ads": {"flor": 0.1}}, "scenarios.ads.flor: there is no such setting"),
    ],
)
def test_a_bad_scenario_is_named(scenarios, message):
    with pytest.raises(ValueError, match=message):
        Agent("ranker", 100, scenarios=scenarios)


def test_a_scrape_shows_the_latest_costs_and_changes_none(new_agent):
    agent, now_ms = new_agent(), 0.0
    agent._module.clock_ms = lambda: now_ms
    knob = agent.knob("depth", [1])
    for took_ms in [10] * 4 + [15] * 20:
        with Request(agent._module, exclusive=True), knob.choose():
            now_ms += took_ms
    before = copy.deepcopy(vars(knob._state.meter.learned))
    assert metric("tier_cost_seconds", agent, knob="depth", tier="1") > 0.013 > knob._state.meter.cost_ms[0] / 1000
    assert vars(knob._state.meter.learned) == before
