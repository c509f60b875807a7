"""A job that runs while a test plays its scheduler. Each row has an ID of its own, whose steps Adam counts."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from testbed.learned import learned_counts
from tests.train.logs import until, write
from tidewise.contracts.assignment import FOLDER_VARIABLE, Assignment, Heartbeat
from tidewise.contracts.checkpoint import Checkpoint, checkpoints
from tidewise.contracts.spec import Feature, Spec
from tidewise.contracts.target import Label
from tidewise.train.distributed.group import Group
from tidewise.train.job import Job
from tidewise.train.outcome import StoppedError
from tidewise.train.runners.fitting import fit

ROWS = 801


def counted_job(model, folder, **options):
    spec = Spec(label=Label(column="y", negative="0", positive="1"), features=(Feature(name="row", kind="id"),))
    (folder / "spec.json").write_text(spec.text())
    data = write(folder / "log.csv", [{"y": at % 2, "row": at} for at in range(ROWS)])
    settings = {"optimizer": "adam", "batch": 8, "dim": 2, "hidden": (4,), "bf16": False}
    options = {"holdout": 0, "epochs": 10**6, "threads": 1, "settings": settings, **options}
    return Job(model, data, folder / "m", spec=folder / "spec.json", **options)


class Watched:
    def __init__(self, job):
        self.job, self.folder, self.launcher, self._serial = job, job.out.parent, Group(), 0

    @contextmanager
    def running(self):
        """Until the block ends. One process then finishes the pass."""
        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
            patch.setenv(FOLDER_VARIABLE, str(self.folder))
            self.result = pool.submit(fit, self.job, self.launcher)
            try:
                yield self.until(lambda heartbeat: heartbeat.rows_per_s)
            finally:
                self.launcher.stopping.set()
            assert isinstance(self.result.exception(), StoppedError) and Heartbeat.read(self.folder).state == "stopped"
        self.passes = Checkpoint.load(checkpoints(self.job.out)[-1]).position.epoch + 1
        fit(replace(self.job, epochs=self.passes, resume=True, workers=1, shards=None, address=None))

    def assign(self, **fields):
        self._serial += 1
        Assignment(serial=self._serial, **fields).write(self.folder)

    def until(self, condition):
        def met():
            assert not self.result.done(), self.result.result()
            heartbeat = Heartbeat.read(self.folder)
            return heartbeat if heartbeat and condition(heartbeat) else None

        return until(met)

    def settled(self, migration=0, task=0, job=0):
        counts = {"migration": migration, "task": task, "job": job}
        heartbeat = self.until(
            lambda now: (
                sum(now.recoveries.values()) >= sum(counts.values())
                and (now.state, now.serial) == ("training", self._serial)
                and len(now.workers)
                == len((Assignment.read(self.folder) or Assignment()).workers or "a" * self.job.workers)
            )
        )
        assert heartbeat.recoveries == counts, heartbeat.recent
        return heartbeat

    def each_row_counted_once(self):
        counts = learned_counts(self.job.out)
        return len(counts) == ROWS and set(counts.values()) == {self.passes}
