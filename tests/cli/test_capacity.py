import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidewise import Agent, solve
from tidewise.allocate.capacity import USABLE, Capacity, Sample, Traffic


@pytest.fixture
def forecast(tidewise, tmp_path):
    """Half of the requests earn 1 or 2, and half 4 or 8, for 9 or 18 ms. A core has 900 ms a second."""
    (tmp_path / "log.csv").write_text("request,tier,value,cost\na,low,1,9\na,top,2,18\nb,low,4,9\nb,top,8,18\n")
    (tmp_path / "trace.csv").write_text("time,count\n0,500\n10,3000\n30,500\n")
    usual = tmp_path / "log.csv", "--trace", tmp_path / "trace.csv", "--overhead-ms", 0
    return lambda *more: tidewise("capacity", *usual, *more)


def test_a_case_that_can_be_worked_out_by_hand(forecast):
    found = json.loads(forecast("--json", "--keep", "95%")[1])
    calm = 1000 * 5  # one core serves 50 a second at the top tier
    surge = [1000 * 4, 1500 * 4 + 500 * 1, 1500 * 5, 7500 + 1000 * 4, 7500 + 1500 * 4 + 500, 15_000]
    assert [row["value"] for row in found["curve"]] == pytest.approx([calm + each for each in surge], rel=2e-3)
    assert (found["peak"]["cores"], found["fewest"]["cores"], found["seconds"]) == (6, 5, 40)
    assert found["fewest"]["next_core"] == pytest.approx(1000, rel=0.02)
    assert found["curve"][0]["shed"] == pytest.approx(2000 / 4000)
    # 95% is 4.75 of a mean 5, which is the top tier for all but half of the less valuable.
    assert found["with_keep"] == {"cores": 6, "cpu_saved": pytest.approx(2.25 / 18, rel=0.02)}
    joules = 1.2 * (0.75 * 40 + 2.75 * 9)  # a core held for 40 s, and busy for 9 s of the surge
    assert (found["saved_kwh"], found["saved_carbon_kg"]) == pytest.approx((joules / 3.6e6, 0.4 * joules / 3.6e6))


def test_the_words_and_the_report(forecast, tmp_path, in_chromium):
    status, out, notes = forecast("--keep", "0.85", "--cores", 40, "--report", tmp_path / "report.html")
    assert status == 0 and "The fewest that keep 85% of that: 5 cores" in out and "saves 1 core and" in out
    assert f"off by {1.96 * 3 / 2**0.5 / 5:.0%}" in notes  # two requests, worth 2 and 8
    assert 'aria-label="Revenue against cores"' in in_chromium(tmp_path / "report.html")


@pytest.mark.parametrize("bad", [("--keep", "99"), ("--keep", "x"), ("--scale", 0), ("--overhead-ms", "nan")])
def test_bad_flags_are_named(forecast, bad):
    status, _, error = forecast(*bad)
    assert status == 2 and bad[0] in error


@pytest.fixture
def decisions(tmp_path):
    agent = Agent("sized", target_ms=1000, log=tmp_path / "decisions.jsonl")
    depth = agent.knob("depth", [1, 2, 4], [0.5, 0.8, 1], costs=[1, 2, 4])
    model = agent.knob("model", ["small", "large"], [0.9, 1], costs=[1, 5])
    for worth in range(1, 11):
        with agent.job(), depth.choose(value=worth), model.choose():
            pass
    agent._log.flush()
    return tmp_path / "decisions.jsonl"


def test_an_agents_own_log_is_enough(tidewise, decisions, tmp_path):
    (tmp_path / "trace.csv").write_text("time,count\n0,4500\n10,0\n")
    status, out, notes = tidewise(
        "capacity", decisions, "--json", "--trace", tmp_path / "trace.csv", "--overhead-ms", 0
    )
    curve = json.loads(out)["curve"]
    assert status == 0 and "never served" in notes and len(curve) == 5
    assert (curve[0]["value"], curve[-1]["value"]) == pytest.approx((4500 * 5.5 * 0.7, 4500 * 5.5))
    assert json.loads(tidewise("capacity", decisions, "--json", "--scale", 3)[1])["requests"] == 30


@pytest.mark.parametrize("cells", ["[1, null]", "[1, -2]", '"many"', "[]", "[1, 2, 3, 4]"])
def test_a_damaged_line_is_named(tidewise, decisions, cells):
    lines = decisions.read_text().splitlines()
    lines[2] = json.dumps(json.loads(lines[2]) | {"tier_costs": json.loads(cells)})
    decisions.write_text("\n".join(lines))
    status, _, error = tidewise("capacity", decisions)
    assert status == 2 and "line 3" in error


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.floats(0, 1))
def test_the_forecast_is_the_solvers_and_a_core_never_loses(seed, overhead_ms):
    random = np.random.default_rng(seed)
    values, costs = random.lognormal(size=(200, 4)).cumsum(axis=1), random.uniform(1, 9, (200, 4)).cumsum(axis=1)
    model = Capacity(
        Sample(values, costs, np.arange(200), np.ones(200)), Traffic(*np.array([[200.0], [1]]), 1), overhead_ms
    )
    earned = [model.at(cores).value for cores in range(1, 9)]
    assert earned == sorted(earned) and earned[-1] == pytest.approx(values[:, -1].sum())
    assert earned[1] == pytest.approx(solve(values, costs, 2000 * USABLE - 200 * overhead_ms).value, rel=0.01)
