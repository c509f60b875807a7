import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidewise.control.canary import Trial, judge

MAX_LOSS = 0.02


def replica(missed=0.0, lost=0.0, requests=10_000):
    return Trial(requests, missed * requests, offered=2.0 * requests, earned=2.0 * requests * (1 - lost))


replicas = st.lists(
    st.builds(replica, st.floats(0, 1), st.floats(0, 1), st.integers(50, 10**6)), min_size=1, max_size=8
)


def test_there_is_no_verdict_until_each_side_has_served_fifty_requests():
    few, enough = [replica(requests=49)], [replica(requests=25)] * 2
    assert judge(few, enough, MAX_LOSS) is judge(enough, few, MAX_LOSS) is judge([], enough, MAX_LOSS) is None
    assert judge(enough, enough, MAX_LOSS).sound


@pytest.mark.parametrize(
    ("missed", "lost", "harmful"),
    [(0.009, 0.019, []), (0.02, 0, ["missed"]), (0, 0.03, ["lost"]), (0.02, 0.03, ["missed", "lost"])],
)
def test_misses_and_lost_value_each_have_their_own_limit(missed, lost, harmful):
    verdict = judge([replica(missed, lost)], [replica()] * 9, MAX_LOSS)
    assert [name for name, gap in verdict._asdict().items() if gap.harmful] == harmful
    assert verdict.sound == (not harmful)


def test_a_canary_that_does_better_is_sound():
    assert judge([replica()], [replica(0.2, 0.2)] * 3, MAX_LOSS).sound


def test_canaries_count_by_their_requests():
    canaries = [replica(0.5, requests=100), replica(0.0, requests=900)]
    assert judge(canaries, [replica()], MAX_LOSS).missed.canary == pytest.approx(0.05)


def test_one_sick_replica_among_the_rest_does_not_excuse_the_canary():
    gap = judge([replica(0.1)], [*[replica()] * 4, replica(0.9)], MAX_LOSS).missed
    assert gap.rest == 0 and gap.harmful


def test_a_gap_on_few_requests_is_neither_sound_nor_proven():
    gap = judge([replica(0.1, requests=50)], [replica(requests=50)], MAX_LOSS).missed
    assert gap.error == pytest.approx(math.sqrt(0.05 * 0.95 * 2 / 50))
    assert not gap.within and not gap.harmful


def test_a_gap_is_measured_against_how_far_the_rest_lie_apart():
    even, uneven = (
        judge([replica(0.2)], [replica(0.1 - apart), replica(0.1), replica(0.1 + apart)], MAX_LOSS).missed
        for apart in (0, 0.05)
    )
    assert uneven.error == pytest.approx(1.4826 * 0.05 * math.sqrt(1 + 1 / 3))
    assert even.harmful and not uneven.harmful


@pytest.mark.parametrize(("offered", "earned", "lost"), [(0, 0, 0), (10, 15, 0), (10, -5, 1), (10, 4, 0.6)])
def test_lost_value_is_a_share(offered, earned, lost):
    assert judge([Trial(100, 0, offered, earned)], [replica()], MAX_LOSS).lost.canary == pytest.approx(lost)


@pytest.mark.parametrize(("harm", "least", "most"), [(0, 0, 5), (0.1, 490, 500)])
def test_among_noisy_replicas_harm_is_found_and_seldom_imagined(harm, least, most):
    draw = random.Random(0)

    def noisy(count, more):
        return [replica(max(0, draw.gauss(0.05, 0.015)) + more) for _ in range(count)]

    assert least <= sum(judge(noisy(2, harm), noisy(38, 0), MAX_LOSS).missed.harmful for _ in range(500)) <= most


@given(replicas, replicas)
def test_idle_replicas_change_nothing(canaries, rest):
    idle = [replica(requests=0)] * 3
    assert judge(canaries + idle, idle + rest, MAX_LOSS) == judge(canaries, rest, MAX_LOSS)


@given(replicas, replicas, st.floats(0, 1))
def test_no_gap_is_both_allowed_and_harmful(canaries, rest, max_loss):
    for gap in judge(canaries, rest, max_loss):
        assert math.isfinite(gap.error) and not (gap.within and gap.harmful)
