import json
import re
import shutil

import pytest

LOG = "examples/requests.csv"


def test_the_plan_and_its_gain_both_ways(tidewise):
    status, out, _ = tidewise("plan", LOG, "--budget", "60%", "--json")
    plan = json.loads(out)
    assert status == 0
    assert (plan["budget"], plan["cost"], plan["value"]) == (10.5, 10.5, 1263.0)
    assert plan["bound"] == pytest.approx(1263)
    assert plan["tiers"] == {"small": 2, "medium": 0, "large": 2}
    assert plan["fixed"] == {
        "tier": "medium",
        "value": 988.0,
        "cost": 6.25,
        "value_at_equal_cost": 988.0,
        "cost_at_equal_value": 5.5,
    }


def test_the_gain_in_words(tidewise, tmp_path):
    rows = "a,1,1,1\na,2,1,2\na,3,1,3\nb,1,1,1\nb,2,3,2\nb,3,5,3"
    (tmp_path / "log").write_text(f"request,tier,value,cost\n{rows}")
    out = tidewise("plan", tmp_path / "log", "--budget", "5")[1]
    assert "50.0% more value: 6." in out and "25.0% less cost: 3." in out


def test_when_no_fixed_tier_fits(tidewise, tmp_path):
    (tmp_path / "log").write_text("request,tier,value,cost\na,x,1,1\na,y,1,9\nb,x,1,9\nb,y,1,1")
    assert "No fixed tier fits" in tidewise("plan", tmp_path / "log", "--budget", "3")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LOG, "--budget", "1"), "the least budget is 2.25 (12.86%)"),
        ((LOG, "--budget", "nan"), "--budget is 'nan'"),
        (("nowhere.csv", "--budget", "1"), "nowhere.csv does not exist"),
        ((LOG, "--budget", "9", "--report", "examples"), "it is a folder"),
    ],
)
def test_bad_input_exits_with_2(tidewise, arguments, message):
    status, out, error = tidewise("plan", *arguments)
    assert (status, out) == (2, "") and message in error


def test_a_report_never_replaces_its_log(tidewise, tmp_path):
    log = shutil.copy(LOG, tmp_path)
    assert tidewise("plan", log, "--budget", "9", "--report", log)[0] == 2
    assert tidewise("plan", log, "--budget", "9")[0] == 0


def test_the_report_stands_alone_and_keeps_text_as_text(tidewise, tmp_path, in_chromium):
    name = "</svg><img src=x>[red]\x1b[2J"
    (tmp_path / "log.csv").write_text(f"request,tier,value,cost\na,{name},1,1\na,big,2,2\n")
    _, out, _ = tidewise("plan", tmp_path / "log.csv", "--budget", "1", "--report", tmp_path / "plan.html")
    assert "[red]\\x1b[2J" in out and "\x1b" not in out
    page = in_chromium(tmp_path / "plan.html")
    assert page.count("<svg") == 1 and "&lt;img src=x&gt;" in page
    assert not re.search(r"<(img|script|link)|url\(http|@import", page)
