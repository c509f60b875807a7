import pytest

from tidewise._errors import InputError
from tidewise.data.inputs.trace import read_parameters, read_trace


def read(tmp_path, text):
    (tmp_path / "trace.csv").write_text(text)
    return read_trace(tmp_path / "trace.csv")


@pytest.mark.parametrize(
    "times",
    [
        ("2023-11-16 23:59:00.5000000", "2023-11-17 00:01:00.5"),
        ("2023-11-16T23:59:00Z", "2023-11-17T02:01:00+02:00"),
        ("16/11/2023 23:59", "17/11/2023 00:01"),
        ("11/16/2023 11:59:00 PM", "11/17/2023 12:01:00 AM"),
        ("16.11.23 23:59", "17.11.23 00:01"),
        ("Nov 16, 2023 23:59", "Nov 17, 2023 00:01"),
        ("1700179140", "1700179260"),
        ("1700179260000", "1700179140000"),
        ("0,5", "120,5"),
    ],
)
def test_times_as_people_write_them(tmp_path, times):
    assert read(tmp_path, "TIMESTAMP;tokens\n" + "".join(f"{time};1\n" for time in times)).times_s.tolist() == [0, 120]


@pytest.mark.parametrize("above", ["", "Shoppers\n", "Shoppers,\n,\n", "sep=,\n"])
def test_a_title_above_parameters_is_not_their_header(tmp_path, above):
    (tmp_path / "params.csv").write_text(f"{above}user,shop\n1,north")
    assert read_parameters(tmp_path / "params.csv") == [{"user": "1", "shop": "north"}]


def test_a_gap_in_counts_is_no_traffic_and_not_a_long_period(tmp_path):
    trace = read(tmp_path, "period,count\n0,5\n60,7\n120,1\n600,2")
    assert (trace.period_s, trace.counts.tolist()) == (60, [5, 7, 1, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time\n01/02/2024\n02/02/2024", "line 2: time is '01/02/2024'; day or month could come first"),
        ("time\n2024-01-01\nsoon", "line 3: time is 'soon'"),
        ("time,count\n0,1\n1,-1", "line 3: count is '-1'"),
        ("time,count\n0,1", "one time only"),
        ("time,count\n45000.5,1\n45000.6,1", "a spreadsheet's day number"),
        ("time,qps\n0,5\n1,5\n2,5\n3,5\n4,5", "name that column 'count'"),
        ("when\n1", "no column 'time'"),
    ],
)
def test_bad_input_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
