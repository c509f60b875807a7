import json
import sys

import lightgbm
import numpy as np
import pytest

from tests.train.logs import auc_of, clicks, predicted, write
from tests.train.models.trees import boosted_scores
from tests.train.runners.test_processes import isolated
from tidewise.contracts.model import INPUT, SCORE
from tidewise.scoring.scorer import session
from tidewise.train.dispatch import train
from tidewise.train.distributed.group import Group
from tidewise.train.export.graphs import Graph
from tidewise.train.job import Job
from tidewise.train.models.trees.forest import forest_sum
from tidewise.train.outcome import StoppedError

ONE = "--threads", 1


def test_neighbouring_float32_values_and_missing_ones_take_lightgbms_branch():
    random = np.random.default_rng(0)
    steps = random.integers(40, size=(3000, 3))
    columns = (np.float32(1).view(np.int32) + steps.astype(np.int32)).view(np.float32) * np.float32([1, -1, 1])
    labels = (steps[:, 0] % 2 + steps[:, 1] % 3 + steps[:, 2] % 2 > 1) ^ (gaps := random.random(3000) < 0.1)
    columns[gaps, 0] = np.nan
    options = {"objective": "binary", "verbose": -1, "num_threads": 1, "min_data_in_leaf": 5}
    booster = lightgbm.train(options, lightgbm.Dataset(columns, labels), 20)
    columns[::5, 1] = columns[::7, 2] = np.nan  # training saw none missing here
    total = forest_sum(graph := Graph(3, 1), booster.dump_model()["tree_info"], np.arange(3))
    graph.output(SCORE, graph("Sigmoid", graph.reshaped(total)))
    scores = session(bytes(graph)).run(None, {INPUT: columns[:, :, None]})[0]
    assert scores.std() > 0.05
    np.testing.assert_allclose(scores, booster.predict(columns, num_threads=1), atol=1e-6)


def test_a_missing_number_is_not_a_zero_and_scores_alike_after_export(tidewise, tmp_path):
    random = np.random.default_rng(0)
    rows = [{"click": 0, "a": random.normal(), "b": random.normal()} for _ in range(900)]
    rows += [{"click": 1, "a": gap, "b": random.normal()} for gap in ("", "NA", "null") * 30]
    data, out = write(tmp_path / "train.csv", rows), tmp_path / "m"
    tidewise("train", "gbdt", data, "--out", out, *ONE)
    cells = ("", 1), (0, 1), (0, ""), ("3e38", "-3e38"), ("1e-45", 0)
    test = write(tmp_path / "test.csv", [{"click": 0, "a": a, "b": b} for a, b in cells])
    scores = predicted(tidewise, out, test)
    assert scores[0] > 0.95 and scores[1:].max() < 0.05
    np.testing.assert_allclose(scores, boosted_scores(out, test), atol=1e-6)


def test_an_id_that_is_different_in_every_row_does_not_give_the_label_away(tidewise, tmp_path):
    plain, aucs = clicks(3000), []
    for rows in (plain, [row | {"visitor": f"v{number % 2500}"} for number, row in enumerate(plain)]):
        tidewise("train", "gbdt", write(tmp_path / "a.csv", rows[:2000]), "--out", tmp_path / "m", "--holdout", 0, *ONE)
        aucs.append(auc_of(rows[2000:], predicted(tidewise, tmp_path / "m", write(tmp_path / "b.csv", rows[2000:]))))
    assert aucs[1] > aucs[0] - 0.01 > 0.75


def test_libsvm_indices_get_columns_of_their_own(tidewise, tmp_path):
    random = np.random.default_rng(0)
    lines = []
    for low, high in random.integers(2, size=(1500, 2)):  # 3 and 259 share a field
        noise = " ".join(f"{index}:1" for index in sorted(random.choice(range(300, 900), 3, replace=False)))
        lines.append(f"{2 + 2 * (low > high)} {'3:0.5 ' * low}{'259:0.5 ' * high}{noise}\n")
    (data := tmp_path / "train.csv").write_text("".join(lines))
    _, text, _ = tidewise("train", "gbdt", data, "--out", tmp_path / "m", "--json", "--epochs", 60, *ONE)
    assert json.loads(text)["auc"] > 0.99
    np.testing.assert_allclose(
        predicted(tidewise, tmp_path / "m", data), boosted_scores(tmp_path / "m", data), atol=1e-6
    )


def test_a_stopped_training_goes_on_as_if_nothing_happened(tidewise, tmp_path):
    data, launcher = write(tmp_path / "log.csv", clicks(1000)), Group()
    flags = "--epochs", 25, "--set", "feature_share=1", *ONE
    tidewise("train", "gbdt", data, "--out", tmp_path / "whole", *flags)
    launcher.stopping.set()
    with pytest.raises(StoppedError):
        train(Job("gbdt", data, tmp_path / "cut", settings={"feature_share": 1}, threads=1), launcher)
    for rows in ("9,", "22,"):  # the second finds nothing left to learn
        status, _, error = tidewise("train", "gbdt", data, "--out", tmp_path / "cut", "--resume", *flags)
        assert status == 0 and f"after {rows}" in error
        np.testing.assert_allclose(
            *(predicted(tidewise, tmp_path / name, data) for name in ("whole", "cut")), atol=1e-6
        )


def test_a_handful_of_rows_gives_the_base_rate(tidewise, tmp_path):
    data = write(tmp_path / "log.csv", [{"y": number % 4 == 0, "x": number} for number in range(8)])
    assert tidewise("train", "gbdt", data, "--out", tmp_path / "m", "--holdout", 0, *ONE)[0] == 0
    np.testing.assert_allclose(predicted(tidewise, tmp_path / "m", data), 0.25, atol=1e-6)


def test_two_ray_workers_match_one():
    assert "3 passed" in isolated(sys.executable, "-m", "pytest", "--tb=short", "tests/train/models/ray_models.py")
