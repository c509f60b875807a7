"""The rivals' screening, on synthetic requests."""

import numpy as np
import pytest

from tidewise.lab.rivals import Rival, Workload, contenders, judge, simulate
from tidewise.lab.schedule import from_steps

SETTINGS, GAINS, COSTS_MS = ["low", "mid", "wasteful", "top"], [0.5, 0.8, 0.7, 1.0], np.array([1, 2, 4, 10.0])


def workload(planned_s, target_ms=100):
    return Workload(SETTINGS, np.tile(GAINS, (len(planned_s), 1)), COSTS_MS, np.array(planned_s), target_ms)


def test_a_queue_worked_by_hand():
    rivals = [Rival("top"), Rival("low"), Rival("top", "low", 2), Rival("top", "low", 3)]
    # Four come at once. The last switch serves them at 1, 11, 21 and 31 ms.
    assert simulate(workload([0, 0, 0, 0], target_ms=25), rivals).tolist() == [2, 2, 3, 2.5]


def test_the_contenders_are_what_just_fits_and_a_switch_that_beats_it():
    surge = workload(from_steps([(40, 3), (400, 5), (40, 3)]))
    switch, fixed, *_ = found = contenders(surge)
    assert fixed == Rival("mid") and (switch.usual, switch.cheap) == ("top", "mid")
    assert np.argmax(simulate(surge, found)) == 0 and "wasteful" not in str(found)


def test_the_interval_is_of_paired_differences_and_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        worths = random.lognormal(0, 1, 2000)
        verdict = judge(worths * random.normal(1.01, 0.05, 2000), {"weak": worths / 2, "strong": worths})
        covered += abs(verdict.share - 1.01) < verdict.margin
    assert verdict.best == "strong" and verdict.margin < 0.006 and covered == pytest.approx(190, abs=8)
