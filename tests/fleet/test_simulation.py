import json
from dataclasses import replace

import numpy as np
import pytest

from tidewise._errors import InputError
from tidewise.control.fleet.capacity import DAY_S
from tidewise.control.fleet.planner import Planner
from tidewise.data.inputs.supply import Lives, Supply, read_supply
from tidewise.lab.fleet import made_up
from tidewise.lab.fleet.machines import Scene
from tidewise.lab.fleet.world import World

SMALL = Scene(5000, 60, 3)
FILES = {
    "zones/eu-west-1a_v100.json": json.dumps({"metadata": {"gap_seconds": 1800}, "data": [0, 1, 2, 0, 1]}),
    "nodes.csv": "1000,add,a\n1000,add,b\n1801000,remove,a\n1801000,add,c\n3601000,remove,b\n",
    "cpu.csv": "cpu_util_percent,mem\n" + "12.5,80\n" * 13,
    "carbon.csv": "timestamp,avg_CI\n2022-01-01 01:00:00,222.5\n2022-01-01 02:00:00,\n2022-01-01 03:00:00,260\n",
}


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_the_command_runs_on_made_up_traces_and_says_so(tidewise):
    status, out, _ = tidewise("fleet", "simulate", "--cores", 5000, "--jobs", 60, "--days", 3, "--json")
    found = json.loads(out)
    assert status == 0 and found["simulated"] and found["made_up"] == ["spot machines", "CPU use", "carbon"]
    ours = found["policies"]["Tidewise"]
    assert ours["on_time"] == 1 and ours["lent"] < 1 / 3 + 0.02
    assert 0.25 < ours["cost"] < min(0.5, found["policies"]["Uniform Progress"]["cost"])
    assert "give fewer --jobs" in tidewise("fleet", "simulate", "--jobs", 100_000)[2]


def test_no_decision_depends_on_the_future():
    class Stopping(Planner):
        def plan(self, now_s, jobs):
            if now_s >= 3 * DAY_S:
                raise StopIteration([(job.seats, job.left_s) for job in jobs])
            return super().plan(now_s, jobs)

    def state(supply):
        world = World(supply, SMALL)
        with pytest.raises(StopIteration) as stopped:
            world.run(world.planner(Stopping))
        return stopped.value.value

    supply, _ = made_up.completed(Supply())
    bleak = {
        name: Lives([row for row in each.rows if row[1] < 3 * DAY_S], *each[1:]) for name, each in supply.spot.items()
    }
    assert (seen := state(supply)) and seen == state(replace(supply, spot=bleak))


@pytest.mark.parametrize(
    "respell", [str, lambda text: "Exported\r\n\r\n" + text.replace(",", ";").replace("\n", "\r\n")]
)
def test_traces_are_read(tmp_path, respell):
    supply = read_supply(
        written(tmp_path, {name: text if "json" in name else respell(text) for name, text in FILES.items()})
    )
    assert list(supply.spot.values()) == [
        ([(0, 0, 1800), (1, 0, 3600), (0, 1800, 3600)], 3600, ""),
        ([(0, 1800, 5400), (0, 7200, 9000), (1, 3600, 5400)], 9000, "eu-west-1"),
    ]
    np.testing.assert_equal(supply.use["cpu.csv"], (300 * np.arange(13), np.full(13, 0.125)))
    np.testing.assert_equal(supply.carbon["carbon.csv"], ([3600, 10800], [222.5, 260]))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "0 CSV and JSON files"),
        ({"a.csv": "1,add,a\n2,drop,a\n"}, "line 2: expected milliseconds"),
        ({"a.csv": "use\n0.5\n"}, "name it so"),
        ({"a.csv": "1,add,a\n2,remove,a\n"}, "covers 0.0 hours"),
        ({"a.json": '{"data": [1]}'}, "metadata"),
        ({"cpu.csv": "cpu\n5\n500\n"}, "line 3"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_supply(written(tmp_path, files))
