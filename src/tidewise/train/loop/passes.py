"""What the models that hold their data in memory share: the output folder, workers, checkpoints and the bundle."""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts import checkpoint as stored
from tidewise.contracts.arrays import Array, write_arrays
from tidewise.contracts.checkpoint import Checkpoint
from tidewise.contracts.model import Bundle
from tidewise.train.distributed.group import Group, launched
from tidewise.train.export.bundle import bundle_of
from tidewise.train.job import Job, Start
from tidewise.train.loop.trainer import LEAST_GAIN, Progress
from tidewise.train.outcome import StoppedError


def refuse_launchers(job: Job) -> None:
    if launched():
        raise InputError(f"{job.model} does not run under torchrun or mpirun; use --workers")


def stopped(job: Job) -> StoppedError:
    return StoppedError(f"stopped at a checkpoint in {job.out}; go on with --resume")


def bundle_with(out: Path, checkpoint: Checkpoint, graph: bytes, keys: Array, rows: Array, **more: Any) -> Bundle:
    """Write the files of a bundle whose table is in memory. It is not yet published."""
    with TemporaryDirectory(dir=out, prefix=".draft") as scratch:
        write_arrays(Path(scratch, stored.table_file(0)), {"keys": keys, "rows": rows.astype(np.float32, copy=False)})
        sized = checkpoint.model_copy(update={"settings": {**checkpoint.settings, "dim": rows.shape[1]}})
        return bundle_of(out, sized, graph, Path(scratch)).model_copy(update=more)


class Passes:
    """The course of a training, and its checkpoints. Every worker has one, and makes the same calls."""

    def __init__(self, job: Job, start: Start, group: Group) -> None:
        self._job, self._group, self._start, self.saved = job, group, start.checkpoint, start.folder
        self.course = start.checkpoint.course.model_copy(deep=True)
        self._counted_s = self._saved_s = time.monotonic()
        self.best, self._least = 0, np.inf
        """The number of passes after which the validation loss was lowest; without one, the last."""
        for number, (_, loss) in enumerate(self.course.validation_loss, 1):
            self._rank(number, loss)
        self.best = self.best or self.course.epochs

    def count(self, rows: int, training_loss: float | None, validation_loss: float | None) -> None:
        """One more pass is done."""
        course, now_s = self.course, time.monotonic()
        course.epochs, course.rows = course.epochs + 1, course.rows + rows
        course.seconds, self._counted_s = course.seconds + now_s - self._counted_s, now_s
        course.training_loss += [] if training_loss is None else [(course.rows, training_loss)]
        course.validation_loss += [] if validation_loss is None else [(course.rows, validation_loss)]
        self._rank(course.epochs, validation_loss)

    def wants_more(self, most: int, patience: int) -> bool:
        return self.course.epochs < (self._job.epochs or most) and self.course.epochs - self.best < patience

    def forget_best(self) -> None:
        self._least = np.inf

    def report(self, done: float = 1.0, rows: int = 0, loss: float = np.nan) -> None:
        """Within a pass, give its figures so far."""
        course = self.course.model_copy()
        course.rows, course.seconds = course.rows + rows, course.seconds + time.monotonic() - self._counted_s
        self._group.note(Progress(course.epochs - (not rows), done, loss, course))

    def meet(self, write: Callable[[Path], None], done: float = 1.0, rows: int = 0, loss: float = np.nan) -> bool:
        """Report progress, and save if that is due. False if asked to stop."""
        self.report(done, rows, loss)
        due = time.monotonic() - self._saved_s > self._job.every_s
        saving, stopping = self._group.sum(due, self._group.stopping.is_set())
        if saving or stopping:
            self.save(write)
        return not stopping

    def save(self, write: Callable[[Path], None], best: bool = False) -> None:
        """The first worker has `write` fill a draft folder."""
        self._group.barrier()
        if self._group.rank == 0:
            folder, draft = stored.next_folder(self._job.out), stored.new_draft(self._job.out)
            write(draft)
            self.course.best = folder.name if best else self.course.best
            self.checkpoint().commit(draft, folder)
            stored.prune(self._job.out, {folder.name, (self.saved or folder).name, self.course.best})
            self.saved = folder
        self._group.barrier()
        self._saved_s = time.monotonic()

    def checkpoint(self) -> Checkpoint:
        return self._start.model_copy(update={"course": self.course})

    def _rank(self, number: int, loss: float | None) -> None:
        if loss is None or loss < self._least * (1 - LEAST_GAIN):
            self.best, self._least = number, np.inf if loss is None else loss
