"""Every kind of target in every model that learns it, through the commands, on planted answers."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score, r2_score, roc_auc_score

from tests.train.logs import funnel, graded, numbers, predicted, write
from tidewise.contracts.model import Bundle

OWN = "examples/own_model.py:Gated"
SMALL = {"transformer": ("--set", "width=16", "--set", "layers=1")}


@pytest.fixture
def trained(tidewise, tmp_path):
    def train(model, rows, *flags):
        data, passes = write(tmp_path / "log.csv", rows), {"gbdt": 150, "fm": 30}.get(model, 8)
        options = "--out", tmp_path / "m", "--json", "--threads", 1, "--epochs", passes, *SMALL.get(model, ())
        status, text, error = tidewise("train", model, data, *options, *flags)
        assert status == 0, error
        return json.loads(text), error

    return train


@pytest.fixture
def scored(tidewise, tmp_path):
    """Without the columns that only training reads."""

    def score(rows):
        columns = Bundle.load(tmp_path / "m").spec.columns
        predicted(tidewise, tmp_path / "m", write(tmp_path / "new.csv", [{c: row[c] for c in columns} for row in rows]))
        return pd.read_csv(tmp_path / "m" / "scores.csv")

    return score


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        *((model, kind) for model in ("lr", "fm", "gbdt") for kind in ("number", "amount", "rate")),
        *(("deepfm", "amount"), ("dcn", "rate"), ("transformer", "number"), (OWN, "number")),
    ],
)
def test_a_number_is_predicted_in_its_own_unit(trained, scored, tmp_path, model, kind):
    (figures, said), (later, means) = trained(model, numbers(kind)[0]), numbers(kind, 1000, seed=1)
    scores = scored(later).score
    assert Bundle.load(tmp_path / "m").spec.label.kind == kind and f" {kind}" in said.partition("Target: y is")[2]
    assert r2_score(means, scores) > 0.85 and scores.mean() == pytest.approx(means.mean(), rel=0.08)
    assert figures["rmse"] < figures["mean_rmse"] and figures["r2"] > 0.3 and "auc" not in figures


def test_fm_finds_tastes_that_biases_cannot_and_stays_on_the_scale(trained, scored):
    users, items = (random := np.random.default_rng(0)).integers(60, size=(2, 3000))
    ratings = (3 + 2 * (1 - 2 * ((users + items) % 2)) + random.integers(-1, 2, 3000)).clip(1, 5)
    rows = [{"user_id": u, "item_id": i, "rating": r} for u, i, r in zip(users, items, ratings, strict=True)]
    assert trained("fm", rows, "--set", "l2=0")[0]["r2"] > 0.8
    assert scored(rows).score.between(1, 5).all()


@pytest.mark.parametrize("model", ["lr", "fm", "deepfm", "dcn", "gbdt", "transformer"])
def test_rows_are_ranked_within_their_queries(trained, scored, model):
    rows, later = graded(), graded(60, seed=1)
    figures, said = trained(model, [rows[at] for at in np.random.default_rng(0).permutation(len(rows))])
    queries = pd.DataFrame(later).assign(score=scored(later).score).groupby("qid")
    found = np.mean([ndcg_score([2.0**own.grade - 1], [own.score], k=10) for _, own in queries if own.grade.any()])
    assert "ranked within each qid" in said and found > 0.95
    assert figures["ndcg_at_10"] > 0.95 > 0.88 > figures["random_ndcg_at_10"]


@pytest.mark.parametrize("model", ["lr", "svm", "fm", "dcn", "gbdt", "transformer"])
def test_a_row_counts_by_its_weight(trained, scored, model):
    """Every site has both labels equally often, so only the weights say anything."""
    rows = [{"y": y, "site": f"s{n % 4}", "w": 4000 if y == n % 2 else 1000} for n in range(1500) for y in (0, 1)]
    figures, said = trained(model, rows, "--weight", "w")
    np.testing.assert_allclose(scored(rows[:8:2]).score, [0.2, 0.8, 0.2, 0.8], atol=0.07)
    assert "weighted by w" in said and figures["auc"] > 0.7


@pytest.mark.parametrize("model", ["lr", "gbdt"])
@pytest.mark.parametrize("kind", ["number", "rank"])
def test_rows_of_no_weight_change_nothing(trained, scored, model, kind):
    rows = graded(100)
    wrong = [row | {"grade": 9 - 2 * row["grade"], "qid": f"x{row['qid']}", "sample_weight": 0} for row in rows]
    trained(model, [row | {"sample_weight": 1} for row in rows] + wrong, "--target", kind)
    low, high = scored([{"match": match, "noise": 0.5, "qid": ""} for match in (0.1, 0.9)]).score
    assert low < high


def test_two_towers_count_a_pair_by_its_weight(trained, tmp_path, tidewise):
    pairs = [(user, item) for user in range(20) for item in range(20)] * 4
    trained("dssm", [{"user": u, "item": i, "w": int(u % 2 == i % 2)} for u, i in pairs], "--weight", "w")
    scores = predicted(tidewise, tmp_path / "m", tmp_path / "log.csv")
    assert roc_auc_score([u % 2 == i % 2 for u, i in pairs], scores) > 0.99


@pytest.mark.parametrize("model", ["lr", "svm", "deepfm", "dcn", "gbdt"])
def test_scores_are_corrected_for_sampled_negatives(trained, scored, model):
    rows, chances = funnel(8000)
    kept = [{"click": row["click"], "site": row["site"]} for n, row in enumerate(rows) if row["click"] or n % 5 == 0]
    figures, _ = trained(model, kept, "--negative-rate", 0.2)
    assert abs(scored(rows).score - chances[:, 0]).mean() < 0.05 and figures["calibration"] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("sampled", [False, True])
def test_a_validation_file_may_have_been_sampled_or_not(trained, tmp_path, sampled):
    def kept(rows):
        return [row for n, row in enumerate(rows) if row["click"] or n % 5 == 0]

    rows, later = ([{"click": row["click"], "site": row["site"]} for row in funnel(8000, seed)[0]] for seed in (0, 1))
    judged = write(tmp_path / "later.csv", kept(later) if sampled else later)
    figures, _ = trained("lr", kept(rows), "--negative-rate", 0.2, "--validation", judged)
    assert figures["calibration"] == pytest.approx(1, abs=0.08) and figures["log_loss"] == pytest.approx(
        0.517, abs=0.03
    )


@pytest.mark.parametrize("model", ["lr", "fm", "deepfm", "dcn", "mmoe", "esmm", "transformer"])
def test_several_labels_are_learned_at_once(trained, scored, model):
    (figures, _), (later, chances) = trained(model, funnel()[0], "--label", "click,bought"), funnel(500, seed=1)
    scores = scored(later)
    assert (scores.score == scores.score_click).all() and abs(scores.score - chances[:, 0]).mean() < 0.06
    assert abs(scores.score_bought - chances.prod(1)).mean() < 0.05
    assert figures["auc"] == figures["labels"]["click"]["auc"] and figures["labels"]["bought"]["auc"] > 0.75
    if model == "esmm":
        assert abs(scores.score_bought_given_click - chances[:, 1]).mean() < 0.07
        assert figures["labels"]["bought_given_click"]["auc"] > 0.72


@pytest.mark.parametrize("model", ["mmoe", "esmm"])
def test_every_label_is_corrected_for_the_first_ones_sampling(trained, scored, model):
    rows, chances = funnel(8000)
    kept = [row for n, row in enumerate(rows) if row["click"] or n % 5 == 0]
    trained(model, kept, "--label", "click,bought", "--negative-rate", 0.2)
    assert abs(scored(rows).score_bought - chances.prod(1)).mean() < 0.04


def test_a_later_label_may_be_a_number_that_only_some_rows_have(trained, scored):
    rows, chances = funnel()
    noise = np.random.default_rng(0).normal(size=len(rows))
    seconds = [round(100 * chances[n, 1] + noise[n], 1) if row["click"] else "" for n, row in enumerate(rows)]
    rows = [row | {"bought": each} for row, each in zip(rows, seconds, strict=True)]
    figures, said = trained("mmoe", rows, "--label", "click,bought", "--set", "experts=1")
    assert "click has two classes; bought is a number" in said and figures["labels"]["bought"]["r2"] > 0.95
    assert r2_score(100 * chances[:, 1], scored(rows).score_bought) > 0.95


def test_a_number_is_distilled(trained, scored, tmp_path):
    trained("gbdt", numbers("amount")[0])
    (tmp_path / "m").rename(tmp_path / "teacher")
    (few, _), (later, means) = numbers("amount", 400, seed=2), numbers("amount", 1000, seed=1)
    trained("lr", few, "--teacher", tmp_path / "teacher", "--target", "amount")
    assert r2_score(means, scored(later).score) > 0.85


def test_the_report_shows_each_labels_plots(trained, tmp_path, in_chromium):
    trained(
        "lr",
        [{"<b>": row.pop("bought"), **row} for row in funnel(600)[0]],
        "--label",
        "click,<b>",
        "--target",
        "classes",
    )
    page = in_chromium(tmp_path / "m" / "report.html")
    assert 'aria-label="Calibration: click"' in page and "ROC: &lt;b&gt;" in page
