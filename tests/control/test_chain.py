import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidewise.control.chain import Chain, Reading
from tidewise.control.demand import Demand
from tidewise.control.forecast import DAY_S, Forecast, Peak
from tidewise.control.shares import Claim, Shares
from tidewise.control.skew import Skew
from tidewise.control.stages import NOTHING, Frontier, grant, in_series, split

points = st.lists(st.tuples(st.integers(1, 30), st.integers(0, 9)), min_size=1, max_size=4)


@given(points, points, points, st.integers(0, 90))
def test_frontiers_agree_with_trying_every_combination(first, second, third, ms):
    whole = Frontier(first).beside(Frontier(second)).then(Frontier(third))
    values = [a[1] + b[1] + c[1] for a, b, c in product(first, second, third) if max(a[0], b[0]) + c[0] <= ms]
    assert whole.value(ms) == max(values) if values else ms < whole.ms[0]


@given(st.lists(points.map(Frontier), min_size=1, max_size=3), st.integers(1, 90))
def test_a_split_uses_the_whole_and_earns_the_most(stages, total_ms):
    times_ms = split(stages, total_ms)
    assert sum(times_ms) == pytest.approx(total_ms)
    assert sum(map(Frontier.value, stages, times_ms)) == in_series(stages).value(total_ms)


@given(points.map(Frontier), points.map(Frontier), st.integers(-5, 90))
def test_a_grant_leaves_what_earns_the_most(own, after, left_ms):
    ms = grant(own, NOTHING, after, left_ms)
    assert 0 <= ms <= max(left_ms, 0) + 1e-9
    assert own.value(ms) + after.value(left_ms - ms) == own.then(after).value(left_ms)


def reading(frontier=NOTHING, utilisation=0.01, work_ms=10.0, own_ms=11.0, **fields):
    usual = {"requests": 1000, "latency_ms": 50, "late": 0.005, "failed": 0, "served": 0.9}
    return Reading(own_ms=own_ms, work_ms=work_ms, utilisation=utilisation, frontier=frontier, **usual | fields)


STEEP, FLAT = Frontier([(10, 0.2), (30, 0.6), (70, 1)]), Frontier([(10, 0.9), (30, 0.95), (70, 1)])


def budgets(growth=1.0, calls=(("a",), ("b",)), **readings):
    usual = {"gate": reading(work_ms=0, own_ms=0.3), "a": reading(STEEP), "b": reading(FLAT)}
    return Chain({"gate": calls}, 100, 99).step(0, 0, usual | readings, growth).modules_ms


def test_time_goes_where_it_earns_and_parallel_modules_share_a_budget():
    plain = budgets()
    assert plain["gate"] == 100 > plain["a"] + plain["b"] > 95 and plain["a"] > 3 * plain["b"]
    assert budgets(calls=[("a", "b")])["b"] == budgets(calls=[("a", "b")])["a"] > 95


def test_a_failing_module_gives_up_its_time_and_a_slow_or_busier_one_gets_what_it_needs():
    assert budgets(a=reading(STEEP, failed=1))["a"] < 20
    assert budgets(b=reading(FLAT, own_ms=25))["b"] > 2 * budgets()["b"]
    quiet = {"a": reading(STEEP, utilisation=0.01), "b": reading(FLAT, utilisation=0.2)}
    assert budgets(4, **quiet)["b"] > 2 * budgets(1, **quiet)["b"]


@pytest.mark.parametrize("lag_s", [0, 5, 30])
@pytest.mark.parametrize("used", [0.4, 1.6])
def test_the_deadline_settles_without_ringing_whatever_the_lag(lag_s, used):
    chain, deadlines_ms = Chain({"gate": []}, 100, None), [100.0] * (lag_s + 1)
    for now_s in range(200):
        seen = {"gate": reading(latency_ms=used * deadlines_ms[-1 - lag_s])}
        deadlines_ms.append(chain.step(now_s, now_s - lag_s - 0.5, seen).deadline_ms)
    errors = np.abs(used * np.array(deadlines_ms) - 100)
    assert errors[-1] < 0.5 and (np.diff(errors) < 1e-9).all()


