"""A study's file, and widening its ranges. The objective is `echo`."""

import json
import random
import re
import shutil
from pathlib import Path
from threading import Event

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.storages.journal import JournalFileBackend, JournalStorage

from tidewise._errors import InputError
from tidewise.train.tuning.programs import Command, Options
from tidewise.train.tuning.ranges import covers, distribution, holds
from tidewise.train.tuning.search import Search

JOURNAL, COMMAND = Path("s/study.jsonl"), ("echo", "{y} {x}")


@pytest.fixture
def tune(tidewise, tmp_path, monkeypatch):
    """Run a study to so many trials. Returns its result, or its status and error."""
    monkeypatch.chdir(tmp_path)

    def run(trials, *varied):
        flags = [word for each in varied or ("x=1.0..2.0", "y=a/b") for word in ("--vary", each)]
        status, text, error = tidewise("tune", "--out", "s", "--trials", trials, "--json", *flags, "--", *COMMAND)
        return (status, error) if status else json.loads(text)

    return run


def as_optuna_reads_it():
    return optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(JOURNAL))))


def test_a_journal_that_is_cut_anywhere_goes_on(tune):
    tune(2)
    whole, last = JOURNAL.read_bytes(), JOURNAL.read_bytes().rindex(b"\n", 0, -1) + 1
    for size in [0, 4, last, last + 9, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 8)]:
        shutil.rmtree("s")
        JOURNAL.parent.mkdir()
        JOURNAL.write_bytes(whole[:size])
        assert tune(3)["trials"] == 3 == sum(each.value is not None for each in as_optuna_reads_it().trials), size


@pytest.mark.parametrize("end", [b'{"op_code":4,"wor', b'{"op_code":4,"wor\n', b"\0" * 99, b"\xff\xfe", b"[]\n"])
@pytest.mark.parametrize("later", [0, 2])
def test_a_torn_end_loses_no_trial_even_after_optunas_own_backend_has_written_past_it(tune, end, later):
    before, whole = tune(2), JOURNAL.read_bytes()
    JOURNAL.write_bytes(whole + end + b"".join(whole.splitlines(keepends=True)[:later]))
    assert tune(2) == before and JOURNAL.read_bytes() == whole


def test_a_line_torn_by_one_worker_does_not_stop_another(tune):
    search = Search(Command(COMMAND, Options({"x": "1..2", "y": "a/b"}, {})), Path("s"))

    def tear():
        with JOURNAL.open("ab") as file:
            file.write(b'{"op_code":6,')

    search.run(3, Event(), tear)
    assert len(search.study.finished()) == 3


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (b'{"op_code":5,', b'{"op_code":5', "line 6, is damaged"),
        (b"\n", b"\r", "line 1, is damaged"),
        (b'"param_name"', b'"name"', "a record that Optuna cannot read"),
        (b'"version":2', b'"version":3', "upgrade Tidewise"),
        (b'"tidewise"', b'"mine"', "would be lost"),
    ],
)
def test_a_journal_that_is_damaged_within_or_is_anothers_is_refused_and_left(tune, old, new, why):
    tune(2)
    JOURNAL.write_bytes(changed := JOURNAL.read_bytes().replace(old, new))
    status, error = tune(3)
    assert status == 2 and why in error and JOURNAL.read_bytes() == changed


@pytest.mark.parametrize("other", [b"null", b'"text"'])
def test_a_number_that_was_edited_into_something_else_gives_a_message_or_does_no_harm(tune, other):
    tune(1)
    whole = JOURNAL.read_bytes()
    for number in re.finditer(rb"(?<=[^\\]\":)-?\d[\d.e-]*|(?<=\[)\d[\d.e-]*", whole):
        shutil.rmtree("s")
        JOURNAL.parent.mkdir()
        JOURNAL.write_bytes(whole[: number.start()] + other + whole[number.end() :])
        result = tune(2)
        assert result[0] == 2 if isinstance(result, tuple) else result["trials"] == 2, whole[: number.end()][-60:]


def test_a_widened_study_keeps_its_trials_and_searches_past_its_old_ends(tune):
    assert tune(8)["figure"] >= 1
    before = [(each.params, each.value) for each in as_optuna_reads_it().trials]
    assert tune(20, "x=-5..2.0", "y=c/a/b")["figure"] < 0
    after = [(each.params, each.value) for each in as_optuna_reads_it().trials]
    assert after[:8] == before and len(after) == 20 and "c" in [params["y"] for params, _ in after]
    assert tune(21, "y=c/a/b")["trials"] == 21  # x stays wide
    for narrower in ("x=1.0..2.0", "x=-9..9", "x=-5/2.0", "y=a/b/d"):
        status, error = tune(22, narrower)
        assert status == 2 and "can only be widened" in error


def test_a_worker_notices_that_the_ranges_were_changed_under_it(tune):
    tune(1)
    idle = Search(Command(COMMAND, Options({}, {})), Path("s"), joining=True)
    tune(1, "x=0.5..3")
    with pytest.raises(InputError, match="changed the ranges"):
        idle.run(2, Event())


def test_a_new_setting_must_include_what_the_earlier_trials_had(tidewise, tmp_path):
    (tmp_path / "f.py").write_text("def f(x, y=2): return x + y")
    command = "tune", f"{tmp_path}/f.py:f", "--vary", "x=1..5", "--out", tmp_path / "s", "--trials", 1, "--json"
    tidewise(*command)
    status, _, error = tidewise(*command, "--vary", "y=3..9")
    assert status == 2 and "which had 2" in error
    assert json.loads(tidewise(*command, "--vary", "y=0..9")[1])["settings"]["y"] == 2


NUMBERS = st.integers(-3, 3).map(str) | st.integers(-6, 6).map(lambda each: str(each / 2))
RANGES = st.lists(NUMBERS, min_size=2, max_size=2, unique_by=float).map(
    lambda ends: "..".join(sorted(ends, key=float))
) | st.lists(NUMBERS, min_size=1, max_size=3).map("/".join)


@given(RANGES, RANGES, NUMBERS)
def test_a_range_that_covers_another_holds_all_that_it_could_give(first, second, value):
    wider, other = (distribution("x", text, lambda _, text: text) for text in (first, second))
    assert covers(other, other)
    assert not (covers(wider, other) and holds(other, value) and not holds(wider, value))
