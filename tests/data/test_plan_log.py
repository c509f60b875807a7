import gzip
import json
import os
import re
import signal
from pathlib import Path
from threading import Timer

import duckdb
import pytest

from tidewise._errors import InputError
from tidewise.data.inputs.plan_log import read_plan_log
from tidewise.data.sql.table import database

CLEAN = Path("examples/requests.csv").read_text()
HEADER, *ROWS = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
RECORDS = [dict(zip(("Request", "TIER", "value", "cost"), row.split(","), strict=True)) for row in ROWS]
SAVED = {
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "decimal commas.csv": GERMAN,
    "grouped german.csv": GERMAN.replace("1250,75", "1.250,75"),
    "grouped french.csv": GERMAN.replace("1250,75", "1\u202f250,75"),
    "grouped english.csv": CLEAN.replace("1250.75", '"1,250.75"'),
    "currency.csv": CLEAN.replace("1250.75", '"$1,250.75"').replace(",0.25", ",25%"),
    "quoted commas.csv": "\n".join('"' + line.replace(";", '","') + '"' for line in GERMAN.splitlines()),
    "title.csv": 'Value, cost and "tier" report\n\n' + GERMAN,
    "excel.csv": "\ufeffsep=;\r\n" + GERMAN.replace("\n", "\r\n") + ";;;\r\n",
    "mixed line ends.csv": CLEAN.replace("\n", "\r\n", 3),
    "blank rows.csv": "\n\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "case and spaces.csv": "\n".join([HEADER.upper(), *ROWS]).replace(",", " , "),
    "more columns.csv": "".join(f'"two\nlines",{row},\n' for row in ROWS).join([f"note,{HEADER},\n", ""]),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "marked.jsonl": "\ufeff" + "\r\n".join(map(json.dumps, RECORDS)),
    "tier case.csv": CLEAN.replace("r1,small", "r1,SMALL"),
    "[a]*.csv": CLEAN,
}


def read(tmp_path, text, name="log.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_plan_log(tmp_path / name)


def assert_clean(log):
    assert log.tiers == ["small", "medium", "large"]
    assert log.values.tolist() == [[2.5, 3.25, 3.5], [0.25, 0.5, 0.55], [610.5, 980.25, 1250.75], [4, 4, 9.5]]
    assert log.costs.tolist() == [[0.5, 1.5, 4], [0.5, 1.5, 4], [0.75, 2, 6], [0.5, 1.25, 3.5]]


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_users_save_it_gives_the_clean_result(tmp_path, name):
    (tmp_path / "a.csv").write_text("what a glob would pick up")
    assert_clean(read(tmp_path, SAVED[name], name))


def test_parquet_and_gzip(tmp_path):
    duckdb.read_csv("examples/requests.csv").write_parquet(str(tmp_path / "log.parquet"))
    assert_clean(read_plan_log(tmp_path / "log.parquet"))
    assert_clean(read(tmp_path, gzip.compress(GERMAN.encode()), "log.csv.gz"))


def test_identities_are_text(tmp_path):
    log = read(tmp_path, f"{HEADER}\n007,a,1,1\n7,a,1,1\nNULL,a,1,1\n9007199254740993,a,1,1\n9007199254740992,a,1,1")
    assert log.values.shape == (5, 1)


def test_a_missing_tier_stands_for_the_next_one_down(tmp_path):
    log = read(tmp_path, f"{HEADER}\na,1,1,1\na,2,2,2\nb,2,5,2\nb,3,6,3")
    assert (log.values.tolist(), log.stands_for.tolist()) == ([[1, 2, 2], [5, 5, 6]], [[0, 1, 1], [1, 1, 2]])
    assert "2 request(s) lack some tiers" in log.gaps()


@pytest.mark.parametrize(
    ("rows", "value"),
    [
        ("a;x;1,250;2", 1.25),
        ("a;x;1.250;2", 1.25),
        ("a;x;1.250;2\nb;x;0,5;1", 1250),
        ("a;x;1,5E+3;2", 1500),
        ("a;x;1.250;2,5", 1250),
    ],
)
def test_a_lone_mark_is_read_by_its_neighbours(tmp_path, rows, value):
    assert read(tmp_path, f"request;tier;value;cost\n{rows}").values[0, 0] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "has no rows"),
        (CLEAN.replace("cost", "price"), "no column 'cost'"),
        (CLEAN.replace(HEADER, HEADER + ",Value"), "more than one column 'value'"),
        (CLEAN + ROWS[1], "line 14 is a duplicate of line 3: request 'r1' at tier 'medium'"),
        ("Title\n\n" + CLEAN.replace("\n", "\n\n").replace("3.25", "NaN"), "line 7: value is 'NaN'"),
        (CLEAN.replace("3.25", "inf"), "line 3: value is 'inf'"),
        (CLEAN.replace("3.25", ""), "line 3: value is empty"),
        (CLEAN.replace("3.25", "3 kg"), "line 3: value is '3 kg'"),
        (CLEAN.replace("1.25\n", "-1.25\n"), "line 12: cost is '-1.25'; it cannot be negative"),
        (CLEAN.replace("r2,small", ",small"), "line 5 has no request"),
        (CLEAN.replace("3.25", "3,25"), "line 3 has more cells than the header"),
        (CLEAN.replace("r2,small", '"r2,small'), "line 5"),
        (GERMAN.replace("3,25", "3.25"), "line 3: value is '3.25'"),
        (f'{HEADER}\na,x,"1,250",2', "line 2: value is '1,250'; that could be decimals or thousands"),
        (SAVED["lines.jsonl"].replace('"3.25"', "NaN"), "line 3: value is"),
        (SAVED["lines.jsonl"][:-5], "line 23: expected one JSON object"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"PAR1 and no more", "cannot read"),
        ("x" * 3_000_000, "past the limit"),
        (HEADER + "".join(f"\na,{tier},1,1" for tier in range(300)), "the limit is 256"),
    ],
    ids=lambda case: str(case)[-30:],
)
def test_bad_input_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, text)


def test_ctrl_c_during_a_query_is_ctrl_c(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a background job
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt), database() as connection:
        Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        for _ in range(1000):
            connection.execute("create or replace table t as select hash(range) from range(3000000) order by 1")
