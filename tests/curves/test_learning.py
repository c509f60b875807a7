"""Curves from features, on synthetic tables with planted answers."""

import csv
import math

import numpy as np
import pytest

from tidewise import Agent, Curves
from tidewise.allocate.curves import Evidence, fit_curves
from tidewise.contracts.curves import CurvesFile
from tidewise.curves.regression import Design, term_of

FILLER = "one two three four five six seven eight nine ten".split()  # noqa: SIM905


def requests(count, seed=0):
    random = np.random.default_rng(seed)
    for _ in range(count):
        text = " ".join([*random.choice(FILLER, random.integers(3, 30)), random.choice(["prove", "list"])])
        yield {"spend": round(random.uniform(1, 9), 2), "plan": random.choice(["free", "paid"]), "prompt": text}


def truth(each):
    """Only proofs need the large model, and its cost goes by the length."""
    worth = each["spend"] * (2 if each["plan"] == "paid" else 1)
    return [worth * (0.3 if "prove" in each["prompt"] else 1), worth], [0.1, len(each["prompt"]) / 10]


def fitted(tidewise, tmp_path, rows, *flags, delimiter=","):
    with (tmp_path / "table.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    status, out, error = tidewise("curves", tmp_path / "table.csv", "--out", tmp_path / "curves.json", *flags)
    assert status == 0, error
    return Curves(tmp_path / "curves.json"), out


def scores(count, curve=truth):
    return [
        {"request": number, "tier": tier, "value": value, "cost": cost, **each}
        for number, each in enumerate(requests(count))
        for tier, value, cost in zip(("small", "large"), *curve(each), strict=True)
    ]


def test_numbers_categories_and_text_give_each_request_its_curve(tidewise, tmp_path):
    curves, out = fitted(tidewise, tmp_path, scores(1000), "--features", "spend,Plan", "--features", "prompt")
    for kind, predict in enumerate((curves.values, curves.costs)):
        expected, found = np.array([(truth(each)[kind], predict(each)) for each in requests(200, 1)]).transpose(1, 0, 2)
        assert np.abs(found - expected).mean() < 0.08 * expected.mean()
    assert "features gain +" in out and "chance" not in out and CurvesFile.load(tmp_path / "curves.json").version == 2

    usual = curves.values({})
    halves = [curves.values({"plan": plan}) for plan in ("free", "paid")]
    assert usual == curves.values() == pytest.approx(np.mean(halves, axis=0), rel=0.08)
    assert curves.values({"spend": math.nan, "plan": "unseen", "prompt": None, "other": 1}) == usual
    assert curves.values({"SPEND": "3", "plan": "Paid "}) == curves.values({"spend": 3, "plan": "paid"}) != usual

    agent = Agent("router", 1e6)
    knob = agent.knob("model", ["small", "large"], curves=tmp_path / "curves.json", costs=[0, 1])
    agent._module.common.price, agent._module.next_step_ms = 2.0, math.inf
    for word, tier in (("prove", "large"), ("list", "small")):
        with knob.choose(features={"spend": 5, "plan": "paid", "prompt": f"one two six ten nine {word}"}) as chosen:
            assert chosen == tier
    assert not knob._state.meter.groups.table and not agent._module.faults


def test_features_that_say_nothing_leave_the_shared_curve(tidewise, tmp_path):
    random = np.random.default_rng(0)
    rows = scores(600, lambda _: (random.normal([1, 2]).tolist(), [1, 2]))
    curves, out = fitted(tidewise, tmp_path, rows, "--features", "spend,plan,prompt")
    assert "all requests get the shared curve" in out and curves.values(rows[0]) == curves.values()


def test_an_explored_log_will_do(tidewise, tmp_path):
    random, rows = np.random.default_rng(0), []
    for number, each in enumerate(requests(6000)):
        chance = 0.85 if each["plan"] == "paid" else 0.15  # of the large model
        tier = int(random.random() < chance)
        value, cost = (figures[tier] for figures in truth(each))
        served = {"tier": ("small", "large")[tier], "probability": chance if tier else 1 - chance, "cost": cost}
        rows.append({"id": number, **served, "value": 2 * value * (random.random() < 0.5), **each})
    curves, _ = fitted(tidewise, tmp_path, rows, "--features", "spend,plan,prompt")
    lifts = np.array([(np.diff(truth(each)[0])[0], np.diff(curves.values(each))[0]) for each in requests(300, 1)])
    assert np.corrcoef(lifts.T)[0, 1] > 0.85


def test_decimal_commas_and_gaps_leave_a_number_a_number(tidewise, tmp_path):
    rows = [
        {**row, "spend": str(row["spend"]).replace(".", ",") if row["request"] % 9 else "NA"} for row in scores(400)
    ]
    curves, _ = fitted(tidewise, tmp_path, rows, "--features", "spend,prompt", delimiter=";")
    assert curves.values({"spend": 8.0})[1] > 2.5 * curves.values({"spend": 2.0})[1]


@pytest.mark.parametrize("count", [40, 3000], ids=["dense", "sparse"])
def test_the_solver_agrees_with_the_normal_equations(count):
    rows = [{**each, "user": f"u{number % (count // 3)}"} for number, each in enumerate(requests(count))]
    design = Design([term_of(name, [row[name] for row in rows]) for name in rows[0]], rows)
    assert (design._dense is None) == (count > 40)
    targets, matrix = np.array([truth(row)[0] for row in rows]), design.predict(np.eye(design.width))
    exact = np.linalg.solve(matrix.T @ matrix + np.diag([0] + [2] * (design.width - 1)), matrix.T @ targets)
    found = design.predict(design.fit(targets, np.ones_like(targets), 2))
    assert np.abs(found - matrix @ exact).mean() < 0.05 * targets.std()


def explored(seed, means):
    """3,000 rare, heavy outcomes, of which one in twenty tried a random tier."""
    random = np.random.default_rng(seed)
    tiers = np.where(random.random(3000) < 0.05, random.integers(3, size=3000), 2)
    values = np.array(means)[tiers] * (random.random(3000) < 0.2) * random.lognormal(1, 1, 3000)
    weights = 1 / np.where(tiers == 2, 0.95 + 0.05 / 3, 0.05 / 3)
    return Evidence(np.arange(3000), random.integers(5, size=3000), tiers, values, tiers + 1.0, weights, paired=False)


def test_noise_does_not_make_a_dearer_tier_worse():
    fits = [fit_curves(explored(seed, [0.8, 0.9, 1])) for seed in range(100)]
    assert all((np.diff([fit.overall_values, *fit.values]) >= -1e-9).all() for fit in fits)
    assert np.mean([abs(fit.overall_values[2] - 0.2 * math.exp(1.5)) < 1.96 * fit.errors[2] for fit in fits]) > 0.85


def test_evidence_does():
    random = np.random.default_rng(0)
    numbers, tiers = np.indices((500, 3)).reshape(2, -1)
    values = random.lognormal(0, 1, 500)[numbers] + np.array([1, 1.2, 1.1])[tiers] + random.normal(0, 0.1, 1500)
    fit = fit_curves(Evidence(numbers, 0 * numbers, tiers, values, tiers + 1.0, np.ones(1500), paired=True))
    assert np.diff(fit.overall_values) == pytest.approx([0.2, -0.1], abs=0.02)
