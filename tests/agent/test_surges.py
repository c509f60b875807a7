"""Control under load, on a simulated clock."""

import numpy as np
import pytest

from testbed.workload import GAINS, TIERS
from tests.agent.worker import Worker
from tidewise import solve

SURGE = [(60, 3), (600, 8), (60, 4)]


def share_of_hindsight(served, seconds, top_ms=8.0):
    best = solve(np.outer(served.value, GAINS), top_ms * np.array(TIERS) / 800, 1000 * seconds).value
    return (served.value * np.interp(served.tier, [0, *TIERS], [0, *GAINS]) * (served.latency_ms <= 100)).sum() / best


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e12])
def test_a_tenfold_surge_is_ridden_whatever_the_unit_of_value(seed, unit):
    served = Worker().play(SURGE, seed, unit)
    surge = served.between(3, 11)
    assert surge.on_time() >= 0.998
    assert share_of_hindsight(surge, 8) >= 0.96
    assert np.mean(served.between(12).tier == 800) > 0.97


@pytest.mark.parametrize("target_ms", [20, 1000])
def test_no_tuning_is_needed_for_other_targets(target_ms):
    pace = target_ms / 100
    steps = [(rate / pace, seconds * pace) for rate, seconds in SURGE]
    served = Worker(8 * pace, target_ms).play(steps)
    assert served.on_time(target_ms) >= 0.99
    assert np.mean(served.between(11 * pace + min(2, 2 * pace)).tier == 800) > 0.9


@pytest.mark.parametrize("sigma", [0.0, 1.2])
def test_steady_overload_settles(sigma):
    served = Worker().play([(600, 12)], sigma=sigma)
    means = [served.between(start, start + 0.5).tier.mean() for start in np.arange(2, 12, 0.5)]
    assert min(means) > 110 and max(means) < 200
    assert served.between(2).on_time() == 1


def test_equal_requests_share_two_neighbouring_tiers():
    tiers = Worker().play([(600, 6)], sigma=0).between(2).tier
    assert np.isin(tiers, (100, 200)).mean() > 0.95


def test_an_hour_of_overload_leaves_nothing_behind():
    served = Worker(top_ms=64).play([(25, 3600), (2, 20)])
    early, late = served.between(10, 310), served.between(3290, 3590)
    assert late.tier.mean() == pytest.approx(early.tier.mean(), rel=0.05)
    assert late.on_time() > 0.995
    assert served.between(3603).price[0] == 0


def test_latency_that_is_flat_and_late_is_not_health():
    worker = Worker(shed=False)
    tiers = [worker.handle(worker.now_ms - 150, 1.0)[0] for _ in range(2000)]
    assert set(tiers[50:]) == {25}
    assert worker.agent.price > 0


@pytest.mark.parametrize("extra_ms", [-8, 300, 2000], ids=["very fast", "very slow", "pause"])
def test_one_odd_request_does_not_collapse_the_tiers(extra_ms):
    served = Worker().play([(37, 10)], extra_ms={5: extra_ms})
    assert (served.tier > 0).all()
    assert (served.between(5.3 + max(extra_ms, 0) / 1000).tier == 800).all()


def test_a_pause_in_a_surge_sheds_nothing():
    served = Worker().play([(600, 6)], extra_ms={3: 150})
    assert (served.tier > 0).all()
    assert served.between(3.5).on_time() == 1


@pytest.mark.parametrize(("stall_ms", "every_s"), [(120, 1), (300, 2)])
def test_a_machine_that_stalls_loses_no_more_by_shedding_than_without(stall_ms, every_s):
    stalls = [(time_s, stall_ms) for time_s in np.arange(1.5, 5, every_s)]
    shedding, patient = (
        Worker(10, handling_ms=0.55, shed=shed, event_loop=True).play([(60, 1), (700, 4)], stalls=stalls).on_time()
        for shed in (True, False)
    )
    assert shedding > patient - 0.02


def test_a_one_second_spike_passes_at_once():
    served = Worker().play([(37, 3), (370, 1), (37, 3)])
    assert served.on_time() == 1
    assert served.between(3, 4).tier.mean() > 200
    assert (served.between(4.7).tier == 800).all()


