"""Logs with no header, with columns in their folders' names, and in other programs' formats."""

import json

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.train.logs import auc_of, clicks, predicted, write
from tidewise.contracts.spec import Spec

ROWS = [{name: cell or "0" for name, cell in row.items()} for row in clicks(600)]
NAMES = ",".join(ROWS[0])


def trained(tidewise, data, *flags, model="lr"):
    out = data.with_name(f"{data.name}.model")
    status, _, error = tidewise("train", model, data, "--out", out, "--epochs", 30 if model == "gbdt" else 3, *flags)
    assert status == 0, error
    return out


def scores(tidewise, data, *flags, model="lr"):
    return predicted(tidewise, trained(tidewise, data, *flags, model=model), data)


def bare(path, separator, rows=ROWS, first=0):
    path.write_text("".join(separator.join(list(row.values())[first:]) + "\n" for row in rows))
    return path


def kinds(model):
    return {each.name: each.kind for each in Spec.load(model / "spec.json").features if each.kind != "constant"}


@pytest.fixture
def clean(tidewise, tmp_path):
    return scores(tidewise, write(tmp_path / "clean.csv", ROWS))


@pytest.mark.parametrize("separator", [",", "\t", "::", " ", "\x01"])
def test_named_columns_give_the_clean_files_model_and_predict_remembers_them(tidewise, tmp_path, clean, separator):
    model = trained(tidewise, data := bare(tmp_path / "log", separator), "--columns", NAMES)
    unlabelled = bare(tmp_path / "new", separator, first=1)
    for each in (data, unlabelled, tmp_path / "clean.csv"):
        assert (predicted(tidewise, model, each) == clean).all()
    assert predicted(tidewise, model, bare(tmp_path / "one", separator, ROWS[:1])) == pytest.approx(clean[:1])
    assert (predicted(tidewise, tmp_path / "clean.csv.model", data, "--columns", NAMES) == clean).all()


@pytest.mark.parametrize("model", ["lr", "gbdt"])
def test_the_label_by_position_loses_no_row(tidewise, tmp_path, model):
    data = bare(tmp_path / "log.tsv", "\t")
    status, _, error = tidewise("train", model, data, "--out", tmp_path / "m")
    assert status == 2 and "seems to have no header" in error and "--label 1" in error
    found = scores(tidewise, data, "--label", 1, "--validation", data, model=model)
    assert len(found) == len(ROWS) and auc_of(ROWS, found) > 0.65
    assert (predicted(tidewise, tmp_path / "log.tsv.model", bare(tmp_path / "new", "\t", first=1)) == found).all()


@pytest.mark.parametrize("flags", [("--label", 1), ("--columns", NAMES)])
def test_a_header_that_is_there_is_no_row_and_a_run_resumes(tidewise, tmp_path, clean, flags):
    data = write(tmp_path / "log.csv", ROWS)
    assert (scores(tidewise, data, *flags) == clean).all()
    trained(tidewise, data, *flags, "--resume")


def test_new_rows_with_no_header_are_read_as_the_checkpoints_were(tidewise, tmp_path):
    model = trained(tidewise, data := bare(tmp_path / "log", "\t", ROWS[:400]), "--label", 1)
    error = tidewise("train", "lr", bare(data, "\t"), "--out", model, "--resume")[2]
    assert "Learning the 200 rows" in error


def test_a_cell_that_spells_a_labels_name_is_no_header(tidewise, tmp_path):
    rows = [row | {"click": "click" if row["click"] == "1" else "view"} for row in ROWS]
    status, _, error = tidewise("train", "lr", bare(tmp_path / "log", ",", rows), "--out", tmp_path / "m")
    assert status == 2 and "seems to have no header" in error


@pytest.mark.parametrize(("names", "message"), [("a,b", "has 6 column(s) and no header, and 2"), ("a,,a", "different")])
def test_names_that_do_not_fit_are_refused(tidewise, tmp_path, names, message):
    status, _, error = tidewise("train", "lr", bare(tmp_path / "log", ","), "--out", tmp_path / "m", "--columns", names)
    assert status == 2 and message in error


def test_spaces_may_separate_a_header_too(tidewise, tmp_path, clean):
    assert (scores(tidewise, write(tmp_path / "log.inter", ROWS, delimiter=" ")) == clean).all()


