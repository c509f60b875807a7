"""One contract for every model, through the commands."""

import json

import numpy as np
import pytest
import torch

from tests.train.logs import auc_of, clicks, predicted, write
from tests.train.models.trees import boosted_scores
from tidewise.contracts.arrays import read_arrays
from tidewise.contracts.checkpoint import DENSE, Checkpoint, checkpoints
from tidewise.contracts.model import INPUT, SCORE, Bundle
from tidewise.contracts.spec import Feature, Spec
from tidewise.data.stream.log import Log
from tidewise.scoring.scorer import session
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import LocalStore
from tidewise.train.export import roc
from tidewise.train.job import Job, Start
from tidewise.train.loading.loader import BatchLoader
from tidewise.train.loop.trainer import Trainer
from tidewise.train.models.fused import ExpSums
from tidewise.train.models.networks import DeepFm
from tidewise.train.models.predictor import Predictor
from tidewise.train.runners.fitting import fit
from tidewise.train.settings import settings_of

OWN = "examples/own_model.py:Gated"


def trained_scores(model, out, data):
    """By the trainer's own table and network, as they are after a checkpoint is loaded."""
    if model == "gbdt":
        return boosted_scores(out, data)
    folder = out / "checkpoints" / Checkpoint.load(checkpoints(out)[-1]).course.best
    checkpoint = Checkpoint.load(folder)
    store = LocalStore(settings_of(checkpoint.settings).table())
    trainer = Trainer(Job(model, data, out, threads=1), Start(checkpoint, folder), Group(), store)
    (block,) = Log(data, trainer.loader.columns).blocks()
    (batch,) = BatchLoader(checkpoint.spec, len(block), 0, 0, Group()).batches(block, np.arange(len(block)))
    assert set(read_arrays(folder / DENSE)) == set(trainer.learner.state())
    return trainer.learner.scores(trainer.fields(batch, store.peek(batch.keys)))


@pytest.mark.parametrize(
    ("model", "least"),
    [("lr", 0.7), ("svm", 0.7), *((each, 0.84) for each in ("fm", "deepfm", "dcn", "gbdt", "transformer", OWN))],
)
def test_a_ranker_finds_what_was_planted_and_scores_alike_after_export(tidewise, tmp_path, model, least):
    rows, out = clicks(1500, seed=1), tmp_path / "m"
    rows[0] |= {"site": "never seen", "price": "1e30"}
    train, test = write(tmp_path / "train.csv", clicks(4000)), write(tmp_path / "test.csv", rows)
    status, text, error = tidewise("train", model, train, "--out", out, "--json", "--threads", 1)
    figures, scores = json.loads(text), predicted(tidewise, out, test)
    assert status == 0 and "validation loss" in error
    assert auc_of(rows, scores) > least and figures["auc"] > least - 0.05 and 0.8 < figures["calibration"] < 1.2
    np.testing.assert_allclose(scores, trained_scores(model, out, test), atol=1e-5)


@pytest.mark.parametrize("model", ["svm", "gbdt", "transformer"])
def test_a_label_with_one_class_is_refused_before_any_work(tidewise, tmp_path, model):
    data = write(tmp_path / "log.csv", clicks(200, labels=("no", "no")))
    status, _, error = tidewise("train", model, data, "--out", tmp_path / "m", "--workers", 2)
    assert status == 2 and "is 'no' in every row" in error and not (tmp_path / "m").exists()


@pytest.mark.parametrize(("model", "flags"), [("gbdt", "--set dim=4"), ("lr", "--set leaves=4"), ("gbdt", "--follow")])
def test_an_option_of_another_model_is_refused(tidewise, tmp_path, model, flags):
    status, _, error = tidewise("train", model, tmp_path / "log.csv", "--out", tmp_path / "m", *flags.split())
    assert status == 2 and flags.split("=")[0] in error and model in error


def test_the_fused_term_is_the_plain_one():
    network, fields = DeepFm(5, 4, [8]), torch.randn(6, 5, 4, requires_grad=True)
    fused, plain = network.train()(fields), network.eval()(fields)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), fields) for each in (fused, plain)))


