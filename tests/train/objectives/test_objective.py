"""Each loss against its own slope, and each score against its graph."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from tidewise.contracts.spec import Feature, Spec
from tidewise.contracts.target import Label, Targets
from tidewise.scoring.scorer import session
from tidewise.train.export.graphs import Graph
from tidewise.train.export.ndcg import ndcg
from tidewise.train.objectives.objective import Objective, weight_of

CLASSES = {"negative": "0", "positive": "1"}
LABELS = {
    "classes": (Label(column="a", **CLASSES, negative_rate=0.2), lambda random: random.integers(2, size=9)),
    "number": (
        Label(column="b", kind="number", center=3, scale=2, bounds=(1, 5)),
        lambda random: random.normal(3, 2, 9),
    ),
    "amount": (Label(column="c", kind="amount", center=20, scale=70), lambda random: random.poisson(0.7, 9) * 30),
    "rate": (Label(column="d", kind="rate", center=0.1, scale=0.05), lambda random: random.integers(3, size=9) / 2),
}


def objective_of(*labels, **more):
    return Objective(Spec(label=labels[0], more_labels=labels[1:], features=(Feature(name="f", kind="id"),), **more))


def assert_slopes(objective, outputs, targets):
    slopes = objective(outputs, targets)[1]
    for place in np.ndindex(outputs.shape):
        step = np.zeros(outputs.shape)
        step[place] = 1e-5
        rise = objective(outputs + step, targets)[0] - objective(outputs - step, targets)[0]
        assert slopes[place] == pytest.approx(rise / 2e-5, rel=1e-3, abs=1e-5)


def exported(objective, outputs):
    graph = Graph(1, objective.width)
    fields = outputs.reshape(len(outputs), 1, -1).astype(np.float32)
    return session(objective.export(graph, graph.reshaped("fields", objective.width))).run(None, {"fields": fields})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", LABELS)
def test_a_slope_is_that_of_the_weighted_loss_and_the_graph_gives_the_score(kind, seed):
    (label, draw), random = LABELS[kind], np.random.default_rng(seed)
    objective, outputs, targets = (
        objective_of(label),
        random.normal(size=9),
        Targets(1.0 * draw(random), random.random(9)),
    )
    assert objective(outputs, targets)[0] > 0
    assert_slopes(objective, outputs, targets)
    np.testing.assert_allclose(exported(objective, outputs)[0], objective.scores(outputs), rtol=1e-5)


@pytest.mark.parametrize("kind", LABELS)
def test_a_wild_output_gives_finite_numbers(kind):
    (label, draw), outputs = LABELS[kind], np.resize(np.array([-1e4, 1e4], np.float32), 9)
    loss, slopes = objective_of(label)(outputs, Targets(draw(np.random.default_rng(0)).astype(np.float32)))
    assert np.isfinite([loss, *slopes, *exported(objective_of(label), outputs)[0]]).all()


@pytest.mark.parametrize("seed", range(3))
def test_several_labels_in_a_chain_and_with_gaps(seed):
    random, chain = np.random.default_rng(seed), (Label(column=b, **CLASSES, given=a) for a, b in ("ae", "eg"))
    objective, outputs = objective_of(LABELS["classes"][0], *chain, LABELS["number"][0]), random.normal(size=(9, 4))
    labels = np.column_stack([random.integers(2, size=(9, 3)).cumprod(1), random.normal(size=9)])
    labels[::3, 3] = np.nan
    assert_slopes(objective, outputs, Targets(labels, random.random(9)))
    assert not objective(outputs, Targets(labels))[1][::3, 3].any()
    first, (a, e, g, _, e_given_a, g_given_e) = (scores := exported(objective, outputs))[0], scores[1].T
    np.testing.assert_allclose([first, e, g], [a, a * e_given_a, e * g_given_e], rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_lambdas_are_the_changes_of_ndcg_from_swaps(seed):
    random, objective = np.random.default_rng(seed), objective_of(Label(column="y", kind="rank"), query="q")
    grades, scores = np.append(random.integers(4, size=8), [2, 0, 0]), random.normal(size=11).astype(np.float32)
    targets = Targets(grades.astype(np.float32), None, np.repeat([7, 3], [9, 2]))

    def own_ndcg(scores):
        return ndcg_score([2.0 ** grades[:9] - 1], [scores[:9]])

    wanted, total = np.zeros(11), 0
    for better, worse in zip(*np.nonzero(grades[:9, None] > grades[:9]), strict=True):
        swapped = scores.copy()
        swapped[[better, worse]] = scores[[worse, better]]
        pull = abs(own_ndcg(swapped) - own_ndcg(scores)) / (1 + np.exp(scores[better] - scores[worse]))
        wanted[[better, worse]] += -pull, pull
        total += 2 * pull
    loss, slopes = objective(scores, targets)
    np.testing.assert_allclose(slopes, wanted * np.log2(1 + total) / total, atol=1e-5)
    assert (loss, weight_of(targets)) == pytest.approx((1 - own_ndcg(scores), 1))
    assert ndcg(targets, scores, 3) == pytest.approx((ndcg_score([2.0 ** grades[:9] - 1], [scores[:9]], k=3), 1))
