"""The real supervisor, workers, shards and sockets, in threads. `ray_cases.py` has them in processes."""

import copy
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.train.logs import clicks, predicted, until, write
from tests.train.runners.threaded_ray import Actor, ThreadedRay
from tests.train.watched import Watched, counted_job
from tidewise.contracts.arrays import read_arrays
from tidewise.contracts.assignment import Seat
from tidewise.contracts.checkpoint import DENSE, Checkpoint, checkpoints
from tidewise.train.embedding import client
from tidewise.train.embedding.wire import Op
from tidewise.train.runners.elastic import crew, pace, roster, supervisor, tasks, worker
from tidewise.train.runners.fitting import fit


@pytest.fixture
def ray(monkeypatch):
    """The all-reduce goes through a shard, since a process can be in only one of PyTorch's groups."""

    def add_up(group, values):
        values[:] = group.sum(*values)
        time.sleep(0.01)

    fake, run = ThreadedRay(), Actor._run
    monkeypatch.setitem(sys.modules, "ray", fake)
    monkeypatch.setattr(Actor, "_run", lambda self, call, *arguments: run(self, call, *copy.deepcopy(arguments)))
    monkeypatch.setattr(tasks, "signal", SimpleNamespace(signal=lambda *_: None, SIGTERM=0))
    monkeypatch.setattr(roster, "pinned", lambda node, _: {"node": node})
    monkeypatch.setattr(crew.Crew, "add_up", add_up)
    monkeypatch.setattr(worker, "import_module", lambda _: None)
    monkeypatch.setattr("tidewise.train.runners.scheduler.WRITE_S", 0.1)
    for name in ("STALLED_S", "HALTING_S"):  # a busy machine is no stall
        monkeypatch.setattr(supervisor, name, 60)
    return fake


def watched(tmp_path, **options):
    return Watched(counted_job("deepfm", tmp_path, **{"workers": 2, "shards": 2, **options}))


def network_took_each_step_once(job):
    last = checkpoints(job.job.out)[-1]
    return read_arrays(last / DENSE)["adam.steps"] == Checkpoint.load(last).course.steps == 101 * job.passes


@pytest.mark.parametrize("reached", [0, 1])
def test_a_worker_that_dies_between_its_pushes_counts_once_and_is_fenced(ray, tmp_path, monkeypatch, reached):
    """It has been in the all-reduce, and `reached` so many of the two shards. Later it wakes and tries the rest."""
    job, send, armed, woken, sent = watched(tmp_path), client.send, [], threading.Event(), []

    def send_or_die(link, op, *rest):
        if op == Op.PUSH and armed and link is armed[0].task._crew.client._links[reached]:
            armed.pop().die()
            woken.wait()
            sent.append(op)
        send(link, op, *rest)

    monkeypatch.setattr(client, "send", send_or_die)
    with job.running() as before:
        armed.append(zombie := ray[before.workers[0]])
        after = job.settled(task=1)
        woken.set()
        until(lambda: sent)
        with pytest.raises(ConnectionError):
            client.ShardClient(zombie.task._orders.contact, 0)
        assert after.shards == before.shards and after.workers[0].pid == before.workers[1].pid
    assert job.each_row_counted_once() and network_took_each_step_once(job)


def test_a_dead_shard_is_rebuilt_from_the_journals_or_else_the_job_goes_back(ray, tmp_path, monkeypatch):
    job = watched(tmp_path)
    with job.running() as heartbeat:
        ray[heartbeat.shards[1]].die()  # before any checkpoint
        job.settled(task=1)
        job.until(lambda now: now.saved_rows)
        ray[heartbeat.shards[0]].die()
        heartbeat = job.settled(task=2)
        ray[heartbeat.shards[0]].die(), ray[heartbeat.workers[0]].die()  # whose journal goes with it
        heartbeat = job.until(lambda now: now.recoveries["job"] == 1 and len(now.workers) == 2)
        monkeypatch.setattr(crew, "JOURNAL_BYTES", 0)
        job.until(lambda now: now.rows > heartbeat.rows + 40)
        ray[heartbeat.shards[1]].die()
        job.until(lambda now: sum(now.recoveries.values()) > sum(heartbeat.recoveries.values()))
    assert job.each_row_counted_once() and network_took_each_step_once(job)


