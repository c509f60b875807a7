import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidewise.control.decision import admit, factored, limit, pick
from tidewise.control.means import RecentMean

TIMES_MS, GAINS = (1, 2, 4, 8), (0.4, 0.7, 0.9, 1.0)
OPEN = {"low": 0, "high": 4, "in_budget": 4, "healthy": 4, "within": 4, "times_ms": TIMES_MS, "room_ms": math.inf}


def test_admission_refuses_the_least_valuable_and_those_that_the_queue_made_late():
    assert admit(1, 2, 50, 10, 15) == "overload"
    assert admit(3, 2, 10, 80, 15) == "late"
    assert admit(3, 2, 50, 40, 15) is None
    assert admit(3, 2, -200, 40, 15) is None  # its own I/O made it late


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"high": 3}, (3, "policy")),
        ({"high": 3, "in_budget": 2}, (2, "budget")),
        ({"room_ms": 5}, (3, "deadline")),
        ({"room_ms": -1}, (1, "deadline")),
        ({"room_ms": 5, "healthy": 2}, (2, "failures")),
        ({"room_ms": 0, "low": 1}, (2, "deadline")),
        ({"low": 2, "within": 1}, (1, "within")),
    ],
)
def test_the_tightest_limit_is_the_reason(limits, expected):
    assert limit(**OPEN | limits) == expected


def test_a_pick_says_what_kept_a_better_tier_away():
    assert pick(10, GAINS, [], 0, 4, "policy") == (3, "best")
    assert pick(10, GAINS, [], 0, 2, "deadline") == (1, "deadline")
    assert pick(10, GAINS, [(2, TIMES_MS)], 0, 4, "policy") == (1, "price")
    assert pick(10, GAINS, [(2, TIMES_MS)], 2, 4, "policy") == (2, "price")
    assert pick(10, (0.5, 1.0, 0.9), [], 0, 3, "policy") == (1, "best")


curves = st.lists(st.integers(0, 20), min_size=4, max_size=4)


@given(curves, st.lists(st.tuples(st.integers(1, 5), curves), max_size=3), st.integers(1, 4))
def test_the_pick_has_the_most_value_net_of_all_its_prices(values, prices, count):
    tier, _ = pick(*factored(values), prices, 0, count, "policy")
    nets = [values[each] - sum(price * costs[each] for price, costs in prices) for each in range(count)]
    assert nets[tier] == pytest.approx(max(nets))


@given(st.integers(0, 300), st.floats(0, 1e150))
def test_no_one_sample_moves_a_mean_far_wherever_it_comes(place, wild):
    recent = RecentMean(256, 0.0)
    for number in range(301):
        recent.add(wild if number == place else 1.0 + number % 3)
        assert number < 20 or 1.8 < recent.mean < 3.3


def test_a_mean_follows_a_change_of_unit_and_is_not_put_off_by_zeros():
    recent = RecentMean(256, 0.0)
    for number in range(512):
        recent.add((1.0 if number < 256 else 1e6) * (number % 64 == 0))
    assert recent.mean == pytest.approx(1e6 / 64)
