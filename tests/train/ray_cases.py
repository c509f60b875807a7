"""On real Ray processes. `test_processes.py` runs these where the only network is loopback."""

import ipaddress
import json
import os

import numpy as np
import psutil
import pytest

from examples import own_script
from tests.train.logs import clicks, predicted, write
from tidewise.train import ParameterServer, launch
from tidewise.train.cluster import connected
from tidewise.train.fitting import StoppedError, fit
from tidewise.train.group import Group
from tidewise.train.job import Job


@pytest.fixture(scope="module", autouse=True)
def ray():
    with connected(None) as module:
        yield module


def test_shards_run_a_users_function_and_all_stay_on_loopback():
    with ParameterServer(2, shards=2, optimizer="sgd", lr=1.0, scale=0) as server, server.client(0) as client:
        client.push(np.arange(100), -np.ones((100, 2)))
        client.flush()
        found = server.run(lambda table, times: (os.getpid(), times * table.peek(table.ids()).sum()), 3)
        assert len({pid for pid, _ in found} - {os.getpid()}) == 2 and sum(total for _, total in found) == 600
        ours = {process.pid for process in psutil.Process().children(recursive=True)}
        hosts = {link.laddr.ip for link in psutil.net_connections("tcp") if link.pid in ours}
        assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)


def test_a_checkpoint_goes_on_with_other_workers_and_shards_as_if_nothing_happened(tidewise, ray, tmp_path):
    data, flags = write(tmp_path / "log.csv", clicks(2001)), ("--epochs", 2, "--set", "batch=20", "--json")
    _, alone, _ = tidewise("train", "deepfm", data, "--out", tmp_path / "alone", *flags)
    launcher = Group()
    launcher.stopping.set()
    with pytest.raises(StoppedError):
        fit(Job("deepfm", data, tmp_path / "moved", settings={"batch": 20}, shards=1), launcher)
    spread = "--workers", 2, "--shards", 3, "--address", ray.get_runtime_context().gcs_address
    status, moved, error = tidewise("train", "deepfm", data, "--out", tmp_path / "moved", *flags, "--resume", *spread)
    assert status == 0 and "after 640 rows" in error and json.loads(moved)["all_reduce_share"] > 0
    assert json.loads(moved)["rows"] == json.loads(alone)["rows"]
    scores = [predicted(tidewise, tmp_path / name, data) for name in ("alone", "moved")]
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_a_bad_row_on_one_worker_stops_all_and_is_named(tidewise, tmp_path):
    rows = clicks(600)
    rows[500]["click"] = "maybe"
    data = write(tmp_path / "log.csv", rows)
    status, _, error = tidewise("train", "lr", data, "--out", tmp_path / "m", "--workers", 2, "--mode", "stale")
    assert status == 2 and "line 502: click is 'maybe'" in error


def test_a_users_script_with_uneven_batches():
    with ParameterServer(own_script.DIM, shards=1, workers=2) as server:
        (first, loss), (second, _) = launch(own_script.learn, server, workers=2)
    assert first == second and loss < 0.3
