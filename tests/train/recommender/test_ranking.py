import numpy as np
import pytest

from tidewise.contracts.curves import CurvesFile
from tidewise.recommend.funnel import OnnxRanker
from tidewise.serve.pipeline import Pipeline
from tidewise.train.recommender.rankers import Examples, Ranker, Shape


def habits(household):
    return set(range(1000 + 8 * (household % 40), 1008 + 8 * (household % 40)))


def test_retrieval_and_both_rankers_find_the_planted_habits(bundle):
    pipeline = Pipeline(bundle)
    for household in range(80):
        nearest = pipeline.funnel.retrieve(pipeline.row_of(household), 25).items + 1000
        assert len(habits(household) & set(nearest)) >= 7
        for model in pipeline.manifest.model:
            assert (
                len(habits(household) & set(pipeline.rank(household, pipeline.manifest.top._replace(model=model)))) >= 7
            )


def test_curves_are_in_the_unit_of_revenue(bundle):
    curves = CurvesFile.load(bundle / "curves.json")
    assert len(curves.groups) == 80
    # Six lines of $2 on average, four in five of them habits.
    assert np.mean([curve.values[-1] for curve in curves.groups.values()]) == pytest.approx(9.6, rel=0.15)


def test_a_ranker_scores_the_same_after_export_and_survives_a_giant(tmp_path):
    features = np.random.default_rng(0).random((5000, 3), np.float32)
    spend = np.where(features[:, 0] > 0.97, 100.0, 0.001 * features[:, 1])
    ranker = Ranker(Shape(3, 30, 8, 0.4), Examples(features, spend, np.ones(5000)), seed=0)
    (tmp_path / "model.onnx").write_bytes(ranker.onnx())
    assert OnnxRanker(tmp_path / "model.onnx")(features) == pytest.approx(ranker(features), rel=1e-4)
    assert ranker(features).mean() == pytest.approx(spend.mean(), rel=0.1)


def test_settings_rise_in_cost_and_none_retrieves_what_the_catalogue_lacks(bundle):
    manifest = Pipeline(bundle).manifest
    assert list(manifest.costs_ms) == sorted(manifest.costs_ms) and 1 < len(manifest.settings) <= 12
    assert max(tiers.depth for tiers in manifest.settings) <= 400  # there are 320 items
