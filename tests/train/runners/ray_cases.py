"""On real Ray processes. `test_processes.py` runs these where the only network is loopback."""

import ipaddress
import os
import signal
from dataclasses import replace

import numpy as np
import psutil
import pytest

from examples import own_script
from testbed.ray_cluster import local_cluster
from tests.train.logs import predicted
from tests.train.watched import Watched, counted_job
from tidewise.contracts.assignment import Seat
from tidewise.train import ParameterServer, launch
from tidewise.train.runners.fitting import fit


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as made:
        yield made


def test_a_users_script_with_uneven_batches_a_function_on_the_shards_and_all_on_loopback(cluster):
    with ParameterServer(own_script.DIM, shards=2, workers=2) as server:
        (first, loss), (second, _) = launch(own_script.learn, server, workers=2)
        assert first == second and loss < 0.3
        found = server.run(lambda table, times: (os.getpid(), times * len(table)), 3)
        with server.client() as client:
            assert len({pid for pid, _ in found} - {os.getpid()}) == 2
            assert sum(total for _, total in found) == 3 * len(client) > 0
        ours = {process.pid for process in psutil.Process().children(recursive=True)}
        hosts = {link.laddr.ip for link in psutil.net_connections("tcp") if link.pid in ours}
        assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)


def test_notices_a_dead_node_and_a_save_cut_short(cluster, tidewise, tmp_path, monkeypatch):
    """Scenarios 21, 22 and 23, in one job, since each process takes seconds to start."""
    monkeypatch.setattr("tidewise.train.runners.elastic.supervisor.STALLED_S", 60)  # a busy machine is no stall
    monkeypatch.setattr("tidewise.train.runners.elastic.supervisor.HALTING_S", 60)
    monkeypatch.setattr("tidewise.train.runners.elastic.supervisor.GATHERING_S", 240)
    address, nodes = cluster
    job = Watched(counted_job("tests/train/runners/slow_model.py:Slow", tmp_path, shards=1, resume=True))
    job.assign(workers=[Seat(node="n0"), Seat(node=nodes.add())], stable=["n0"], address=address)
    with job.running():
        before = job.settled()
        assert [task.node for task in (*before.workers, *before.shards)] == ["n0", "n1", "n0"]

        os.kill(before.shards[0].pid, signal.SIGTERM)
        after = job.settled(migration=1)
        assert after.shards != before.shards and [t.pid for t in after.workers] == [t.pid for t in before.workers]

        nodes.kill("n1")
        after = job.settled(migration=1, task=1)
        assert [task.node for task in after.workers] == ["n0", "n0"] and after.workers[0].pid == before.workers[0].pid

        os.kill(after.workers[0].pid, signal.SIGTERM)
        job.until(lambda now: now.recoveries["migration"] == 2)
        job.assign(workers=[Seat()], every_s=0)
        job.until(lambda now: now.saved_rows)
        assert not any(each.lost_steps for each in job.settled(migration=2, task=1).recent)

        (tmp_path / "die").touch()
        job.settled(migration=2, task=1, job=1)
    assert job.each_row_counted_once()
    fit(replace(job.job, out=tmp_path / "calm", epochs=job.passes, shards=None))
    scores = [predicted(tidewise, tmp_path / name, job.job.data) for name in ("m", "calm")]
    np.testing.assert_allclose(*scores, atol=0.01)
