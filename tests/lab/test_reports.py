import re
from datetime import date
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from tidewise.lab.report import Grid, Provenance, aligned, chart, figure_text
from tidewise.lab.run import Run
from tidewise.lab.run_report import write_run_report

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("numbers", "written"),
    [
        ([12345.6, 12.5, 0], ["12,346", "12", "0"]),
        ([5.652, 0.1463, 12], ["5.65", "0.15", "12.00"]),
        ([3, 40], ["3", "40"]),
        ([2e10, 5e9], ["20,000,000,000", "5,000,000,000"]),
        ([2e-12, 0.5e-12], ["2.000e-12", "5.000e-13"]),
    ],
)
def test_a_columns_figures_are_written_alike(numbers, written):
    assert aligned(Grid(("", ""), [("0.50", figure_text(each)) for each in numbers])) == [
        ("0.50", each) for each in written
    ]


def test_a_report_has_its_warnings_its_input_and_its_date_and_fits_a_phone(tidewise, tmp_path, chromium):
    days = {date.today()}
    _, _, notes = tidewise(
        "capacity", STORED / "decisions/decisions.jsonl", "--scale", 1e4, "--report", report := tmp_path / "r.html"
    )
    days.add(date.today())
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 700})
        page.goto(report.as_uri())
        warning, source = page.get_by_role("note").last.inner_text(), page.locator(".source").inner_text()
        lines = page.evaluate(LINES)
        assert page.evaluate("document.documentElement.scrollWidth") == 360 and set(lines) == {1}
    assert "may be off by" in warning and warning in notes
    assert any(source.startswith(f"From decisions.jsonl. Made on {day}") for day in days)


LINES = """[...document.querySelectorAll("td")].map((cell) => {
  const range = document.createRange();
  range.selectNodeContents(cell);
  return range.getClientRects().length;
})"""


def test_the_chart_of_traffic_has_a_line_for_each_outcome_that_occurred(tmp_path):
    run = Run(np.arange(4.0), np.array([5, 5, 5, np.nan]), np.array([200, 503, 500, 0]), np.zeros(4))
    write_run_report(report := tmp_path / "r.html", "http://host/", run, 100, 1000, Provenance(["<b>"]))
    traffic = re.search(r'aria-label="Traffic".*?</svg>', page := report.read_text(), re.S)[0]
    assert [name for name in ("On time", "Late", "Shed", "Failed") if f">{name}<" in traffic] == [
        "On time",
        "Shed",
        "Failed",
    ]
    assert "From &lt;b&gt;." in page


@pytest.mark.parametrize("name", ["Fixed", "100,50,large, or 100,50,small above 24 in flight", "long " * 30])
@pytest.mark.parametrize("count", [5, 8])
def test_a_legends_names_stand_apart_and_inside_the_chart(chromium, name, count):
    drawn = chart({f"{place} {name}": [(0, 0), (1, place)] for place in range(count)}, "x", "y", height=240)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_content(drawn)
        measure = "all => all.map(each => each.getBoundingClientRect().toJSON())"
        frame, *names = page.eval_on_selector_all("svg, .legend text", measure)
    assert len(names) == count
    assert all(each["right"] <= frame["right"] and each["bottom"] <= frame["bottom"] for each in names)
    for one, other in combinations(sorted(names, key=lambda each: each["left"]), 2):
        assert one["right"] <= other["left"] or abs(one["top"] - other["top"]) > 10
