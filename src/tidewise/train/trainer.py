"""One worker's loop. It is the same alone, on Ray and under `torchrun`: only its group and its store differ."""

import math
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts import checkpoint as stored
from tidewise.contracts.arrays import Array, read_arrays, write_arrays
from tidewise.contracts.checkpoint import Checkpoint, Course, Position
from tidewise.features.pooling import pool, unpool
from tidewise.tables.log import Log
from tidewise.train.feed import Ahead, Feed, Step
from tidewise.train.group import Group
from tidewise.train.job import Job, Start
from tidewise.train.models import Batch, learner_of, settings_of
from tidewise.train.store import Store

MEETING_STEPS = 32  # workers agree so often on progress, on saving and on stopping
MAX_EPOCHS, ENOUGH_ROWS = 50, 3_000_000  # unless told otherwise, no pass starts after either
PATIENCE, SHORT_PATIENCE = 3, 7  # passes after the best one; short ones are cheap, and their losses noisy
SHORT_STEPS = 200
LEAST_GAIN = 1e-4  # of the validation loss
CURVE_GROWTH = 1.05  # a point of the loss curve when the rows have grown so much, which bounds their number


class Progress(NamedTuple):
    epoch: int
    done: float  # of this pass
    loss: float
    course: Course


@dataclass
class Tally:
    """Since the workers last met."""

    loss: float = 0.0
    rows: float = 0.0
    waiting_s: float = 0.0
    table_s: float = 0.0


