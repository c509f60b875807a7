"""`tidewise fleet` as a user meets it, with the scheduler that it starts for itself."""

import json
import os
import re
import shutil
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.agent.probes import eventually
from tests.fleet.rig import COUNTER
from tests.fleet.test_scheduler import alive
from tidewise.fleet import files
from tidewise.fleet.settings import PoolSettings, read_settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fleet needs Linux")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEWISE_FLEET", str(folder := tmp_path / "fleet"))
    monkeypatch.delenv("TIDEWISE_CONTROLLER", raising=False)
    monkeypatch.chdir(tmp_path)
    folder.mkdir()
    yield folder
    (tmp_path / "finish").touch()
    if files.locked(folder / "scheduler.lock"):
        with suppress(ProcessLookupError):
            os.kill(scheduler(folder), signal.SIGTERM)


def scheduler(folder):
    return int((folder / "scheduler.lock").read_text())


def test_one_machine_needs_no_set_up_and_jobs_outlive_their_scheduler(tidewise, folder, tmp_path):
    def status(number):
        return json.loads(tidewise("fleet", "status", number, "--json")[1])

    assert "No jobs yet" in tidewise("fleet", "status")[1]
    assert tidewise("fleet", "submit", "--wait", "--", "sh", "-c", "echo out; echo err >&2; exit 3")[:2] == (
        3,
        "out\nerr\n",
    )
    for script, number in ((COUNTER, "2\n"), ("until [ -e go ]; do sleep 0.2; done; echo unseen; touch gone", "3\n")):
        assert tidewise("fleet", "submit", "--cores", 0.5, "--", "sh", "-c", script)[:2] == (0, number)
    pid = int(eventually(lambda: tidewise("fleet", "logs", 2)[1]).split()[-1])
    eventually(lambda: list(folder.glob("nodes/local/attempts/3-1/pulse.json")))
    os.kill(first := scheduler(folder), signal.SIGKILL)
    (tmp_path / "go").touch()
    eventually(lambda: (tmp_path / "gone").exists() and not alive(first))

    assert tidewise("fleet", "logs", 3, "--follow") == (0, "unseen\n", "") and scheduler(folder) != first
    assert [(status(each)["state"], status(each)["attempts"]) for each in (2, 3)] == [("running", 1), ("done", 1)]
    assert re.search(r"local +dedicated.*1 sh -c.*failed.*status 3", tidewise("fleet", "status")[1], re.DOTALL)
    assert alive(pid) and tidewise("fleet", "cancel", 2, 3)[1] == "Job 2: cancelled\nJob 3: done\n" and not alive(pid)
    assert "saved" in tidewise("fleet", "logs", 2)[1] and "Useful time" in tidewise("fleet", "status", 2)[1]
    eventually(lambda: not files.locked(folder / "scheduler.lock"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("submit no-such-command", "'no-such-command' was not found"),
        ("submit --cores 4000 true", "--cores is 4000, but no node"),
        ("submit --cores nan true", "--cores is nan"),
        ("submit --cluster ads true", "expected one of default"),
        ("submit --workers 2 true", "names none"),
        ("submit --within 2h true", "--within needs --takes"),
        ("submit --within 1h --takes 1h30m true", "could not be on time"),
        ("submit --takes 90 true", "with its unit"),
        ("submit --takes 0s true", "--takes is 0"),
        ("submit --green true", "--green needs"),
        ("submit --tag colour=red true", "--tag is 'colour'"),
        ("submit --tag hardware=tpu true", "no node of the cluster default has the tags"),
        ("status 7", "there is no job 7"),
        ("cancel 99999999999999999999999", "there is no job"),
        ("notice ../x", "there is no node"),
        ("join nowhere --pool a", "HOST:PORT"),
        ("join 127.0.0.1:1 --pool a,b", "--pool is 'a,b'"),
        ("join 127.0.0.1:1 --pool a --name n --bid 1", "bid needs agent"),
    ],
)
def test_what_could_never_run_is_refused(tidewise, folder, arguments, message):
    status, _, error = tidewise("fleet", *arguments.split())
    assert status == 2 and message in error and not (folder / "scheduler.log").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[pools.a", "fleet.toml: not valid TOML"),
        ("[pool.a]", "no such setting"),
        ('[pools.a]\nkind = "spot"', "pools.a.kind is 'spot'"),
        ('[pools.a]\nkind = "tidal"', "has a window"),
        ('[pools.a]\nkind = "tidal"\nwindow = "10pm-6am"', "window is '10pm-6am'"),
        ('[pools.a]\nkind = "idle"\ntimezone = "Mars"', "timezone is 'Mars'"),
        ('[pools.a]\nkind = "idle"', "no nodes"),
        ('[pools.a]\nkind = "idle"\n[nodes.n]\npool = "a"', "has protect"),
        ("[clusters.c]\ncores = { other = 4 }", "names the pool 'other'"),
        ("[clusters.c]\ncores = { local = nan }", "clusters.c.cores.local"),
        ("[clusters.c]\ncores = { local = 0.5 }", "more cores or GPUs than the cluster c"),
        ("[power]\npue = 0.5", "a pue from 1"),
        ("version = 2", "version is 2"),
    ],
)
def test_bad_settings_are_named(tidewise, folder, text, message):
    (folder / "fleet.toml").write_text(text, "utf-8-sig")
    status, _, error = tidewise("fleet", "submit", "true")
    assert status == 2 and message in error


def test_a_window_and_the_grids_hours_are_local_times():
    pool = PoolSettings(kind="tidal", window="22:00-6:30", timezone="Europe/Paris", carbon=tuple(range(24)))
    january_s, july_s = 1_767_225_600, 1_782_864_000
    assert pool.window_s(january_s) == (21 * 3600, 5.5 * 3600) and pool.window_s(july_s) == (20 * 3600, 4.5 * 3600)
    assert pool.grams_per_kwh(july_s)[:2] == [2, 3]


def test_the_documented_settings_load(folder):
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/fleet.md").read_text(), re.DOTALL)
    assert examples
    for text in examples:
        (folder / "fleet.toml").write_text(text)
        assert len(read_settings(folder).pools) > 1


def test_a_stored_fleet_opens_and_a_later_one_is_refused(tidewise, folder):
    shutil.copytree(ROOT / "tests/stored/fleet", folder, dirs_exist_ok=True)
    (job,) = json.loads(tidewise("fleet", "status", "--json")[1])["jobs"]
    assert (job["name"], job["state"], job["cluster"]) == ("echo hello", "done", "ads")
    assert job["cost"] == pytest.approx(0.35 * job["dedicated_cost"]) and job["cost"]
    assert tidewise("fleet", "submit", "--wait", "echo", "again")[:2] == (0, "again\n")
    with closing(sqlite3.connect(folder / "fleet.db")) as connection:
        connection.execute("pragma user_version = 2")
    assert "upgrade" in tidewise("fleet", "status")[2]
