"""Logs as users have them, and what is wrong with some."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.train.logs import auc_of, clicks, predicted, write
from tidewise.contracts.spec import Spec

ROWS = [row | {"when": f"2026-01-{1 + at % 28:02} {at % 24:02}:30:00"} for at, row in enumerate(clicks(500))]


def typed(row):
    price, tags = float(row["price"]) if row["price"] else None, row["tags"].split("|") if row["tags"] else None
    return row | {"click": int(row["click"]), "device": float(row["device"]), "price": price, "tags": tags}


def as_parquet(path):
    table = pa.Table.from_pylist([typed(row) for row in ROWS])
    kinds = {"price": pa.float32(), "when": pa.timestamp("ms"), "site": pa.dictionary(pa.int32(), pa.string())}
    columns = {name: table[name].cast(kinds.get(name, table[name].type)) for name in table.column_names}
    parquet.write_table(pa.table(columns), path, row_group_size=77)


def as_spreadsheet(path):
    rows = [row | {"price": row["price"].replace(".", ",")} for row in ROWS]
    rows = [row | {"when": f"{row['when'][8:10]}/01/2026 {row['when'][11:16]}"} for row in rows]
    write(path, [{f" {name.upper()}": cell for name, cell in row.items()} for row in rows], delimiter=";", quoting=1)
    path.write_bytes(b"\xef\xbb\xbfClicks;;\r\n\r\n" + path.read_bytes().replace(b"\n", b"\r\n;;\r\n"))


FORMS = {
    "log.parquet": as_parquet,
    "log.jsonl": lambda path: path.write_text("\n".join(json.dumps(typed(row)) for row in ROWS)),
    "log.tsv.gz": lambda path: path.write_bytes(gzip.compress(write(path, ROWS, delimiter="\t").read_bytes())),
    "sheet.csv": as_spreadsheet,
}


def scores_from(tidewise, data, out, *flags):
    status, _, error = tidewise("train", "lr", data, "--out", out, *flags)
    assert status == 0, error
    return predicted(tidewise, out, data)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_model_and_scores(tidewise, tmp_path, name):
    clean = scores_from(tidewise, write(tmp_path / "log.csv", ROWS), tmp_path / "clean", "--epochs", 2)
    FORMS[name](tmp_path / name)
    assert (scores_from(tidewise, tmp_path / name, tmp_path / "other", "--epochs", 2) == clean).all()
    assert (predicted(tidewise, tmp_path / "clean", tmp_path / name) == clean).all()


def test_the_inferred_spec_can_be_edited_to_add_a_cross(tidewise, tmp_path):
    rows = [{"id": at, **row} for at, row in enumerate(clicks(3000))]
    data, spec = write(tmp_path / "log.csv", rows), tmp_path / "m" / "spec.json"
    assert tidewise("train", "lr", data, "--out", tmp_path / "m", "--epochs", 0)[0] == 0
    assert [each.kind for each in Spec.load(spec).features] == [
        "id",
        "id",
        "id",
        "ids",
        "number",
        "buckets",
        "constant",
    ]
    edited = json.loads(spec.read_text())
    edited["features"].append({"name": "fit", "kind": "cross", "of": ["device", "slot"]})
    spec.write_text(text := json.dumps(edited))
    assert auc_of(rows, scores_from(tidewise, data, tmp_path / "m", "--spec", spec)) > 0.85 and spec.read_text() == text


def test_columns_are_told_apart(tidewise, tmp_path):
    random = np.random.default_rng(0)
    columns = {
        "y": random.integers(2, size=3000),
        "age": random.normal(40, 12, 3000).astype(int),
        "advert": random.permutation(5000)[random.zipf(1.3, 3000) % 40],
        "userId": random.integers(10**9, size=3000),
        "seen_at": random.integers(1_700_000_000_000, 1_800_000_000_000, 3000),
        "query": [f"red shoes size {size}" for size in random.integers(500, size=3000)],
        "city": random.choice(["New York", "San Jose"], 3000),
        "history": [f"{one} {two}" for one, two in random.integers(99, size=(3000, 2))],
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    tidewise("train", "fm", write(tmp_path / "log.csv", rows), "--out", tmp_path / "m", "--epochs", 0)
    kinds = " ".join(each.kind for each in Spec.load(tmp_path / "m" / "spec.json").features)
    assert kinds == "id number buckets id id time time text id ids"


@pytest.mark.parametrize("labels", [("-1", "+1"), ("9", "10"), ("False", "TRUE"), ("no_click", "click")])
def test_a_plain_pair_of_labels_gives_the_scores_of_0_and_1(tidewise, tmp_path, labels):
    plain = scores_from(tidewise, write(tmp_path / "plain.csv", clicks(400)), tmp_path / "plain")
    data = write(tmp_path / "log.csv", clicks(400, labels=labels))
    assert (scores_from(tidewise, data, tmp_path / "m") == plain).all()
    assert scores_from(tidewise, data, tmp_path / "m", f"--positive={labels[0]}") == pytest.approx(1 - plain, abs=1e-5)


@pytest.mark.parametrize("base", [0, 1])
def test_libsvm_with_qid_comments_and_an_unseen_index(tidewise, tmp_path, base):
    lines = [f"{'+1' if at % 2 else '-1'} qid:{at // 9} {base + at % 2}:1 7:.5e1 # row:{at}, fine" for at in range(300)]
    (tmp_path / "train").write_text("# made by a test\n" + "\n".join(lines))
    (tmp_path / "test").write_text(f"1 {base + 1}:1\n1 {base + 1}:1.0 99999:3 {base}:0\n{base}:1\n-1\n")
    assert tidewise("train", "lr", tmp_path / "train", "--out", tmp_path / "m")[0] == 0
    known, unseen, other, empty = predicted(tidewise, tmp_path / "m", tmp_path / "test")
    assert known == unseen > 0.8 > empty > 0.2 > other
    (tmp_path / "test").write_text("1 1:1\n\n1 1:1\n1 2:x\n")
    status, _, error = tidewise("predict", tmp_path / "m", tmp_path / "test", "--out", tmp_path / "s.csv")
    assert status == 2 and "test, line 4: expected INDEX:VALUE, and found '2:x'" in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"2,s1,1,a,,1.5,", "line 302: click is '2'; expected one of two labels"),
        (b",s1,1,a,,1.5,", "line 302: click is empty"),
        (b"1,s1,1,a,,cheap,", "line 302: price is 'cheap'; expected a number"),
        (b"1,s1,1,a,,1e39,", "line 302: price is '1e39'"),
        (b"1,s1,1,a,,1.5,soon", "line 302: when is 'soon'; expected a time"),
        (b"1,s1,1,a,,1.5,46023", "line 302: when is '46023'; expected a time"),
        (b"1,s1", "line 302 has 2 cell(s) and the header has 7"),
        (b"1,s1,1,a,,1.5,,more", "line 302 has 8 cell(s)"),
        (b'1,"s1,1,a,,1.5,', "line 302 has a quote that is not closed"),
        (b"1,caf\xe9,1,a,,1.5,", "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_and_the_earlier_model_is_kept(tidewise, tmp_path, line, message):
    data = write(tmp_path / "log.csv", ROWS)
    before, good = scores_from(tidewise, data, tmp_path / "m"), data.read_bytes().split(b"\n")
    (tmp_path / "bad.csv").write_bytes(b"\n".join([*good[:301], line, *good[301:]]))
    status, _, error = tidewise("train", "lr", tmp_path / "bad.csv", "--out", tmp_path / "m")
    assert status == 2 and message in error and "bad.csv" in error
    assert (predicted(tidewise, tmp_path / "m", data) == before).all()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "has no rows"),
        ("click,a\n", [], "has no rows"),
        ("click,a\n1,x\n1,y\n", [], "is '1' in every row"),
        ("won,a\n1,x\n0,y\n", [], "choose one with --label, from 'won', 'a'"),
        ("click\n1\n0\n", [], "no column to learn from"),
        ("click,a,A\n1,x,x\n0,y,y\n", [], "more than one column 'a'"),
        ("click,a\n1,x\n0,y\n", ["--positive", "7"], "the labels are 0 and 1"),
        (
            "click,a\nred,x\nblue,y\n",
            [],
            "is 'blue' or 'red'; name the one whose chance is to be scored with --positive",
        ),
        ("click,a\n1,x\n0,y\n", ["--label", "a", "--label", "click"], "--label is given 2 times"),
        ("click,a\n1,x\n0,y\n", ["--set", "depth=3"], "the settings are lr, l2"),
        ("click,a\n1,x\n0,y\n", ["--mode", "eventual"], "expected sync or stale or async"),
        ("click,at\n1,01/02/2026\n0,03/02/2026\n", [], "day or month could come first"),
        pytest.param(
            "y,n\n" + "".join(f'{n % 2},"1,{n}"\n' for n in range(200, 260)), [], "decimals or thousands", id="n"
        ),
    ],
)
def test_what_cannot_be_learned_is_refused(tidewise, tmp_path, text, flags, message):
    (tmp_path / "log.csv").write_text(text)
    status, _, error = tidewise("train", "lr", tmp_path / "log.csv", "--out", tmp_path / "m", *flags)
    assert status == 2 and message in error


def test_predict_keeps_the_order_of_a_folder_and_refuses_what_it_cannot_score(tidewise, tmp_path):
    scores = scores_from(tidewise, data := write(tmp_path / "log.csv", ROWS), tmp_path / "m")
    (tmp_path / "parts").mkdir()
    for part, rows in enumerate((ROWS[:99:-1], ROWS[99::-1])):
        write(tmp_path / "parts" / f"{part}.csv", [dict(list(row.items())[:0:-1]) for row in rows])
    (tmp_path / "parts" / "_SUCCESS").write_text("done")
    np.testing.assert_allclose(predicted(tidewise, tmp_path / "m", tmp_path / "parts"), scores[::-1], atol=1e-6)
    assert "is an input" in tidewise("predict", tmp_path / "m", data, "--out", data)[2]
    status, _, error = tidewise("predict", tmp_path / "m", write(data, [{"site": "s1"}]), "--out", tmp_path / "s.csv")
    assert status == 2 and "has no column 'device'" in error and not (tmp_path / "s.csv").exists()