def test_the_fused_softmax_has_the_right_gradient():
    left, right = (torch.randn(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (5, 4))
    weights, skipped = torch.rand(4, dtype=torch.float64), (torch.tensor([0, 2]), torch.tensor([1, 3]))
    assert torch.autograd.gradcheck(ExpSums.apply, (left, right, weights, skipped))


def test_two_towers_retrieve_a_users_items_and_place_a_new_one_by_its_words(tidewise, tmp_path):
    random, out = np.random.default_rng(0), tmp_path / "m"
    users = random.integers(200, size=6000)
    items = 10 * random.integers(30, size=6000) + users % 10
    titles = [f"Topic{chr(97 + item % 10)} thing of sort {chr(97 + item // 12)}" for item in items]
    rows = [
        {"user_id": user, "item_id": item, "item_title": title, "spent": random.integers(9)}
        for user, item, title in zip(users, items, titles, strict=True)
    ]
    data = write(tmp_path / "log.csv", rows)
    status, text, _ = tidewise("train", "dssm", data, "--out", out, "--json", "--epochs", 6, "--threads", 1)
    assert status == 0 and json.loads(text)["recall_at_50"] > 0.95
    assert [(each.kind, each.tower) for each in Bundle.load(out).spec.features] == [
        ("id", "user"),
        ("id", "item"),
        ("text", "item"),
    ]
    np.testing.assert_allclose(predicted(tidewise, out, data), trained_scores("dssm", out, data), atol=1e-5)
    askers = write(tmp_path / "users.csv", [{"user_id": user} for user in range(10)])
    new = [{"item_id": "new", "item_title": f"TOPIC{chr(65 + topic)} thing"} for topic in range(10)]
    cosines = (
        predicted(tidewise, out, askers, "--tower", "user")
        @ predicted(tidewise, out, write(tmp_path / "items.csv", new), "--tower", "item").T
    )
    assert cosines.argmax(0).tolist() == list(range(10))


def test_a_student_comes_closer_to_its_teacher(tidewise, tmp_path):
    plenty, few = write(tmp_path / "plenty.csv", clicks(8000)), write(tmp_path / "few.csv", clicks(600, seed=1))
    test = write(tmp_path / "test.csv", clicks(1000, seed=2))
    tidewise("train", "lr", plenty, "--out", tmp_path / "teacher")
    flags = "--epochs", 20, "--holdout", 0, "--set", "damping=1"
    tidewise("train", "lr", few, "--out", tmp_path / "alone", *flags)
    tidewise("train", "lr", few, "--out", tmp_path / "taught", *flags, "--teacher", tmp_path / "teacher")
    teacher, alone, taught = (predicted(tidewise, tmp_path / name, test) for name in ("teacher", "alone", "taught"))
    assert abs(taught - teacher).mean() < 0.6 * abs(alone - teacher).mean()


def test_int8_is_served_only_where_it_costs_little_and_ignores_its_batch(tidewise, tmp_path, monkeypatch):
    rows = clicks(4000, seed=1)
    train, test = write(tmp_path / "train.csv", clicks(4000)), write(tmp_path / "test.csv", rows)
    job = Job("deepfm", train, tmp_path / "m", validation=test, epochs=1, threads=1, settings={"bf16": True})
    assert fit(job).bundle.int8
    rounded, exact = predicted(tidewise, job.out, test), predicted(tidewise, job.out, test, "--float32")
    assert (rounded != exact).any() and auc_of(rows, exact) - auc_of(rows, rounded) < 0.001
    assert predicted(tidewise, job.out, write(tmp_path / "one.csv", rows[5:6])) == pytest.approx(rounded[5], abs=1e-6)
    monkeypatch.setattr("tidewise.train.export.bundle.INT8_LOSS", -1)
    assert not fit(Job(**vars(job) | {"resume": True})).bundle.int8
    monkeypatch.setattr("onnxruntime.quantization.quantize_static", lambda *_, **__: 1 / 0)
    launcher, notes = Group(), []
    launcher.note = notes.append
    assert not fit(Job(**vars(job) | {"resume": True}), launcher).bundle.int8
    assert "could not be converted to int8: ZeroDivisionError: division by zero" in notes[-1]


def test_auc_counts_ties_as_halves():
    assert roc.auc(np.array([0.0, 1, 0, 1]), np.array([0.1, 0.5, 0.5, 0.9])) == 0.875


def test_the_report_shows_its_plots_and_keeps_names_as_text(tidewise, tmp_path, in_chromium):
    rows = [row | {"<img src=x>": row["slot"]} for row in clicks(600)]
    tidewise("train", "lr", write(tmp_path / "log.csv", rows), "--out", tmp_path / "m")
    page = in_chromium(tmp_path / "m" / "report.html")
    assert all(f'aria-label="{name}"' in page for name in ("Loss", "ROC", "Calibration"))
    assert "<img" not in page and "&lt;img" in page


def test_a_network_that_cannot_be_traced_is_exported_the_slow_way(monkeypatch):
    def refuse(*_):
        raise RuntimeError("it cannot be traced")

    monkeypatch.setattr("tidewise.train.export.tracing._traced", refuse)
    spec = Spec(features=tuple(Feature(name=name, kind="id") for name in "ab"))
    learner, fields = Predictor("dcn", spec, settings_of({"dim": 4}), 1), np.ones((5, 2, 4), np.float32)
    np.testing.assert_allclose(session(learner.graph()).run([SCORE], {INPUT: fields})[0], learner.scores(fields), 1e-5)
