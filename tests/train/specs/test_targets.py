"""Which target a log and the flags give, and what is refused."""

import json

import numpy as np
import pytest

from tests.train.logs import funnel, graded, numbers, predicted, write
from tidewise.contracts.spec import Spec

RANDOM = np.random.default_rng(0)


@pytest.fixture
def inferred(tidewise, tmp_path):
    def infer(rows, *flags, model="lr", **dialect):
        data = write(tmp_path / "log.csv", rows, **dialect)
        status, _, error = tidewise("train", model, data, "--out", tmp_path / "m", "--epochs", 0, *flags)
        assert status == 0, error
        return Spec.load(tmp_path / "m" / "spec.json"), error

    return infer


def labelled(values, **columns):
    return [
        {"y": value, "site": f"s{n % 5}"} | {name: own[n % len(own)] for name, own in columns.items()}
        for n, value in enumerate(values)
    ]


def libsvm(path, rows):
    path.write_text("".join(f"{r['grade']} qid:{r['qid']} 1:{r['match']} 2:{r['noise']} # a note\n" for r in rows))
    return path


@pytest.mark.parametrize(
    ("values", "flags", "kind"),
    [
        ([0, 1] * 50, "", "classes"),
        ([1, 5] * 50, "", "classes"),
        ([1, 5] * 50, "--target number", "number"),
        ([1, 2, 3, 4, 4.5, 5] * 50, "", "number"),
        (RANDOM.normal(size=200).round(3), "", "number"),
        (RANDOM.random(200).round(3), "", "rate"),
        ([f"{each}%" for each in RANDOM.integers(30, size=200)], "", "rate"),
        (RANDOM.random(200).round(3), "--target number", "number"),
        ([0] * 990 + [*RANDOM.integers(5, 500, 10)], "", "amount"),
        ([f"${each:,.2f}" for each in RANDOM.lognormal(5, 1.5, 300)], "", "amount"),
        ([f"{each} ms" for each in RANDOM.integers(100, 200, 300)], "", "number"),
    ],
)
def test_the_kind_is_inferred_unless_a_flag_says(inferred, values, flags, kind):
    spec, said = inferred(labelled(values), *flags.split())
    assert spec.label.kind == kind and "Target: y" in said and spec.version == 1 + (kind != "classes")


@pytest.mark.parametrize(
    ("grades", "column", "flags", "kind"),
    [
        ([0, 1, 2], "qid", "", "rank"),
        ([0, 1, 2], "Query_ID", "", "rank"),
        ([0, 1, 2], "Search ID", "", "rank"),
        ([0, 1, 2], "qid", "--target number", "number"),
        ([0, 1, 2], "page", "", "number"),
        ([0, 1.5, 2], "qid", "", "number"),
        ([0, 1], "qid", "", "classes"),
        ([0, 1], "qid", "--target rank", "rank"),
        (["no", "yes"], "page", "--query page", "rank"),
        ([-1, 1], "page", "--query page", "rank"),
    ],
)
def test_grades_within_queries_are_ranked(inferred, grades, column, flags, kind):
    spec, _ = inferred(labelled(grades * 60, **{column: [f"q{n}" for n in range(7)]}), *flags.split())
    assert spec.label.kind == kind and (column.casefold() in spec.columns) == (kind != "rank")
    assert spec.query == (column if kind == "rank" else None)


def test_numbered_users_and_items_are_only_ids(inferred):
    spec, _ = inferred(labelled([1, 2, 3] * 70, user=range(40), Item=range(31)))
    assert [(each.name, each.kind) for each in spec.features[1:3]] == [("user", "id"), ("Item", "id")]
    assert not spec.sources("number", "buckets")


def test_decimal_commas_give_the_same_label_and_weights(tidewise, tmp_path):
    rows = [row | {"price": n % 3, "w": 1.125 + n % 2} for n, row in enumerate(numbers("number", 300)[0])]
    commas = [{name: str(cell).replace(".", ",") for name, cell in row.items()} for row in rows]
    for name, own, delimiter in (("a", rows, ","), ("b", commas, ";")):
        data = write(tmp_path / f"{name}.csv", own, delimiter=delimiter)
        assert tidewise("train", "lr", data, "--out", tmp_path / name, "--weight", "W", "--epochs", 2)[0] == 0
    assert (predicted(tidewise, tmp_path / "a", data) == predicted(tidewise, tmp_path / "b", data)).all()


def test_a_libsvm_file_is_ranked_by_its_qids_and_scored_without_them(tidewise, tmp_path):
    data = libsvm(tmp_path / "log.txt", graded())
    status, text, said = tidewise("train", "gbdt", data, "--out", tmp_path / "m", "--json")
    assert status == 0 and "within each qid" in said and json.loads(text)["ndcg_at_10"] > 0.95
    (tmp_path / "new.txt").write_text("1:0.1 2:0.5\n1:0.9 2:0.5\n")
    low, high = predicted(tidewise, tmp_path / "m", tmp_path / "new.txt")
    assert low < high
    data.write_text(data.read_text() + "1 1:0.5 2:0.5\n")
    status, _, error = tidewise("train", "gbdt", data, "--out", tmp_path / "n", "--query", "qid")
    assert status == 2 and f"line {len(graded()) + 1}" in error and "needs a qid:" in error


