"""Columns that are easily taken for IDs, and what the report says of a log's columns."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.train.logs import auc_of, clicks, predicted, write
from tidewise.contracts.spec import Spec

ROWS = clicks(800)


def learned(tidewise, data, model="lr"):
    """Its scores, its spec's features by name, and what was said."""
    out = data.with_name(f"{data.name}.model")
    status, _, error = tidewise("train", model, data, "--out", out, "--epochs", 20 if model == "gbdt" else 3)
    assert status == 0, error
    return predicted(tidewise, out, data), {each.name: each for each in Spec.load(out / "spec.json").features}, error


@pytest.fixture
def clean(tidewise, tmp_path):
    return learned(tidewise, write(tmp_path / "clean.csv", ROWS))[0]


@pytest.mark.parametrize(
    "spell",
    [
        lambda price: f"{100 * price:.0f}%",
        lambda price: f"{price} USD",
        lambda price: f"{price}kg" if price > 1 else f"{1000 * price:.0f} g",
    ],
)
def test_numbers_with_a_unit_give_the_clean_files_model(tidewise, tmp_path, clean, spell):
    rows = [row | {"price": row["price"] and spell(float(row["price"]))} for row in ROWS]
    assert (learned(tidewise, write(tmp_path / "log.csv", rows))[0] == clean).all()


def test_units_that_cannot_be_compared_are_refused(tidewise, tmp_path):
    rows = [row | {"price": f"{row['price'] or 1} {'USD' if at % 2 else 'EUR'}"} for at, row in enumerate(ROWS)]
    status, _, error = tidewise("train", "lr", write(tmp_path / "log.csv", rows), "--out", tmp_path / "m")
    assert status == 2 and "'price' holds numbers in EUR and USD" in error and "--spec" in error


def test_words_among_numbers_are_missing_and_counted(tidewise, tmp_path, clean):
    rows = [row | {"price": row["price"] or ("unknown" if at % 2 else "#DIV/0!")} for at, row in enumerate(ROWS)]
    scores, _, said = learned(tidewise, write(tmp_path / "log.csv", rows))
    assert (scores == clean).all() and "'#DIV/0!' in 37, 'unknown' in 36 of 800 filled cells" in said


@pytest.mark.parametrize("model", ["lr", "gbdt"])
def test_infinity_is_a_value_of_its_own(tidewise, tmp_path, model):
    ratios = np.random.default_rng(0).random(900).round(3)
    cells = [
        ("inf", "1") if at % 10 == 0 else ("", "0") if at % 10 == 1 else (r, str(int(r < 0.5)))
        for at, r in enumerate(ratios)
    ]
    rows = [{"ratio": ratio, "click": click} for ratio, click in cells]
    scores, features, said = learned(tidewise, write(tmp_path / "log.csv", rows), model)
    assert features["ratio"].kind == "number" and auc_of(rows, scores) > 0.98 and "infinite in 90 of 810" in said


@pytest.mark.parametrize("separator", ["^", "\x02", ";"])
def test_any_list_separator_gives_the_clean_files_model(tidewise, tmp_path, clean, separator):
    rows = [row | {"tags": row["tags"].replace("|", separator)} for row in ROWS]
    assert (learned(tidewise, write(tmp_path / "log.csv", rows))[0] == clean).all()


def test_a_rare_separator_needs_lists_of_many_lengths(tidewise, tmp_path):
    rows = [
        row | {"seen": "#".join(map(str, range(at % 5 + 1))), "pair": f"{at % 3}#{at % 7}"}
        for at, row in enumerate(ROWS)
    ]
    features = learned(tidewise, write(tmp_path / "log.csv", rows))[1]
    assert (features["seen"].kind, features["pair"].kind) == ("ids", "id")


@pytest.mark.parametrize(("model", "size"), [("lr", 4), ("lr", 128), ("gbdt", 4)])
def test_vectors_are_dense_features_in_every_format(tidewise, tmp_path, model, size):
    vectors = np.random.default_rng(0).normal(3, 0.05, (1500, size)).astype(np.float32)
    labels = (vectors[:, 0] > vectors[:, 3]).astype(int).tolist()
    cells = [None if at == 7 else vector.tolist() for at, vector in enumerate(vectors)]
    table = pa.table({"click": labels, "look": pa.array(cells, pa.list_(pa.float32()))})
    parquet.write_table(table, data := tmp_path / "log.parquet")
    scores, features, _ = learned(tidewise, data, model)
    rows = [{"click": str(label), "look": cell} for label, cell in zip(labels, cells, strict=True)]
    assert features["look"].size == size and auc_of(rows, scores) > 0.95
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for other in (tmp_path / "log.jsonl", write(tmp_path / "log.csv", rows)):
        assert predicted(tidewise, tmp_path / "log.parquet.model", other) == pytest.approx(scores, abs=1e-6)
    short = write(tmp_path / "short.csv", [rows[0], {"click": "1", "look": "[1.5, 2]"}])
    status, _, error = tidewise("predict", tmp_path / "log.parquet.model", short, "--out", tmp_path / "s.csv")
    assert status == 2 and f"line 3: look is '[1.5, 2]'; expected {size} numbers" in error


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "Unnamed: 0.1", "__index_level_0__"])
def test_a_frames_index_is_no_feature_even_if_it_repeats(tidewise, tmp_path, clean, name):
    rows = [{name: at % 500, **row} for at, row in enumerate(ROWS)]
    assert (learned(tidewise, write(tmp_path / "log.csv", rows))[0] == clean).all()


def test_a_time_that_ends_in_utc_is_a_time(tidewise, tmp_path):
    def scores(zone):
        rows = [row | {"shown": f"2026-01-{1 + at % 28:02} {at % 24:02}:30:00.5{zone}"} for at, row in enumerate(ROWS)]
        return learned(tidewise, write(tmp_path / "log.csv", rows))[0]

    assert (scores(" UTC") == scores("")).all()


@pytest.mark.parametrize(
    "cell",
    [
        lambda at, clicked: f"{at % 97 + 0.5 if clicked else 0}",
        lambda at, clicked: f"2026-01-01 10:{at % 3:02}:00" if clicked else "",
        lambda at, clicked: f"order-{at}" if clicked else "",
        lambda at, clicked: "paid" if clicked != (at % 200 == 0) else "open",
    ],
)
def test_a_column_that_gives_away_the_label_is_pointed_out(tidewise, tmp_path, cell):
    rows = [row | {"after": cell(at, row["click"] == "1"), "noise": f"u{at}"} for at, row in enumerate(ROWS)]
    said = learned(tidewise, write(tmp_path / "log.csv", rows))[2]
    assert said.count("gives away") == 1 and "after all but gives away the label click" in said
    assert "after all but gives away" in (tmp_path / "log.csv.model" / "report.html").read_text()
