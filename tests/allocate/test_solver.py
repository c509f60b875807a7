import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from testbed.highs import highs
from tidewise import solve


def check(plan, values, costs, budget):
    """What holds for every plan: honest totals, within budget, and no upgrade left that would fit."""
    values = np.asarray(values, float)
    costs = np.broadcast_to(np.asarray(costs, float), values.shape)
    taken = np.arange(len(values)), plan.tiers
    assert costs[taken].sum() == plan.cost <= budget
    assert values[taken].sum() == plan.value <= plan.bound
    better = values > values[taken][:, None]
    assert not (better & (costs - costs[taken][:, None] < budget - plan.cost - 1e-9 * budget)).any()
    dual = (values - plan.price * costs).max(axis=1).sum() + plan.price * budget
    assert plan.bound == pytest.approx(dual, rel=1e-9, abs=1e-9)


@st.composite
def small_problems(draw):
    shape = draw(st.integers(1, 5)), draw(st.integers(1, 4))
    values = draw(arrays(float, shape, elements=st.integers(-3, 9)))
    costs = draw(arrays(float, shape, elements=st.integers(0, 9)))
    return values, costs, costs.min(axis=1).sum() + draw(st.integers(0, 25))


@given(small_problems())
def test_small_problems_with_ties_and_any_shape_of_curve_are_solved_exactly(problem):
    values, costs, budget = problem
    plan = solve(values, costs, budget)
    check(plan, *problem)
    rows = np.arange(len(values))
    every = itertools.product(range(values.shape[1]), repeat=len(values))
    assert plan.value == max(values[rows, t].sum() for t in every if costs[rows, t].sum() <= budget)


@pytest.mark.parametrize("seed", range(5))
def test_agrees_with_highs(seed):
    rng = np.random.default_rng(seed)
    values, costs = rng.lognormal(size=(60, 5)), rng.uniform(0, 4, (60, 5))
    budget = 1.5 * costs.min(axis=1).sum()
    plan = solve(values, costs, budget)
    check(plan, values, costs, budget)
    assert plan.bound == pytest.approx(highs(values, costs, budget, whole=False), rel=1e-7)
    assert plan.value == pytest.approx(highs(values, costs, budget, whole=True), rel=1e-6)


def large(kind, count=100_000):
    rng = np.random.default_rng(1)
    ladder, gains = np.array([0.1, 0.2, 0.4, 0.8]), np.array([0.5, 0.7, 0.85, 1.0])
    worth = rng.lognormal(0, 1.2, (count, 1))
    return {
        "concave": (worth * gains, ladder),
        "identical": (np.tile(gains, (count, 1)), ladder),
        "linear": (np.tile(3 * ladder, (count, 1)), ladder),
        "convex": (worth * ladder**2, ladder),
        "unordered": (rng.normal(size=(count, 4)), rng.random((count, 4))),
        "sorted": (np.sort(worth, axis=0) * gains, ladder),
        "heavy tails": (worth**5 * gains, rng.lognormal(0, 4, (count, 1)) * ladder),
        "mostly worthless": (worth * gains * (rng.random((count, 1)) < 1e-4), ladder),
        "tiny unit": (1e-30 * worth * gains, 1e20 * ladder),
        "float32": ((worth * gains).astype("f4"), (worth * ladder).astype("f4")),
    }[kind]


@pytest.mark.parametrize("share", [1e-6, 0.3, 0.999999, 1.0])
@pytest.mark.parametrize(
    "kind",
    [
        "concave",
        "identical",
        "linear",
        "convex",
        "unordered",
        "sorted",
        "heavy tails",
        "mostly worthless",
        "tiny unit",
        "float32",
    ],
)
def test_large_problems_reach_the_bound(kind, share):
    values, costs = large(kind)
    full = np.broadcast_to(costs, values.shape).astype(float)
    least, most = full.min(axis=1).sum(), full.max(axis=1).sum()
    budget = least + share * (most - least)
    plan = solve(values, costs, budget)
    check(plan, values, costs, budget)
    assert plan.bound - plan.value <= np.ptp(values, axis=1).max()


def test_one_giant_step_does_not_strand_the_budget():
    values = np.array([[0, 2000.0]] + [[0, 1.0]] * 500)
    costs = np.array([[0, 1000.0]] + [[0, 1.0]] * 500)
    assert solve(values, costs, 400).value == 400


def test_an_ample_budget_is_free_and_buys_nothing_useless():
    plan = solve([[1, 3, 3], [2, 1, 0]], [1, 2, 3], np.inf)
    assert (plan.tiers.tolist(), plan.price, plan.cost, plan.bound) == ([1, 0], 0, 3, 5)


def test_the_least_budget_is_accepted_however_it_was_added_up():
    plan = solve([[1, 2]] * 3, [0.1, 1], 0.3)
    assert (plan.tiers.tolist(), plan.cost) == ([0, 0, 0], 0.3)


def test_no_requests():
    assert solve(np.empty((0, 2)), [1, 2], 0).value == 0


@pytest.mark.parametrize("kind", ["concave", "identical"])
def test_extra_memory_is_under_twice_the_input(kind):
    values = np.tile(large(kind, 200_000)[0], 2)
    tracemalloc.start()
    solve(values, np.arange(1.0, 9), 2.5 * len(values))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * values.nbytes


@pytest.mark.parametrize(
    ("values", "costs", "budget", "message"),
    [
        ([[1, np.nan]], [1, 2], 5, r"values\[0, 1\] is nan"),
        ([[1, np.inf]], [1, 2], 5, r"values\[0, 1\] is inf"),
        ([[1, 2]], [1, -2], 5, r"costs\[1\] is -2"),
        ([[1, 2]], [1, 2, 3], 5, "costs has shape"),
        ([1, 2], [1, 2], 5, "values has shape"),
        ([[1, 2], [3]], [1, 2], 5, "rectangular"),
        ([[1, 2]] * 3, [2, 3], 5, "the least budget is 6"),
        ([[1, 2]], [0, 3], -1, "the least budget is 0"),
        ([[1, 2]], [1, 2], np.nan, "budget is nan"),
        ([[1, 2]], [1, 2], "60%", "expected a number"),
    ],
)
def test_bad_input_is_named(values, costs, budget, message):
    with pytest.raises(ValueError, match=message):
        solve(values, costs, budget)
