"""Choosing what a training that follows its log learns next."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.position import Mark, Part, Position
from tidewise.data.stream.blocks import Block
from tidewise.data.stream.log import ChangedError, Log
from tidewise.data.stream.pipe import Pipe
from tidewise.train.distributed.group import Group
from tidewise.train.job import Job
from tidewise.train.loading.loader import Step
from tidewise.train.loading.shuffling import FOLDER as SHUFFLED
from tidewise.train.loop.trainer import Trainer

LOPSIDED_ROWS = 1000  # so many with one label are not learned until some with the other have come
SORTED_RUN = 10_000  # rows on end of one label, and as many of the other, do not come by chance


class Follower:
    """It learns in rounds. A round is all the rows that had come when it began, shuffled together."""

    def __init__(self, job: Job, trainer: Trainer, log: Log, group: Group) -> None:
        self._job, self._trainer, self._log, self._group = job, trainer, log, group
        self._keys = {*trainer.loader.columns, ""}
        kinds = [each.kind for each in trainer.spec.labels]
        self._classifies, self._waiting = "item" not in trainer.spec.towers and kinds[:1] == ["classes"], False
        self._classes, self._long_runs = set[float](), dict[float, int]()
        self.fault: InputError | None = None
        """A bad row, which ends the following once the blocks before it are learned."""
        if (position := trainer.position).held_among:  # a run that did not follow left it
            learned = trainer.course.epochs > position.first_epoch
            self._begin(position.ends if learned else position.marks)

    @property
    def ended(self) -> bool:
        if isinstance(self._log, Pipe):
            return self._log.ended or bool(self.fault)
        return bool(self.fault) and not self._trainer.position.parts

    def learn(self) -> None:
        """For about `--every` seconds, or until the round ends."""
        trainer, log = self._trainer, self._log
        if isinstance(log, Pipe):
            blocks = self._checked(log.take())
            trainer.learn(step for block in blocks for step in trainer.loader.steps_in(block, trainer.position))
            return
        if not trainer.position.parts:
            self._gather()
        if not trainer.position.parts:
            return
        try:
            with suppress(InterruptedError):
                trainer.learn(_for(self._job.every_s, trainer.loader.steps(log, trainer.position)))
        except ChangedError as error:
            self._group.note(f"{error}; looking at the log again")
            self._begin(trainer.position.marks)
        if trainer.position.taken == trainer.position.rows:
            self._begin(trainer.position.ends)
            shutil.rmtree(self._job.out / SHUFFLED, ignore_errors=True)

    def _gather(self) -> None:
        self._classes.clear()
        marks, blocks = self._log.unread(self._trainer.position.marks)
        parts = self._log.parts(self._checked(blocks))
        lopsided = self._classifies and len(self._classes) == 1 and sum(part.rows for part in parts) >= LOPSIDED_ROWS
        if lopsided and not self._waiting:
            self._group.note(f"The new rows in {self._job.data} all have one label; waiting for some with the other")
        self._waiting = lopsided
        self._begin(marks, () if lopsided or self._group.stopping.is_set() else parts)

    def _begin(self, marks: dict[str, Mark], parts: tuple[Part, ...] = ()) -> None:
        epochs = self._trainer.course.epochs
        self._trainer.position = Position(epoch=epochs, first_epoch=epochs, marks=marks, parts=parts)

    def _checked(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Up to the first with a bad row. Once rows are shuffled, no mark could say which came before that one."""
        try:
            for block in blocks:
                labels = self._trainer.loader.labels(block)
                self._classes.update(np.unique(labels).tolist() if self._classifies else ())
                if self._classifies and isinstance(self._log, Pipe):
                    self._refuse_sorted(block, labels)
                if block.source.layout.kind == "json" and not self._job.spec:
                    self._tell_of_keys(block)
                yield block
                if self._group.stopping.is_set():
                    return
        except InputError as error:
            self.fault = error

    def _refuse_sorted(self, block: Block, labels: Array) -> None:
        """Standard input cannot be read again, so its rows are shuffled only within a block."""
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        for label in labels[starts[np.diff(starts, append=len(labels)) >= SORTED_RUN]].tolist():
            if self._long_runs.get(1 - label, block.start.rows) < block.start.rows:
                raise InputError("standard input is sorted by its label; give the log as a file, which is shuffled")
            self._long_runs.setdefault(label, block.start.rows)

    def _tell_of_keys(self, block: Block) -> None:
        block.find_columns()
        if new := sorted(block.source.places.keys() - self._keys):
            self._keys.update(new)
            keys = ", ".join(repr(key[:40]) for key in new[:30])
            self._group.note(f"The model has no feature for {keys} in {block.source.path}; only a new model can have")


def _for(seconds: float, steps: Iterator[Step]) -> Iterator[Step]:
    """Steps until the end of the first bucket that ends after so long."""
    end_s = time.monotonic() + seconds
    for step in steps:
        yield step
        if step.ends_bucket and time.monotonic() > end_s:
            return
