"""One set of rules for cells, whichever reader finds them."""

import csv
import math
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidewise._errors import InputError
from tidewise.data.cells.numbers import number
from tidewise.data.cells.times import FORMATS, read_time
from tidewise.data.sql import columns
from tidewise.data.sql.table import open_table
from tidewise.data.stream.log import Log
from tidewise.data.stream.parsing import Chunk

TEN = 1_741_082_400  # 2025-03-04 10:00 in UTC
PIECES = ["1", "25", "250", "0", ".", ",", "-", "+", "\u2212", "$", "€", "%", " ", "'", "e", "k", "_", "x", "inf", "NA"]
NUMBERS = st.lists(st.sampled_from(PIECES[:6]) | st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
ZONES = ["", "Z", " UTC", "+02:00", " -0330", " Europe/Paris", " Mars/Base"]
MOMENTS = st.datetimes(datetime(1990, 1, 1), datetime(2060, 1, 1))


def both(folder, cells, separator, whole, streamed):
    """What each reader makes of a column, or None if it finds a cell that is missing or at fault."""
    with (path := folder / "cells.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("n", "x"), *enumerate(cells)])

    def by_sql():
        with open_table(path, {"x": ()}) as table:
            return whole(table, "x")

    def by_stream():
        (block,) = filter(None, Log(path, ["x"]).blocks())
        return streamed(Chunk(block, np.arange(len(block)), ["x"])).ravel()

    for read in (by_sql, by_stream):
        try:
            yield values.tolist() if np.isfinite(values := read()).all() else None
        except InputError:
            yield None


@settings(max_examples=120)
@given(st.lists(NUMBERS, min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_the_readers_agree_on_numbers(tmp_path_factory, cells, separator):
    folder = tmp_path_factory.getbasetemp()
    whole, streamed = both(folder, cells, separator, columns.numbers, lambda chunk: chunk.numbers(["x"]))
    assert whole == streamed or (streamed is None and max(map(abs, whole)) > 3e38)  # models are float32


@settings(max_examples=60)
@given(
    st.lists(MOMENTS, min_size=1, max_size=3),
    st.sampled_from(FORMATS) | st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S.%f123"]),
    st.sampled_from(ZONES),
)
def test_the_readers_agree_on_times(tmp_path_factory, moments, layout, zone):
    cells, folder = [moment.strftime(layout) + zone for moment in moments], tmp_path_factory.getbasetemp()
    whole, streamed = both(folder, cells, ",", columns.seconds, lambda chunk: chunk.times("x", None))
    assert whole == (streamed and pytest.approx(streamed, abs=1e-5, rel=0))


def test_both_read_money_and_shares(tmp_path):
    cells = ["$5", "-$1,250.50", "7 €", "14.93%", "1.5k"]
    found = both(tmp_path, cells, ",", columns.numbers, lambda chunk: chunk.numbers(["x"]))
    assert list(found) == [[5, -1250.5, 7, 0.1493, 1500]] * 2


@pytest.mark.parametrize(
    ("text", "unit", "value"),
    [("1,5 s", "ms", 1500), ("12ms", "ms", 12), ("12", "ms", 12), ("2 KiB", "B", 2048), ("-Inf", "", -math.inf)],
)
def test_a_number_is_given_in_the_columns_unit(text, unit, value):
    assert number(text, None, unit) == value


@pytest.mark.parametrize(("text", "unit"), [("5 kg", ""), ("5 kg", "ms"), ("5 EUR", "USD"), ("e5", ""), ("$", "")])
def test_another_unit_is_refused(text, unit):
    with pytest.raises(ValueError, match="expected a number"):
        number(text, None, unit)


@pytest.mark.parametrize(
    "text",
    [
        "2025-03-04 10:00:00 UTC",
        "2025-03-04 10:00:00.000000000 UTC",
        "2025-03-04 10:00:00 +0000 UTC",
        "2025-03-04T06:30:00-03:30",
        "2025-03-04 12:00 GMT+2",
        "2025-03-04 11:00:00 Europe/Paris",
        "04/Mar/2025:11:00:00 +0100",
        "Tue, 04 Mar 2025 10:00:00 GMT",
        "Mar 4, 2025 10:00 AM UTC",
    ],
)
def test_a_zone_may_follow_any_time(text):
    assert read_time(text, None) == TEN