@pytest.mark.parametrize("kind", ["csv", "parquet", "json"])
def test_a_partitioned_folder_keeps_the_columns_in_its_names(tidewise, tmp_path, kind):
    rows = [row | {"slot": {"a": "a/b =%", "b": None}[row["slot"]]} for row in ROWS]
    table, folder = pa.Table.from_pylist(rows), tmp_path / "lr=0.1" / "logs"
    folder.parent.mkdir()
    written = "parquet" if kind == "json" else kind
    duckdb.from_arrow(table).query("t", f"copy t to '{folder}' (format {written}, partition_by (click, slot))")
    for file in sorted(folder.rglob("*.parquet")) if kind == "json" else ():
        file.write_text("\n".join(map(json.dumps, parquet.ParquetFile(file).read().to_pylist())))
    model = trained(tidewise, folder)
    assert set(kinds(model)) == {"site", "device", "slot", "tags", "price", "price buckets"}
    expected = predicted(tidewise, model, folder)
    whole = predicted(tidewise, model, write(tmp_path / "whole.csv", rows))
    assert np.sort(expected) == pytest.approx(np.sort(whole), abs=1e-6) and auc_of(rows, whole) > 0.65
    one = min((folder / "click=0").iterdir())
    assert (found := predicted(tidewise, model, one)) == pytest.approx(expected[: len(found)], abs=1e-6)


@pytest.mark.parametrize("name", ["log.jsonl", "log.parquet"])
def test_nested_values_are_columns(tidewise, tmp_path, name):
    renamed = {"site": "ad.site", "slot": "ad.place.slot", "tags": "tags.id"}
    order = "click", "site", "slot", "tags"
    expected = scores(
        tidewise, write(tmp_path / "flat.csv", [{renamed.get(n, n): row[n] for n in order} for row in ROWS])
    )
    nested = [
        {
            "click": row["click"],
            "ad": {"site": row["site"], "place": {"slot": row["slot"]}},
            "tags": [{"id": tag} for tag in row["tags"].split("|")],
        }
        for row in ROWS
    ]
    if name.endswith("parquet"):
        parquet.write_table(pa.Table.from_pylist(nested), tmp_path / name)
    else:
        (tmp_path / name).write_text("\n".join(map(json.dumps, nested)))
    assert (scores(tidewise, tmp_path / name) == expected).all()
    (tmp_path / "null.jsonl").write_text('{"ad": null, "tags": []}\n')
    assert len(predicted(tidewise, tmp_path / f"{name}.model", tmp_path / "null.jsonl")) == 1


def test_vowpal_wabbits_namespaces_give_the_clean_files_model(tidewise, tmp_path):
    rows = [{"label": row["click"], "s": row["site"], "t": row["tags"], "t.price": row["price"]} for row in ROWS]
    lines = [
        f"{2 * int(row['label']) - 1} 'row|s {row['s']} |t {row['t'].replace('|', ' ')} price:{row['t.price']}"
        for row in rows
    ]
    (data := tmp_path / "log.vw").write_text("\n".join(lines))
    assert (scores(tidewise, data) == scores(tidewise, write(tmp_path / "log.csv", rows))).all()
    data.write_text("|s s1 |t t2 price:3\n|s s1 |t price:cheap\n")
    status, _, error = tidewise("predict", tmp_path / "log.vw.model", data, "--out", tmp_path / "s.csv")
    assert status == 2 and "line 2: expected NAME:NUMBER, and found 'price:cheap'" in error


def test_a_bag_of_counted_words_is_one_feature(tidewise, tmp_path):
    words = np.random.default_rng(0).integers(200, size=(600, 3)) // 2 * 2 + np.arange(600)[:, None] % 2
    lines = [f"{at % 2} |text " + " ".join(f"w{word}:2" for word in own) for at, own in enumerate(words)]
    (data := tmp_path / "log.vw").write_text("\n".join(lines))
    found = scores(tidewise, data)
    assert kinds(tmp_path / "log.vw.model") == {"text.*": "weighted"} and found[1::2].min() > found[::2].max()


@pytest.mark.parametrize("model", ["fm", "gbdt"])
def test_libffms_fields_are_columns_and_its_values_are_weights(tidewise, tmp_path, model):
    values = np.random.default_rng(0).normal(size=900).round(3)
    lines = [
        f"{int(value > 0)} 0:{at % 7}:1 1:20:1 1:{21 + at % 3}:1.0 2:30:{value}" for at, value in enumerate(values)
    ]
    (data := tmp_path / "log.ffm").write_text("\n".join(lines))
    found = scores(tidewise, data, model=model)
    assert kinds(tmp_path / "log.ffm.model") == {"field_0": "id", "field_1": "ids", "field_2": "weighted"}
    assert auc_of([{"click": line[0]} for line in lines], found) > 0.97
