import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidewise.control.anomalies import Detector, Vitals

USUAL = Vitals(rate=100, cost_ms=8, capacity=4, wait_ms=10, failures=0)


class Watched:
    """A detector that is stepped once a second, and has seen five calm minutes."""

    def __init__(self, calm_s=300):
        self.detector, self.now_s = Detector(), 0
        self.run(calm_s, 0.9)

    def run(self, seconds, depth, **changes):
        """Returns the causes that are firing at the end."""
        for _ in range(seconds):
            self.now_s += 1
            self.detector.step(self.now_s, 1, {"steady": 1.0, "depth": depth}, USUAL._replace(**changes))
        return set(self.detector.firing)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rate": 300}, "traffic"),
        ({"cost_ms": 24}, "cost"),
        ({"capacity": 2}, "capacity"),
        ({"wait_ms": 50}, "dependency"),
        ({"failures": 0.1}, "dependency"),
        ({"rate": 150, "cost_ms": 24}, "cost"),
        ({"rate": 105}, "unknown"),
        ({"rate": 30, "capacity": 8, "wait_ms": 0}, "unknown"),
    ],
)
def test_a_fall_is_named_by_what_changed_most(changes, cause):
    assert Watched().run(10, 0.4, **changes) == {cause}


def test_an_anomaly_says_which_knob_fell_and_from_where():
    watched = Watched()
    watched.run(10, 0.4, rate=300)
    anomaly = watched.detector.firing["traffic"]
    assert (anomaly.knob, anomaly.began_s) == ("depth", 306)
    assert (anomaly.usual_depth, anomaly.usual.rate) == pytest.approx((0.9, 100))
    assert 0.4 < anomaly.depth < 0.5 and 260 < anomaly.seen.rate < 300


def test_a_burst_a_slight_fall_and_a_rise_raise_nothing():
    watched = Watched()
    assert not watched.run(2, 0.4, rate=300) and not any(watched.run(1, 0.9) for _ in range(30))
    assert not any(watched.run(1, 0.8, rate=120) for _ in range(60))
    assert not any(watched.run(1, 1.0) for _ in range(60))


def test_the_daily_tide_is_followed():
    watched = Watched()
    assert not any(watched.run(1, 0.9 - 0.6 * second / 3600) for second in range(3600))


def test_tiers_that_always_swing_must_fall_further():
    steady, swinging, draw = Watched(), Watched(), random.Random(0)
    for _ in range(150):
        swinging.run(4, 0.9 + draw.choice([-0.1, 0.1]))
    assert steady.run(20, 0.72) and not swinging.run(20, 0.72)
    assert swinging.run(20, 0.3)


def test_a_fall_just_after_the_start_or_a_new_policy_is_the_new_normal():
    started, changed = Watched(calm_s=2), Watched()
    changed.detector.expect_change()
    assert not started.run(60, 0.4) and not changed.run(60, 0.4)
    assert changed.run(15, 0.1)


def test_a_second_fault_is_seen_on_top_of_the_first_and_each_ends_by_itself():
    watched = Watched()
    assert watched.run(60, 0.6, rate=300) == {"traffic"}
    assert watched.run(60, 0.2, rate=300, cost_ms=24) == {"traffic", "cost"}
    assert watched.run(30, 0.6, rate=300) == {"traffic"}
    assert not watched.run(30, 0.9)


def test_an_anomaly_lasts_until_the_tiers_are_back():
    watched = Watched()
    assert watched.run(3 * 3600, 0.4) and not watched.run(20, 0.9)


def test_a_deeper_fall_of_the_same_cause_is_news_and_does_not_lower_the_goal():
    watched = Watched()
    watched.run(60, 0.6, rate=200)
    watched.run(60, 0.3, rate=400)
    assert watched.detector.firing["traffic"].began_s > 360
    assert watched.run(60, 0.6, rate=200) and not watched.run(20, 0.9)


def test_a_fall_just_after_a_recovery_is_seen():
    watched = Watched()
    watched.run(30, 0.4, rate=300)
    while watched.run(1, 0.9):
        pass
    assert watched.run(12, 0.4, rate=300) == {"traffic"}


@pytest.mark.parametrize(("before_s", "changes", "cause"), [(0, {"rate": 150}, "traffic"), (3, {}, "unknown")])
def test_a_new_policy_excuses_no_fall_that_has_another_cause_or_came_first(before_s, changes, cause):
    watched = Watched()
    watched.run(before_s, 0.4, **changes)
    watched.detector.expect_change()
    assert watched.run(12, 0.4, **changes) == {cause}


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_sample_that_is_no_number_is_left_out(bad):
    watched = Watched()
    watched.run(1, bad)
    watched.run(1, 0.9, rate=bad)
    assert watched.run(10, 0.4, rate=300) == {"traffic"}


@given(st.lists(st.tuples(st.integers(1, 20), st.floats(0.8, 0.91), st.floats(0, 1e6)), max_size=10))
def test_while_tiers_hold_no_change_of_traffic_is_an_anomaly(stretches):
    watched = Watched(calm_s=15)
    assert not any(watched.run(seconds, depth, rate=rate) for seconds, depth, rate in stretches)


@given(st.floats(1e-3, 1e3), st.floats(1.5, 20))
def test_the_cause_does_not_hang_on_the_size_of_the_service(scale, rise):
    watched = Watched(calm_s=0)
    watched.run(20, 0.9, rate=scale)
    assert watched.run(10, 0.4, rate=scale * rise, cost_ms=8 * 1.2) == {"traffic"}
