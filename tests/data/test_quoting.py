"""The two readers find the same rows in a text file."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidewise._errors import InputError
from tidewise.data.files.layout import Layout
from tidewise.data.files.quoting import QuoteError, records
from tidewise.data.sql.table import open_table
from tidewise.data.stream import cutting
from tidewise.data.stream.blocks import column_text
from tidewise.data.stream.log import Log

NAMES = ["n", "a", "b"]


def streamed(path):
    blocks = filter(None, Log(path, NAMES).blocks())
    cells = [cell for each in blocks for cell in column_text(each.cells(np.arange(len(each)), NAMES), [0, 1, 2])]
    return np.reshape([cell.as_py() for cell in cells], (-1, 3)).tolist()


def whole(path):
    with open_table(path, dict.fromkeys(NAMES, ())) as table:
        return [list(row) for row in zip(*map(table.texts, NAMES), strict=True)]


@settings(max_examples=600)
@given(
    st.lists(st.tuples(*[st.text('x"\n :', max_size=4)] * 2), min_size=1, max_size=4),
    st.sampled_from([",", "\t", "::"]),
    st.integers(9, 40),
)
def test_the_compiled_rules_for_quotes_are_the_written_ones(tmp_path_factory, rows, separator, read_bytes):
    body = "".join(separator.join([str(number), *row]) + "\n" for number, row in enumerate(rows))
    (path := tmp_path_factory.getbasetemp() / "quotes.txt").write_text(separator.join(NAMES) + "\n" + body)
    try:
        found = [
            [cell.strip(" \t") for cell in row]
            for _, row in records(io.StringIO(body), Layout("csv", NAMES, separator))
        ]
        expected = [row[:3] for row in found] if all(len(row) > 2 and not any(row[3:]) for row in found) else None
    except QuoteError:
        expected = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutting, "READ_BYTES", read_bytes)
        try:
            assert streamed(path) == expected
        except InputError:
            assert expected is None


@pytest.mark.parametrize("read", [streamed, whole])
@pytest.mark.parametrize("separator", ["\t", "::", "\x01"])
def test_text_that_was_written_with_no_quoting_stays_as_typed(tmp_path, read, separator):
    titles = ['"Best mug ever', "Alien: Isolation", 'monitor 27"', '"Best" mug ever', 'the "best"', '"last']
    rows = [[str(number), "x", title] for number, title in enumerate(titles)]
    (tmp_path / "log").write_text("\n".join(map(separator.join, [NAMES, *rows])))
    assert read(tmp_path / "log") == rows


@pytest.mark.parametrize("read", [streamed, whole])
@pytest.mark.parametrize("separator", ["\t", " "])
def test_text_that_was_quoted_properly_is_unquoted(tmp_path, read, separator):
    rows = [["0", "two\nlines", 'a "b"'], ["1", "a\tb c", "last\nof all"], *[[str(n), "x", "y"] for n in range(2, 9)]]
    with (tmp_path / "log").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([NAMES, *rows])
    assert read(tmp_path / "log") == rows


@pytest.mark.parametrize("read", [streamed, whole])
def test_two_stray_quotes_in_csv_do_not_swallow_the_rows_between(tmp_path, read):
    (tmp_path / "log").write_text('n,a,b\n0,x,"Best mug\n' + "1,x,y\n" * 20 + '2,x,monitor 27"\n')
    with pytest.raises(InputError, match="line 2 has a quote that is not closed"):
        read(tmp_path / "log")