def test_a_cold_start_in_a_surge_is_survived():
    assert Worker().play([(600, 3)]).on_time() >= 0.995


def test_a_cold_start_in_calm_serves_the_top_tier():
    assert (Worker().play([(20, 5)]).tier == 800).all()


def test_a_slow_first_call_is_not_taken_for_the_cost():
    assert (Worker().play([(2, 20)], extra_ms={0: 400}).between(3).tier == 800).all()


def test_a_tier_that_never_fits_is_seldom_tried_and_comes_back_when_it_does():
    worker = Worker(top_ms=150)
    tiers = np.array([worker.handle(worker.now_ms + 500, 1.0)[0] for _ in range(1000)])
    assert np.mean(tiers == 400) > 0.99
    worker.top_ms = 40
    assert [worker.handle(worker.now_ms + 500, 1.0)[0] for _ in range(200)][-1] == 800


@pytest.mark.parametrize("knobs", [1, 2])
def test_past_the_lowest_tier_the_least_valuable_are_shed(knobs):
    served = Worker(top_ms=64, knobs=knobs).play([(3, 2), (1000, 6), (3, 5)])
    surge = served.between(2.5, 8)
    admitted, shed = surge.where(surge.tier > 0), surge.where(surge.tier == 0)
    assert admitted.on_time() == 1
    assert len(admitted.tier) > 0.38 * len(surge.tier)
    assert np.quantile(admitted.value, 0.1) > np.quantile(shed.value, 0.9)
    assert (served.between(9).tier > 0).all()
    assert served.between(10).price[0] == 0


@pytest.mark.parametrize("unit", [0.0, 1.0])
def test_equal_requests_are_shed_in_part(unit):
    surge = Worker(top_ms=64).play([(1000, 4)], unit=unit, sigma=0).between(1)
    assert 0.38 < np.mean(surge.tier > 0) < 0.5
    assert surge.where(surge.tier > 0).on_time() == 1


def test_shedding_can_be_switched_off():
    assert (Worker(top_ms=64, shed=False).play([(1000, 2)]).between(0.5).tier == 25).all()


def test_the_knobs_of_a_request_share_one_price():
    worker = Worker(knobs=2)
    assert worker.play(SURGE[:2]).between(3).on_time() >= 0.998
    pairs = [worker.handle(worker.now_ms - 30, value) for value in np.geomspace(0.1, 30, 200)]
    assert len({first for first, _ in pairs}) >= 4
    assert np.mean([first == second for first, second in pairs]) > 0.85


def test_shadow_mode_decides_but_serves_the_default():
    worker = Worker(top_ms=64, shadow=True)
    worker.knobs = [worker.agent.knob("before", TIERS, GAINS, default=100)]
    assert (worker.play([(1000, 1)]).tier == 100).all()
    assert worker.knobs[0]._state.meter.shadowed[0] > 900


@pytest.mark.parametrize("event_loop", [False, True])
@pytest.mark.parametrize(("top_ms", "handling_ms"), [(8, 0.15), (8, 0.55), (32, 0.5)])
def test_once_a_long_pauses_queue_is_gone_nothing_is_shed(event_loop, top_ms, handling_ms):
    served = Worker(top_ms, handling_ms=handling_ms, event_loop=event_loop).play([(400, 18)], stalls=[(3, 5000)])
    drained_s = (served.time_s + served.latency_ms / 1000)[served.latency_ms > 100].max()
    assert drained_s < 16 and served.between(drained_s).on_time() == 1


@pytest.mark.parametrize("at_s", [0, 4])
def test_one_huge_value_moves_neither_the_price_nor_the_others_tiers(at_s):
    def after(huge):
        def values(times_s, drawn):
            stated = [None if place % 10 > 6 else value for place, value in enumerate(drawn.tolist())]
            stated[np.searchsorted(times_s, at_s)] = huge
            return stated

        return Worker().play([(600, 7)], values=values).between(at_s + 0.1, at_s + 2)

    usual, upset = after(1.0), after(1e12)
    assert upset.price.max() < 1.5 * usual.price.max()
    assert upset.tier.mean() == pytest.approx(usual.tier.mean(), rel=0.03)