def test_missing_or_nan_readings_change_nothing():
    chain = Chain({"gate": []}, 100, 99)
    before = chain.step(0, 0, {"gate": reading(late=0.5)})
    assert before.deadline_ms < 100
    assert chain.step(1, 1, {}) == chain.step(2, 2, {"gate": reading(late=math.nan)}) == before


def test_the_forecast_knows_the_morning_and_the_announced_but_does_not_repeat_a_peak():
    forecast, sale = Forecast(), [Peak(2.8 * DAY_S, 2.9 * DAY_S, 5), Peak(3.8 * DAY_S, 3.9 * DAY_S, 3)]
    for time_s in range(0, 3 * DAY_S, 60):
        rate = (300 if time_s % DAY_S >= DAY_S / 2 else 100) * (5 if 2.8 <= time_s / DAY_S < 2.9 else 1)
        forecast.observe(time_s, rate, sale)
    noon_s, evening_s = 3.5 * DAY_S - 600, 3.8 * DAY_S - 600
    assert forecast.growth(noon_s, noon_s, 1200) == pytest.approx(3)
    assert forecast.growth(evening_s, evening_s, 1200) == pytest.approx(1)
    assert forecast.growth(evening_s, evening_s, 1200, sale) == pytest.approx(3)


def demand(count, worth):
    return Demand((worth * (1 + place / count), (0.5, 0.8, 1.0), 1.0, (1.0, 4.0, 10.0)) for place in range(count))


@given(
    st.lists(
        st.tuples(st.integers(20, 200), st.floats(0.01, 100), st.floats(0.1, 10), st.floats(0, 0.33)),
        min_size=2,
        max_size=3,
    ),
    st.floats(0, 0.99),
    st.just(1.0) | st.floats(0.1, 1),
)
def test_floors_hold_and_no_more_than_the_share_is_spent(scenarios, share, admitted):
    claims = [Claim(demand(count, worth), weight, floor) for count, worth, weight, floor in scenarios]
    shares, share = Shares(claims), share if admitted == 1 else 0.0
    total = sum(claim.demand.most for claim in claims) * max(share, shares.least_share) * admitted
    terms = shares.terms(share, admitted)[1]
    spent = [claim.demand.spent(each.price) * each.admitted for claim, each in zip(claims, terms, strict=True)]
    assert total - 20 <= sum(spent) <= total + 0.1
    for claim, each in zip(claims, spent, strict=True):
        assert each >= min(claim.floor * total, claim.demand.most) - 6.1  # within one request's step


def test_a_weight_multiplies_a_scenarios_bids():
    light, heavy = Shares([Claim(demand(50, 1)), Claim(demand(50, 1), weight=4)]).terms(0.5)[1]
    assert light.price == pytest.approx(4 * heavy.price) and heavy.price > 0


def test_several_clocks_are_learned_and_a_flood_of_forged_stamps_leaves_honest_ones_alone():
    skew = Skew()
    for number in range(600):
        skew.wait_ms([-300, 2000, -80, -80, -80, -80, 0][number % 7] + number % 3, calm=True)
    assert [round(skew.wait_ms(offset_ms, calm=False), -1) for offset_ms in (-300, 0, 2000, 2050)] == [0, 0, 0, 50]


def test_a_standing_queue_is_not_taken_for_skew():
    skew = Skew()
    assert {skew.wait_ms(80, calm=False) for _ in range(1000)} == {80}


def test_quick_failures_do_not_lengthen_the_deadline_of_the_rest():
    chain = Chain({"gate": []}, 100, None)
    for now_s in range(40):  # half fail at once, and the others take all the time that they get
        half_ms = chain.budgets.deadline_ms / 2
        chain.step(now_s, now_s, {"gate": Reading(500, half_ms, half_ms, half_ms, 0, 0.5, 0.8, 0.5, NOTHING)})
    assert chain.budgets.deadline_ms == pytest.approx(100)
