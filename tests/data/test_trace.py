import json

import numpy as np
import pytest

from tidewise._errors import InputError
from tidewise.data.inputs.trace import read_parameters, read_trace


def read(tmp_path, text, **options):
    (tmp_path / "trace.csv").write_text(text)
    return read_trace(tmp_path / "trace.csv", **options)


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
        ("time,load\n0,5\n1,5\n2,5\n3,5\n4,5", "Pass --rate 'load' if that is requests a second, or --count"),
        ("when\n1", "no column 'time'"),
    ],
)
def test_bad_input_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "line",
    [
        '192.0.2.1 - ann [04/Mar/2025:10:00:0{0} +0100] "GET /rank?user={1} HTTP/1.1" 200 5 "-" "a, \\"b\\"; c"',
        'shop:443 ::1 - - [04/Mar/2025:10:00:0{0} +0000] "POST /rank?user={1} HTTP/2.0" 200 -',
        '{{"time_local": "04/Mar/2025:10:00:0{0} +0000", "request": "GET /rank?user={1} HTTP/1.1", "status": 200}}',
        '{{"@timestamp": "2025-03-04T10:00:0{0}+00:00", "path": "/rank?user={1}"}}',
    ],
)
def test_a_servers_log_gives_each_request_and_spreads_those_of_one_second(tmp_path, line):
    text = "\n".join(line.format(second, user) for user, second in enumerate((3, 0, 0, 1, 1, 1, 1)))
    trace = read(tmp_path, text, paths=True)
    assert trace.times_s.tolist() == read(tmp_path, text).times_s.tolist() == [0, 0.5, 1, 1.25, 1.5, 1.75, 3]
    assert trace.paths == [f"/rank?user={user}" for user in (1, 2, 3, 4, 5, 6, 0)]


@pytest.mark.parametrize("target", ["@elsewhere.invalid/a", "http://elsewhere.invalid", ".invalid:1/", "*", "http://["])
def test_a_path_cannot_change_the_host(tmp_path, target):
    assert read(tmp_path, json.dumps({"time": 0, "path": target}), paths=True).paths == ["/"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("series", [1, 2])
def test_a_dashboards_series_add_up_however_their_clocks_wander(tmp_path, seed, series):
    random = np.random.default_rng(seed)
    rows = [
        f"web-{name};{1_700_000_000 + 15 * at + 4 * name + random.integers(2)};{40 * (name + 1)} req/s"
        for name in range(series)
        for at in range(40)
    ]
    text = "\n".join(["Series;Time;Value", *rows])
    with pytest.raises(InputError, match=r"about every 15 s, .* --rate 'Value'"):
        read(tmp_path, text)
    trace = read(tmp_path, text, rate="value")
    assert trace.period_s == 15 and trace.counts[1:38] / 15 == pytest.approx(40 if series == 1 else 120)
    counted = read(tmp_path, text.replace(" req/s", ""), count="Value")
    assert counted.counts.sum() == pytest.approx(40 * (40 if series == 1 else 120))


def test_series_side_by_side_add_up_and_may_have_gaps(tmp_path):
    trace = read(tmp_path, "time,a,b\n0,1,2\n60,,1.5K\n120,3,4", rate="a,b")
    assert (trace.counts / trace.period_s).tolist() == [3, 1500, 7]
    assert read(tmp_path, "time,qps\n0,5\n10,7").counts.tolist() == [50, 70]


def test_uneven_arrivals_beside_a_number_stay_arrivals(tmp_path):
    times_s = np.random.default_rng(0).exponential(1, 300).cumsum()
    trace = read(tmp_path, "time,host,tokens\n" + "".join(f"{at},h{n % 3},{n}\n" for n, at in enumerate(times_s)))
    assert trace.counts is None and len(trace.times_s) == 300
