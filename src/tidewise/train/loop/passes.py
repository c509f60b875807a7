"""The course of a training that holds its data in memory, and whose model runs its own passes."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.checkpoint import Checkpoint
from tidewise.contracts.stores import mirror
from tidewise.train.distributed.group import Group, launched
from tidewise.train.job import Job, Start
from tidewise.train.loop.checkpointing import Checkpointer
from tidewise.train.loop.progress import Progress
from tidewise.train.loop.stopping import EarlyStopping
from tidewise.train.outcome import StoppedError


def refuse_launchers(job: Job) -> None:
    if launched():
        raise InputError(f"{job.model} does not run under torchrun or mpirun; use --workers")


def stopped(job: Job) -> StoppedError:
    return StoppedError(f"stopped at a checkpoint in {job.out}; go on with --resume")


class Passes:
    """Every worker has one, and makes the same calls."""

    def __init__(self, job: Job, start: Start, group: Group, first: int = 1) -> None:
        """No pass before the `first` can stay the best."""
        self._job, self._group, self._start = job, group, start.checkpoint
        self.course, self._counted_s = start.checkpoint.course.model_copy(deep=True), time.monotonic()
        losses: list[float | None] = [loss for _, loss in self.course.validation_loss]
        self._stopping = EarlyStopping(losses or [None] * self.course.epochs, first)
        self._checkpointer = Checkpointer(job, group, start.folder)
        if start.folder:
            mirror.pull(start.folder)

    @property
    def best(self) -> int:
        """The number of passes after which the validation loss was lowest; without one, the last."""
        return self._stopping.best

    def count(self, rows: int, training_loss: float | None, validation_loss: float | None) -> None:
        """One more pass is done."""
        course, now_s = self.course, time.monotonic()
        course.epochs, course.rows = course.epochs + 1, course.rows + rows
        course.seconds, self._counted_s = course.seconds + now_s - self._counted_s, now_s
        course.training_loss += [] if training_loss is None else [(course.rows, training_loss)]
        course.validation_loss += [] if validation_loss is None else [(course.rows, validation_loss)]
        self._stopping.add(validation_loss)

    def wants_more(self, most: int, patience: int) -> bool:
        return self.course.epochs < (self._job.epochs or most) and self._stopping.idle < patience

    def report(self, done: float = 1.0, rows: int = 0, loss: float = np.nan) -> None:
        """Within a pass, give its figures so far."""
        course = self.course.model_copy()
        course.rows, course.seconds = course.rows + rows, course.seconds + time.monotonic() - self._counted_s
        self._group.note(Progress(course.epochs - (not rows), done, loss, course))

    def meet(self, write: Callable[[Path], None], done: float = 1.0, rows: int = 0, loss: float = np.nan) -> bool:
        """Report progress, and save if that is due. False if asked to stop."""
        self.report(done, rows, loss)
        saving, stopping = self._group.sum(self._checkpointer.due, self._group.stopping.is_set())
        if saving or stopping:
            self.save(write)
        return not stopping

    def save(self, write: Callable[[Path], None], best: bool = False) -> None:
        self._checkpointer.save(self.checkpoint(), write, best)

    def checkpoint(self) -> Checkpoint:
        return self._start.model_copy(update={"course": self.course})