@pytest.mark.parametrize("mode", ["sync", "stale", "async"])
def test_assignments_move_tasks_and_change_the_crew_without_losing_a_step(ray, tidewise, tmp_path, mode):
    job = watched(tmp_path, mode=mode)
    job.assign(workers=[Seat(node="b"), Seat(node="c")], stable=["a"])
    with job.running() as heartbeat:
        assert [task.node for task in (*heartbeat.workers, *heartbeat.shards)] == [*"bcaa"]
        job.assign(workers=[Seat(node="b"), Seat(node="c")], stable=["a", "c"], leaving=["a", "b"])
        heartbeat = job.settled(migration=3)
        assert {task.node for task in (*heartbeat.workers, *heartbeat.shards)} == {"c"}
        job.assign(workers=[Seat(share=1), Seat(share=2, threads=2), Seat(share=5)], every_s=0)
        heartbeat = job.settled(migration=3)
        assert [task.share for task in heartbeat.workers] == pytest.approx([0.125, 0.25, 0.625])
        assert [task.threads for task in heartbeat.workers] == [1, 2, 1]
        job.until(lambda now: now.saved_rows % 801)
        (tmp_path / "assignment.json").write_text("{")
        job.until(lambda now: now.rows > heartbeat.rows + 100)
    assert job.each_row_counted_once() and network_took_each_step_once(job)
    if mode == "sync":
        fit(replace(job.job, out=tmp_path / "calm", epochs=job.passes, workers=1, shards=None))
        scores = [predicted(tidewise, tmp_path / name, job.job.data) for name in ("m", "calm")]
        np.testing.assert_allclose(*scores, atol=1e-5)


def test_with_nowhere_to_go_it_saves_and_an_evicted_task_does_not_bounce_back(ray, tmp_path):
    job = watched(tmp_path, workers=1, shards=1)
    job.assign(workers=[Seat(node="b")])
    with job.running() as heartbeat:
        ray[heartbeat.workers[0]].host._noticed = True
        assert job.settled(migration=1).workers[0].node != "b"
        job.assign(workers=[Seat()], leaving=[*"abc"])
        job.until(lambda now: now.saved_rows % 801)
        job.assign(workers=[Seat()], gone=[*"abc"])
        assert not job.until(lambda now: now.state == "recovering" and not now.shards).workers
        job.assign(workers=[Seat()])
        job.until(lambda now: now.recoveries["job"])
    assert job.each_row_counted_once()


def test_a_slow_worker_gets_fewer_rows_and_a_stopped_one_is_left_out_until_it_wakes(ray, tmp_path, monkeypatch):
    job, fields, slow = watched(tmp_path), worker.Trainer.fields, []

    def slowly(trainer, batch, rows):
        if slow and trainer is slow[0].task._trainer:
            time.sleep(0.03 * batch.tokens.rows)
            slow[0].awake.wait()
        return fields(trainer, batch, rows)

    monkeypatch.setattr(worker.Trainer, "fields", slowly)
    monkeypatch.setattr(pace, "WINDOW_S", 0.2)
    with job.running() as heartbeat:
        slow.append(ray[heartbeat.workers[1]])
        heartbeat = job.until(lambda now: now.workers[1].share < 0.25)
        assert heartbeat.workers[1].rows_per_s < heartbeat.workers[0].rows_per_s
        monkeypatch.setattr(supervisor, "STALLED_S", 1.5)
        slow[0].awake.clear()
        job.until(lambda now: len(now.workers) == 1 and now.recoveries["task"])
        slow[0].awake.set()
        job.until(lambda now: [task.pid for task in now.workers] == [task.pid for task in heartbeat.workers])
    assert job.each_row_counted_once()


def test_a_job_that_keeps_dying_at_one_step_ends(ray, tmp_path, monkeypatch):
    def die(task, *_):
        next(actor for actor in ray.actors if actor.task is task).die()
        raise ConnectionError

    monkeypatch.setattr(worker.WorkerTask, "_pushing", die)
    with pytest.raises(ChildProcessError, match="8 times without getting further"):
        fit(counted_job("lr", tmp_path, shards=1))
    assert all(actor.dead for actor in ray.actors)


def test_a_bad_row_on_one_worker_stops_all_and_is_named(ray, tidewise, tmp_path, monkeypatch):
    monkeypatch.setattr("tidewise.data.stream.log.BLOCK_ROWS", 200)
    rows = clicks(600)
    rows[500]["click"] = "maybe"
    data = write(tmp_path / "log.csv", rows)
    status, _, error = tidewise("train", "lr", data, "--out", tmp_path / "m", "--workers", 2, "--mode", "stale")
    assert status == 2 and "line 502: click is 'maybe'" in error and all(actor.dead for actor in ray.actors)
