"""Calibration, on synthetic scores whose true worth is planted."""

import numpy as np
import pytest

from tidewise import Agent, Curves
from tidewise.allocate.calibration import calibrate

SAID, TRUE = np.array([1.0, 1.4, 1.6, 2.0]), np.array([0.5, 0.6, 0.6, 0.8])


def sample(count, seed=0, true=TRUE, noise=0.1):
    random = np.random.default_rng(seed)
    worths = random.lognormal(0, 0.5, (count, 1))
    return worths * SAID, worths * true * random.gamma(4, 1 / 4, (count, 1)) + random.normal(0, noise, (count, 4))


def test_levels_and_steps_follow_the_outcomes_and_a_flat_step_is_dropped():
    for seed in range(8):
        expected, earned = sample(4000, seed)
        found = calibrate(expected, earned, np.ones_like(earned))
        values = found.apply(expected)
        assert np.diff(values.mean(axis=0)) == pytest.approx(np.diff(TRUE) * expected[:, 0].mean(), abs=0.015)
        assert values.mean() == pytest.approx(earned.mean(), rel=0.1)
        assert found.unearned == (2,) and (values[:, 2] < values[:, 1]).all()


def test_few_noisy_outcomes_leave_a_right_model_nearly_as_it_was():
    samples = [sample(30, seed, SAID, noise=3) for seed in range(100)]
    assert np.mean([len(calibrate(said, earned, np.ones_like(said)).unearned) for said, earned in samples]) < 0.15


def test_a_gain_that_the_model_missed_is_added():
    expected, earned = sample(4000)
    expected[:, 3] = expected[:, 1]
    values = calibrate(expected, earned, np.ones_like(earned)).apply(expected)
    assert (values[:, 3] - values[:, 1]).mean() == pytest.approx(0.2 * expected[:, 0].mean(), rel=0.1)


@pytest.mark.parametrize("flags", [("--by", "kind"), ("--features", "worth")])
@pytest.mark.parametrize("every_tier", [True, False])
def test_the_command_never_lets_an_agent_buy_what_earned_nothing_more(tidewise, tmp_path, flags, every_tier):
    expected, earned = (
        each[:, :3] for each in sample(3000 if every_tier else 30_000, true=np.array([0.2, 0.6, 0.5, 0]))
    )
    cells = [(request, tier, "SML"[tier]) for request, tier in np.ndindex(expected.shape)]
    rows = [f"{at},{name},{expected[at, t]},{t + 1},{at % 3},{expected[at, 0]}" for at, t, name in cells]
    (tmp_path / "scores.csv").write_text("\n".join(["request,tier,value,cost,kind,worth", *rows]))
    rows = [f"{at};{name.lower()};{earned[at, t]}" for at, t, name in cells if every_tier or at % 3 == t]
    (tmp_path / "earned.csv").write_text("\n".join(["ID;Tier;Revenue", *rows]))
    command = "curves", tmp_path / "scores.csv", "--outcomes", tmp_path / "earned.csv", "--out", tmp_path / "c.json"
    status, _, notes = tidewise(*command, *flags)
    assert status == 0 and "Tier L earned no more" in notes
    assert Curves(tmp_path / "c.json").values()[:2] == pytest.approx([0.227, 0.68], abs=0.2)
    knob = Agent("calibrated", 1e6).knob("model", "SML", curves=tmp_path / "c.json")
    for described in ({}, {"kind": 1, "worth": 3.0}, {"kind": 2, "worth": 0.3}):
        with knob.choose(features=described) as tier:
            assert tier == "M"
