import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidewise.control.throttle import Throttle

LEAST = 0.01
steps = st.lists(st.tuples(st.floats(0, 1e5), st.floats(0, 1e5), st.none() | st.floats(0, 2)), max_size=30)


def backlogs(throttle, load, targets, backlog=0.0):
    """A fluid queue whose full work is `load` times its capacity, with a setpoint of 0.3. All is in targets."""
    target_ms, seen = throttle.target_ms, []
    for _ in range(20 * targets):
        backlog = max(0.0, backlog + (load * throttle.share - 1) / 20)
        throttle.step(target_ms / 20, backlog * target_ms, 0.3 * target_ms, LEAST, None)
        seen.append(backlog)
    return seen


def ms_to_release(target_ms):
    throttle = Throttle(target_ms)
    throttle.close(LEAST)
    for elapsed_ms in range(10, 60_000, 10):
        throttle.step(10, 0, 0.3 * target_ms, LEAST, None)
        if throttle.released:
            return elapsed_ms
    return math.inf


def test_a_load_that_fits_is_left_alone():
    throttle = Throttle(100)
    backlogs(throttle, 0.9, 10)
    assert throttle.released and throttle.share == 1


@pytest.mark.parametrize("load", [1.2, 3, 10])
def test_an_overload_settles_at_the_setpoint_with_the_share_that_fits(load):
    throttle = Throttle(100)
    assert backlogs(throttle, load, 40)[-100:] == pytest.approx([0.3] * 100, abs=0.005)
    assert throttle.share == pytest.approx(1 / load, rel=0.01) and not throttle.released


def test_a_doubled_load_is_met_within_the_target_and_without_ringing():
    seen = backlogs(Throttle(100), 2, 30)
    assert max(seen) < 0.8 and min(seen[seen.index(max(seen)) :]) > 0.29


def test_one_set_of_gains_fits_any_target():
    assert backlogs(Throttle(5), 4, 20) == pytest.approx(backlogs(Throttle(200), 4, 20))


def test_a_pause_counts_as_one_observation():
    brief, long = Throttle(100), Throttle(100)
    brief.step(30, 100, 30, LEAST, None)
    long.step(60_000, 60_000, 30, LEAST, None)
    assert brief.share == pytest.approx(math.exp(-0.7 * (1.2 + 0.4 * 0.3)))
    assert long.share == pytest.approx(math.exp(-(1.2 + 0.4 * 0.3)))


def test_a_long_overload_leaves_no_debt():
    throttle = Throttle(100)
    backlogs(throttle, 1000, 200)
    assert throttle.share == LEAST
    backlogs(throttle, 0.5, 10)
    assert throttle.released


def test_a_long_calm_leaves_no_credit():
    rested = Throttle(100)
    backlogs(rested, 0.1, 200)
    assert backlogs(rested, 4, 5) == backlogs(Throttle(100), 4, 5)


def test_an_empty_queue_releases_within_two_seconds_however_long_the_target():
    assert ms_to_release(20) < ms_to_release(200) == ms_to_release(60_000) < 2000


def test_a_closed_throttle_allows_the_least():
    throttle = Throttle(100)
    throttle.close(LEAST)
    assert throttle.share == LEAST and not throttle.released
    throttle.step(10, 30, 30, LEAST, None)
    assert throttle.share == LEAST


@pytest.mark.parametrize(("backlog_ms", "factor"), [(40, math.exp(-0.1 * 0.5)), (20, 1)])
def test_work_that_deadlines_cut_lowers_the_share_only_over_the_setpoint(backlog_ms, factor):
    cut, uncut = Throttle(100), Throttle(100)
    for throttle, used in ((cut, 0.5), (uncut, 1.0)):
        backlogs(throttle, 2, 20)
        throttle.step(10, backlog_ms, 30, LEAST, used * throttle.share)
    assert cut.share / uncut.share == pytest.approx(factor)


@given(steps, st.floats(1e-6, 1))
def test_the_share_stays_between_the_least_and_one(steps, least):
    throttle = Throttle(100)
    for elapsed_ms, backlog_ms, used in steps:
        throttle.step(elapsed_ms, backlog_ms, 30, least, used)
        assert least * (1 - 1e-12) <= throttle.share <= 1


@given(steps, st.floats(0, 200), st.floats(0, 200))
def test_a_longer_backlog_never_allows_more(steps, backlog_ms, more_ms):
    shorter, longer = Throttle(100), Throttle(100)
    for throttle, last_ms in ((shorter, backlog_ms), (longer, backlog_ms + more_ms)):
        for elapsed_ms, earlier_ms, used in (*steps, (10, last_ms, None)):
            throttle.step(elapsed_ms, earlier_ms, 30, LEAST, used)
    assert longer.share <= shorter.share * (1 + 1e-12)