def test_a_column_named_weight_is_never_taken_silently(inferred, tidewise, tmp_path):
    rows = labelled([0, 1] * 50, Weight=[0.5, 1, 2])
    status, _, error = tidewise("train", "lr", write(tmp_path / "log.csv", rows), "--out", tmp_path / "m")
    assert status == 2 and "--weight Weight" in error and "--weight none" in error
    spec, said = inferred(rows, "--weight", "weight")
    assert spec.columns == ["site"] and spec.weight.column == "Weight" and "weighted by Weight" in said
    for own, flags in ((rows, ["--weight", "none"]), (labelled([0, 1] * 50, weight=["light", "heavy"]), [])):
        spec, said = inferred(own, *flags)
        assert "weight" in spec.columns and not spec.weight and "weight is a feature" in said
    for name in ("sample_weight", "Sample Weight", "sampleWeight"):
        assert inferred(labelled([0, 1] * 50, **{name: [1, 3]}))[0].weight.mean == 2


def test_vowpal_wabbits_importance_is_the_weight(tidewise, tmp_path):
    (data := tmp_path / "log.vw").write_text("1 3 |a x\n-1 |a x\n" * 300)
    assert tidewise("train", "lr", data, "--out", tmp_path / "m")[0] == 0
    assert predicted(tidewise, tmp_path / "m", data)[0] == pytest.approx(0.75, abs=0.04)


def test_several_labels_and_a_weight_by_position(tidewise, tmp_path):
    rows, data, new = funnel(300)[0], tmp_path / "log.tsv", tmp_path / "new.tsv"
    data.write_text("".join("{click}\t{bought}\t{site}\t2\t{ad}\n".format(**row) for row in rows))
    new.write_text("".join("{site}\t{ad}\n".format(**row) for row in rows))
    flags = "--out", tmp_path / "m", "--label", "1,2", "--weight", 4, "--epochs", 1
    assert tidewise("train", "lr", data, *flags)[0] == 0 == tidewise("train", "lr", data, *flags, "--resume")[0]
    assert (predicted(tidewise, tmp_path / "m", new) == predicted(tidewise, tmp_path / "m", data)).all()


BINARY, STARS = labelled([0, 1] * 100, z=[0, 0, 1], w=[1, 2]), labelled([1, 2, 3] * 70, z=[0, 1])


@pytest.mark.parametrize(
    ("model", "rows", "flags", "words"),
    [
        ("lr", labelled([0, 1] * 100 + [2]), "", "line 202|--target number"),
        ("lr", labelled(["a", "b", "c"] * 50), "--positive a", "one of two labels"),
        ("lr", labelled([1, 2, 3] * 70 + [""]), "", "line 212|expected a number"),
        ("lr", labelled([1, 2, 3] * 70 + ["five"]), "", "line 212|expected a number"),
        ("lr", labelled([1, 2, 3] * 70 + ["inf"]), "", "line 212|finite"),
        ("lr", labelled([3.5] * 50), "--target number", "in every row"),
        ("lr", labelled(["no", "yes"] * 50), "--target number", "does not hold numbers"),
        ("lr", STARS, "--target rate", "from 1 to 3|--target number"),
        ("lr", STARS, "--target ordinal", "expected one of classes"),
        ("lr", STARS, "--target rank", "--query"),
        ("lr", STARS, "--query site --target number", "--query is for"),
        ("lr", labelled([0, 1, 2] * 70 + [0.5], z=[0, 1]), "--query z", "line 212|whole grade"),
        ("lr", labelled([0, 1, 2] * 70, z=[1, 2, ""]), "--query z", "needs a query"),
        ("lr", labelled([0, 1, 2] * 3400, z=[1]), "--query z", "limit of 10,000 rows"),
        ("lr", STARS, "--negative-rate 0.1", "two classes"),
        ("lr", BINARY, "--negative-rate 0", "above 0"),
        ("lr", BINARY, "--negative-rate nan", "above 0"),
        ("lr", BINARY, "--weight site", "does not hold rows' weights"),
        ("lr", BINARY, "--weight y", "cannot also be"),
        ("lr", labelled([0, 1] * 100, w=[1] * 199 + [-1]), "--weight w", "line 201|from 0 up"),
        ("lr", labelled([0, 1] * 100, w=[1] * 199 + [""]), "--weight w", "line 201|from 0 up"),
        ("lr", BINARY, "--label y,y", "cannot also be"),
        ("lr", BINARY, "--label y,z --query site", "one label"),
        ("lr", BINARY, "--label y,z --target classes,number,rate", "each of the 2 labels"),
        ("fm", BINARY, "--label y,z --set dim=2", "needs more"),
        ("svm", STARS, "", "svm learns two classes"),
        ("gbdt", BINARY, "--label y,z", "use mmoe"),
        ("esmm", BINARY, "", "--label click,converted"),
        ("esmm", BINARY, "--label y,z", "cannot be positive where y is not"),
        ("examples/own_model.py:Gated", BINARY, "--label y,z", "2 outputs"),
        ("dssm", BINARY, "--user site --item z --target number", "not for dssm"),
        ("pagerank", BINARY, "--weight w", "leave out --weight"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_remedy(tidewise, tmp_path, model, rows, flags, words):
    data = write(tmp_path / "log.csv", rows)
    status, _, error = tidewise("train", model, data, "--out", tmp_path / "m", *flags.split())
    assert status == 2 and all(each in error for each in words.split("|")), error
    assert not (tmp_path / "m" / "manifest.json").exists()


@pytest.mark.parametrize("flags", ["--target number", "--weight z", "--negative-rate 0.5", "--label y,z", "--query z"])
def test_a_checkpoint_and_a_spec_keep_their_targets(tidewise, tmp_path, flags):
    command = "train", "lr", write(tmp_path / "log.csv", BINARY), "--out", tmp_path / "m", "--epochs", 1
    assert tidewise(*command)[0] == 0
    for how in (["--resume"], ["--spec", tmp_path / "m" / "spec.json"]):
        status, _, error = tidewise(*command, *how, *flags.split())
        assert status == 2 and flags.split()[0] in error
