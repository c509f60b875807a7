"""`keep`, on synthetic requests, beside the exact optimum."""

import numpy as np
import pytest

from tests.agent.probes import metric
from tidewise import Agent, solve
from tidewise._errors import InputError

GAINS, COSTS = np.array([0.55, 0.68, 0.79, 0.88, 0.95, 1.0]), np.array([1, 2, 4, 8, 16, 32.0])


def least_cost(values, costs, keep):
    low, high, wanted = costs.min(axis=1).sum(), costs.max(axis=1).sum(), keep * values.max(axis=1).sum()
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (low, middle) if solve(values, costs, middle).value >= wanted else (middle, high)
    return high


def served(knob, values, sizes):
    tiers = []
    for own, size in zip(values.tolist(), sizes.tolist(), strict=True):
        with knob.choose(values=own, size=size) as tier:
            tiers.append(tier)
    return np.arange(len(tiers)), tiers


def requests(kind, count=5000):
    random = np.random.default_rng(0)
    worths = random.lognormal(0, {"equal": 0, "heavy": 2}.get(kind, 1.2), (count, 1)) * (1e-9 if kind == "tiny" else 1)
    values = worths * GAINS ** (random.uniform(0, 2, (count, 1)) if kind == "own curves" else 1)
    return values, random.lognormal(0, 0.7 * (kind == "sized"), count)


@pytest.mark.parametrize("keep", [0.8, 0.97, 0.995])
@pytest.mark.parametrize("kind", ["usual", "equal", "heavy", "tiny", "own curves", "sized"])
def test_it_keeps_that_share_for_nearly_the_least_compute(new_agent, kind, keep):
    values, sizes = requests(kind)
    costs = sizes[:, None] * COSTS
    chosen = served(new_agent(1e6, keep=keep).knob("depth", range(6), costs=COSTS), values, sizes)
    assert values[chosen].sum() / values.max(axis=1).sum() > keep - 0.02 * (1 - keep)
    assert costs[chosen].sum() < 1.15 * least_cost(values, costs, keep)


def test_a_wild_value_or_a_change_of_scale_is_soon_forgotten(new_agent):
    knob, (values, sizes) = new_agent(1e6, keep=0.95).knob("depth", range(6), costs=COSTS), requests("usual", 3000)
    served(knob, np.vstack([values[:999], 1e12 * values[:1], 1000 * values[:999]]), sizes[:1999])
    served(knob, values[:1500], sizes[:1500])
    assert values[served(knob, values, sizes)].sum() / values[:, -1].sum() == pytest.approx(0.95, abs=0.006)


def test_the_floor_is_a_price_but_no_sign_of_scarcity(new_agent):
    agent = new_agent(1e6, keep=0.9)
    served(agent.knob("depth", range(6), costs=COSTS), *requests("usual", 100))
    assert agent.price == metric("price_floor", agent) > 0 == metric("price", agent)


def test_a_tier_that_earns_nothing_more_is_not_bought(new_agent):
    knob = new_agent(1e6, keep=0.999).knob("depth", range(2), costs=[1, 5])
    assert set(served(knob, np.ones((100, 2)), np.ones(100))[1][20:]) == {0}


@pytest.mark.parametrize("keep", [0, 97, "0.97", True, float("nan")])
def test_a_bad_share_is_named(keep):
    with pytest.raises(InputError, match="keep is"):
        Agent("kept", 100, keep=keep)
