"""What is inferred from a log does not depend on where in it the evidence lies."""

import json

import numpy as np
import pytest

from tests.train.logs import auc_of, clicks, predicted, write
from tidewise._errors import InputError
from tidewise.contracts.spec import Spec
from tidewise.train.specs.labels import in_order


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr("tidewise.data.stream.log.BLOCK_ROWS", 500)
    monkeypatch.setattr("tidewise.data.stream.sampling.SAMPLE_ROWS", 300)


def inferred(tidewise, data, *flags):
    status, _, error = tidewise("train", "fm", data, "--out", data.parent / "m", "--epochs", 0, *flags)
    assert status == 0, error
    return Spec.load(data.parent / "m" / "spec.json")


def test_a_json_key_that_first_comes_late_is_learned(tidewise, tmp_path):
    rows = [{"click": str(at % 2), "site": f"s{at % 7}"} for at in range(3000)]
    rows[1200:] = [row | {"Seen": "ab"[int(row["click"])]} for row in rows[1200:]]
    (data := tmp_path / "log.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert tidewise("train", "lr", data, "--out", tmp_path / "m", "--epochs", 2)[0] == 0
    assert auc_of(rows[1200:], predicted(tidewise, tmp_path / "m", data)[1200:]) == 1


def test_kinds_bounds_and_classes_come_from_the_whole_log(tidewise, tmp_path):
    random, count = np.random.default_rng(0), 20_000
    rows = [
        {
            "y": int(at == count - 5),
            "late": "" if at < 15_000 else round(random.normal(), 3),
            "rare": round(random.normal(), 3) if 9000 <= at < 9010 else "NA",
            "rising": at + 0.5,
            "tags": f"t{at % 5}" + "|t9" * (at > 2000),
            "code": at % 40 if at < 2000 else f"c{at % 40}",
        }
        for at in range(count)
    ]
    spec = inferred(tidewise, write(tmp_path / "log.csv", rows))
    features = {each.name: each for each in spec.features}
    assert [features[name].kind for name in list(rows[0])[1:]] == ["number", "number", "number", "ids", "id"]
    assert features["rising buckets"].bounds == pytest.approx(np.arange(1, 16) * count / 16, abs=count / 10)
    assert (spec.label.negative, spec.label.positive) == ("0", "1")


def test_a_date_format_is_not_settled_by_days_that_read_both_ways(tidewise, tmp_path):
    def scores(name, spell):
        rows = [row | {"at": spell(1 + at // 600 * 12)} for at, row in enumerate(clicks(1200))]
        assert tidewise("train", "lr", write(tmp_path / name, rows), "--out", tmp_path / "m", "--epochs", 1)[0] == 0
        return predicted(tidewise, tmp_path / "m", tmp_path / name)

    assert (scores("a.csv", "{:02}/01/2026".format) == scores("b.csv", "2026-01-{:02}".format)).all()


@pytest.mark.parametrize("wider", ["a.csv", "c.csv"])
def test_a_column_that_only_some_files_have_is_refused_in_either_order(tidewise, tmp_path, wider):
    (logs := tmp_path / "logs").mkdir()
    write(logs / "b.csv", clicks(50))
    write(logs / wider, [row | {"bid": "x"} for row in clicks(50)])
    status, _, error = tidewise("train", "lr", logs, "--out", tmp_path / "m")
    assert status == 2 and "b.csv has no column 'bid', which other files have" in error


@pytest.mark.parametrize(
    "pair",
    [
        "no_click click",
        "not-clicked Clicked",
        "NoClick Click",
        "impression click",
        "unpaid paid",
        "non-fraud fraud",
        "none buy",
        "N Y",
        "f t",
        "- +",
        "neg pos",
        "2 10",
    ],
)
def test_the_positive_class_of_a_plain_pair(pair):
    negative, positive = pair.split()
    assert (
        in_order([negative, positive], "y", None) == in_order([positive, negative], "y", None) == (negative, positive)
    )


@pytest.mark.parametrize("pair", ["good bad", "F M", "N S", "north south", "1 NA", "<=50K >50K", "no not_sure", "y x"])
def test_any_other_pair_needs_positive(pair):
    with pytest.raises(InputError, match="with --positive"):
        in_order(pair.split(), "label", None)
    assert list(in_order(pair.split(), "y", pair.split()[0])) == pair.split()[::-1]


def test_the_positive_class_is_printed_and_cannot_change_on_resuming(tidewise, tmp_path):
    command = (
        "train",
        "lr",
        write(tmp_path / "log.csv", clicks(200, labels=("no_click", "click"))),
        "--out",
        tmp_path / "m",
    )
    assert "a score is the chance that click is 'click', and not 'no_click'" in tidewise(*command)[2]
    assert "Positive class" in (tmp_path / "m" / "report.html").read_text()
    status, _, error = tidewise(*command, "--resume", "--positive", "no_click")
    assert status == 2 and "another --label or --positive" in error
