import math
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidewise.control.costs import Costs
from tidewise.control.deadline import cap_ms
from tidewise.control.decision import factored, pick
from tidewise.control.demand import Demand
from tidewise.control.regulator import Observation, Regulator
from tidewise.control.shares import Claim, Shares
from tidewise.control.waits import Waits

four = st.lists(st.integers(0, 9), min_size=4, max_size=4)
bids = st.lists(
    st.tuples(
        st.integers(1, 50),
        four.map(tuple),
        st.integers(1, 3),
        four.map(lambda rises: tuple(accumulate(r + 1 for r in rises))),
    ),
    min_size=1,
    max_size=20,
)


@given(bids, st.floats(0, 0.999))
def test_at_the_clearing_price_bids_spend_no_more_than_their_share(bids, share):
    demand = Demand(bids)
    price = demand.price(share)
    if price == 0:  # nobody gains from a dearer tier
        assert all(max(gains) == gains[0] for _, gains, _, _ in bids)
        return
    spent = 0.0
    for worth, gains, size, costs in bids:
        best, shares = factored(gains)
        spent += size * costs[pick(worth * best, shares, [(price * size, costs)] if price else [], 0, 4, "policy")[0]]
    assert spent / sum(size * costs[-1] for _, _, size, costs in bids) <= max(share, demand.least / demand.most) + 1e-9


@given(st.lists(st.tuples(st.floats(-1e6, 1e6), st.floats(0, 1e9) | st.just(math.nan)), max_size=50))
def test_the_regulator_stays_in_bounds_whatever_it_is_told(steps):
    regulator = Regulator(100, may_shed=True)
    regulator.shares = Shares([Claim(Demand([(1.0, (0.5, 1.0), 1.0, (1.0, 2.0))]))])
    for now_ms, backlog_ms in steps:
        regulator.step(now_ms, Observation(backlog_ms, spent_ms=1, most_ms=2))
        assert 0 <= regulator.price <= 1 and 0 < regulator.admitted <= 1


def test_costs_are_interpolated_and_all_follow_a_slowdown():
    costs = Costs([1, 2, 4, 8])
    for _ in range(50):
        costs.observe(0, 3.0)
        costs.observe(3, 10.0)
    costs.publish()
    assert costs.ms == pytest.approx((3, 4, 6, 10))
    for _ in range(100):
        costs.observe(0, 9.0)
    costs.publish()
    assert costs.ms[0] == pytest.approx(9, rel=0.02) and costs.ms[3] > 18


def test_one_outlier_barely_moves_a_cost():
    costs = Costs([1])
    for cost_ms in [2.0] * 100 + [5000.0]:
        costs.observe(0, cost_ms)
    costs.publish()
    assert costs.ms[0] < 2.5


def test_the_baseline_does_not_drift_up_while_the_cpu_is_busy():
    waits = Waits()
    waits.add(20)
    assert waits.backlog_ms(busy=False, in_use=True) == 0
    for _ in range(10_000):
        waits.add(70)
        assert waits.backlog_ms(busy=True, in_use=True) == 50


def test_the_cap_tightens_with_the_backlog_and_the_queue():
    calm, waited, crowded = cap_ms(100, 100, 0, 0, 1), cap_ms(100, 50, 50, 0, 1), cap_ms(100, 50, 50, 20, 1)
    assert 100 > calm > waited > 10 > crowded
    assert cap_ms(100, -200, 300, 0, 1) < 0 < cap_ms(100, -200, 0, 0, 1)  # late by queueing, or by waiting