class Trainer:
    def __init__(self, job: Job, start: Start, group: Group, store: Store) -> None:
        self._job, self._group, self._store, self._start = job, group, store, start.checkpoint
        self.spec, self.settings = start.checkpoint.spec, settings_of(start.checkpoint.settings)
        self.position, self.course = start.checkpoint.position, start.checkpoint.course.model_copy(deep=True)
        self.learner = learner_of(job.model, self.spec, self.settings, job.threads_each(group.size))
        self.feed = Feed(self.spec, self.settings.batch, self.settings.seed, job.held_share, group, job.teacher)
        self.saved = start.folder
        self._saved_s = self._met_s = time.monotonic()
        self._own, self._since_point = Tally(), np.zeros(2)
        if start.folder:
            self.learner.restore(read_arrays(start.folder / stored.DENSE))
            if group.rank == 0:
                store.load(start.folder)
        group.barrier()

    def run(self) -> Path | None:
        """Passes until the validation loss stops falling. Returns the last checkpoint, or None if asked to stop."""
        job, course = self._job, self.course
        log = Log(job.data, self.feed.columns)
        held = self.feed.validation(Log(job.validation or job.data, self.feed.columns), bool(job.validation))
        while course.epochs == self.position.epoch or self._wants_more(bool(held)):
            if course.epochs > self.position.epoch:
                self.position = Position(epoch=course.epochs)
            if not self.learn(self.feed.steps(log, self.position)):
                self.save()
                return None
            if not course.rows:
                raise InputError(f"{job.data} has too few rows to hold any out; use --holdout 0")
            course.epochs += 1
            loss = self._validate(held)
            course.validation_loss += [(course.rows, loss)] if held else []
            self.save(best=not _passes_since_best(course))
            self._group.note(Progress(course.epochs - 1, 1.0, math.nan, course.model_copy(deep=True)))
        return self.saved

    def learn(self, steps: Iterable[Step]) -> bool:
        """False if it stopped early, because it was asked to."""
        self._met_s = time.monotonic()
        with Ahead(steps) as ahead:
            for step, following in pairwise(chain(ahead, [None])):
                assert step is not None
                self._learn(step.batch, following and following.batch)
                self.position = step.position
                self.course.steps += 1
                if following is None or self.course.steps % MEETING_STEPS == 0:
                    self._own.waiting_s, ahead.waited_s = ahead.waited_s, 0.0
                    if self._meet(step.done, ending=following is None):
                        return False
        return True

    def save(self, best: bool = False) -> None:
        """All workers call this at the same step. The checkpoint before it and the best one are kept."""
        self._store.flush()
        self._group.barrier()
        state = self.learner.state()  # a model that is split over the workers needs them all for this
        if self._group.rank == 0:
            folder, draft = stored.next_folder(self._job.out), stored.new_draft(self._job.out)
            self.course.best = folder.name if best else self.course.best
            self._store.save(draft)
            write_arrays(draft / stored.DENSE, state)
            self.checkpoint().commit(draft, folder)
            stored.prune(self._job.out, {folder.name, (self.saved or folder).name, self.course.best})
            self.saved = folder
        self.saved, self.course.best = self._group.gather((self.saved, self.course.best))[0]
        self._saved_s = self._met_s = time.monotonic()

    def checkpoint(self) -> Checkpoint:
        return self._start.model_copy(update={"position": self.position, "course": self.course})

    def _learn(self, batch: Batch, following: Batch | None) -> None:
        start_s = time.perf_counter()
        rows = self._store.pull(batch.keys)
        if following:
            self._store.prefetch(following.keys)
        pulled_s = time.perf_counter()
        loss, gradient = self.learner.step(self.fields(batch, rows), batch, self._group)
        tokens = batch.tokens
        sums = unpool(tokens.starts, tokens.fields, tokens.weights, batch.places, gradient, len(rows))
        pushing_s = time.perf_counter()
        self._store.push(batch.keys, sums)
        self._own.loss += loss
        self._own.rows += tokens.rows
        self._own.table_s += pulled_s - start_s + time.perf_counter() - pushing_s

    def fields(self, batch: Batch, rows: Array) -> Array:
        tokens, fields = batch.tokens, np.zeros((batch.tokens.rows, self.spec.fields, self.settings.dim), np.float32)
        pool(tokens.starts, tokens.fields, tokens.weights, batch.places, rows, fields)
        return fields

    def _meet(self, done: float, ending: bool) -> bool:
        """Add up what the workers did since they last met. True if one of them was asked to stop."""
        group, course = self._group, self.course
        own, reducing_s, self._own, group.reducing_s = self._own, group.reducing_s, Tally(), 0.0
        due = time.monotonic() - self._saved_s > self._job.every_s and not self._job.follow
        *totals, reducing_s, saving, stopping = group.sum(*astuple(own), reducing_s, due, group.stopping.is_set())
        total, now_s = Tally(*totals), time.monotonic()
        course.rows += int(total.rows)
        course.seconds, self._met_s = course.seconds + now_s - self._met_s, now_s
        course.waiting_s += total.waiting_s / group.size
        course.table_s += total.table_s / group.size
        course.reducing_s += reducing_s / group.size
        self._since_point += total.loss, total.rows
        recent = float(self._since_point[0] / self._since_point[1])
        if not course.training_loss or course.rows >= CURVE_GROWTH * course.training_loss[-1][0]:
            course.training_loss.append((course.rows, recent))
            self._since_point[:] = 0
        group.note(Progress(self.position.epoch, done, float(total.loss / total.rows), course.model_copy()))
        if saving and not stopping and not ending:
            self.save()
        return bool(stopping)

    def _validate(self, held: list[Batch]) -> float:
        self._store.flush()
        self._group.barrier()
        loss = sum(self.learner.loss(self.fields(batch, self._store.peek(batch.keys)), batch) for batch in held)
        total, rows = self._group.sum(loss, sum(len(batch.labels) for batch in held))
        return float(total / max(rows, 1))

    def _wants_more(self, validated: bool) -> bool:
        course, most = self.course, self._job.epochs
        if course.epochs >= (most or (MAX_EPOCHS if validated and course.rows < ENOUGH_ROWS else 1)):
            return False
        return _passes_since_best(course) < (SHORT_PATIENCE if course.steps < SHORT_STEPS * course.epochs else PATIENCE)


def _passes_since_best(course: Course) -> int:
    best, idle = math.inf, 0
    for _, loss in course.validation_loss:
        best, idle = (loss, 0) if loss < best * (1 - LEAST_GAIN) else (best, idle + 1)
    return idle
