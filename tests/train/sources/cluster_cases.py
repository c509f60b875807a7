"""A cluster whose processes share no disk. `test_stores.py` runs these where the only network is loopback."""

import os
import shlex
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from testbed.ray_cluster import local_cluster
from tests.train.logs import clicks, predicted, write
from tests.train.watched import Watched, counted_job
from tidewise.cli.stores import mirrored
from tidewise.contracts.assignment import Seat


@pytest.fixture
def address(store, tmp_path):
    """Each of its workers and shards finds an empty disk of its own where the mirrors are."""
    (disk := Path(os.environ["XDG_CACHE_HOME"])).mkdir()
    python = tmp_path / "python"
    mounting = shlex.quote(f'mount -t tmpfs none {disk} && exec {sys.executable} "$@"')
    python.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {mounting} python "$@"\n')
    python.chmod(0o755)
    with local_cluster(runtime_env={"py_executable": str(python)}) as (found, _):
        import ray

        (disk / "here").touch()
        assert not ray.get(ray.remote(lambda: (disk / "here").exists()).remote())
        yield found


def test_training_and_resuming_give_what_one_process_gives(tidewise, store, address, tmp_path):
    store.put("log.csv", write(tmp_path / "log.csv", clicks(900)).read_bytes())
    for model, flags in (("lr", ["--shards", 2]), ("gbdt", [])):
        for epochs in (1, 2):
            out, more = f"{store.url}/{model}", ["--resume", "--epochs", epochs]
            status, _, error = tidewise(
                "train", model, f"{store.url}/log.csv", "--out", out, *more, *flags, "--address", address
            )
            assert status == 0 and ("Going on" in error) == (epochs > 1), error
            tidewise("train", model, "log.csv", "--out", model, *more)
        assert tidewise("predict", out, "log.csv", "--out", "scores.csv")[0] == 0
        np.testing.assert_allclose(
            np.loadtxt("scores.csv", skiprows=1), predicted(tidewise, Path(model), "log.csv"), atol=1e-5
        )
        assert not [key for key in store.keys(model) if ".draft" in key]


def test_a_shard_moves_and_dead_tasks_are_replaced(store, address, tmp_path, monkeypatch):
    for name in ("STALLED_S", "HALTING_S"):
        monkeypatch.setattr(f"tidewise.train.runners.elastic.supervisor.{name}", 60)  # a busy machine is no stall
    local = counted_job(
        "fm", tmp_path, shards=1, resume=True, address=address, settings={"optimizer": "adam", "batch": 8}
    )
    store.put("log.csv", local.data.read_bytes())
    with mirrored(replace(local, data=Path(f"{store.url}/log.csv"), out=Path(f"{store.url}/m"))) as stored:
        job = Watched(stored)
        job.folder = tmp_path
        job.assign(workers=[Seat()])
        with job.running():
            os.kill(job.until(lambda now: now.saved_rows).shards[0].pid, signal.SIGTERM)
            moved = job.settled(migration=1)
            for task in (*moved.workers, *moved.shards):
                os.kill(task.pid, signal.SIGKILL)
            job.until(
                lambda now: now.recoveries["job"] and now.state == "training" and now.saved_rows > moved.saved_rows
            )
        assert job.each_row_counted_once()
