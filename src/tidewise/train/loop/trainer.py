"""One worker's loop. It is the same alone, on Ray and under `torchrun`: only its group and its store differ."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts import checkpoint as stored
from tidewise.contracts.arrays import Array, read_arrays, write_arrays
from tidewise.contracts.checkpoint import Checkpoint, Course
from tidewise.contracts.position import Position
from tidewise.contracts.spec import Spec
from tidewise.contracts.stores import mirror
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import EmbeddingStore
from tidewise.train.job import Job, Start
from tidewise.train.learner import Batch
from tidewise.train.loading.ahead import Ahead
from tidewise.train.loading.loader import BatchLoader, Step
from tidewise.train.loading.shuffling import FOLDER as SHUFFLED
from tidewise.train.loading.stepping import fields_of, row_gradients
from tidewise.train.loop.checkpointing import Checkpointer
from tidewise.train.loop.progress import Progress
from tidewise.train.loop.stopping import EarlyStopping
from tidewise.train.objectives.objective import weight_of
from tidewise.train.recipes import learner_of
from tidewise.train.settings import settings_of

MEETING_STEPS, MEETING_S = 32, 0.5  # workers agree at least so often on progress, on saving and on stopping
MAX_EPOCHS, ENOUGH_ROWS = 50, 3_000_000  # unless told otherwise, no pass starts after either
PATIENCE, SHORT_PATIENCE = 3, 7  # passes after the best one; short ones are cheap, and their losses noisy
SHORT_STEPS = 200
CURVE_GROWTH = 1.05  # a point of the loss curve when the rows have grown so much, which bounds their number


class Point(NamedTuple):
    """Between two steps: with the network's state, all that a worker needs to go on from there."""

    checkpoint: Checkpoint
    saved: Path | None  # the last checkpoint on disk
    ahead: bool = False  # the network has learned the next step already, and the table may not have
    unsaved_s: float = 0.0  # since then


@dataclass
class StepTotals:
    """Since the workers last met."""

    loss: float = 0.0
    weight: float = 0.0
    rows: float = 0.0
    waiting_s: float = 0.0
    table_s: float = 0.0


class Trainer:
    def __init__(self, job: Job, start: Start, group: Group, store: EmbeddingStore) -> None:
        self._job, self._group, self._store, self._start = job, group, store, start.checkpoint
        self.spec, self.settings = start.checkpoint.spec, settings_of(start.checkpoint.settings)
        self.position, self.course = start.checkpoint.position, start.checkpoint.course.model_copy(deep=True)
        self.learner = learner_of(job.model, self.spec, self.settings, job.threads_each(group.size))
        self.loader = BatchLoader(
            self.spec, self.settings.batch, self.settings.seed, job.held_share, group, job.teacher, job.out / SHUFFLED
        )
        self._checkpointer, self._met_s = Checkpointer(job, group, start.folder), time.monotonic()
        self._own, self._since_point, self._meeting_steps = StepTotals(), np.zeros(2), 1
        self._ahead, self._before = False, list[tuple[Position, int]]()
        self._held: list[Batch] | None = None
        self.last_save: tuple[int, float, float] | None = None
        self.own_rows, self.own_s = 0, 0.0
        """What this worker has learned, and how long that took without its waits for others."""
        if start.folder:
            mirror.pull(start.folder)
            self.learner.restore(read_arrays(start.folder / stored.DENSE))
            if group.rank == 0:
                store.load(start.folder)
        group.barrier()

    @property
    def saved(self) -> Path | None:
        """The last checkpoint on disk."""
        return self._checkpointer.last

    def take_over(self, point: Point, state: Mapping[str, Array] | None) -> None:
        """For a trainer that was made with the point's checkpoint. Without `state` the network stays as it is."""
        if state is not None:
            self.learner.restore(state)
        self._checkpointer.last, self._ahead = point.saved, point.ahead
        self._checkpointer.saved_s -= point.unsaved_s

    def points(self) -> list[Point]:
        """Where it is, and where it was a step ago, in case a shard never got all of that step."""
        unsaved_s, course = time.monotonic() - self._checkpointer.saved_s, self.course
        now = Point(self.checkpoint(), self.saved, self._ahead, unsaved_s)
        for position, rows in self._before:
            earlier = course.model_copy(update={"steps": course.steps - 1, "rows": rows})
            return [
                now,
                now._replace(
                    checkpoint=self._start.model_copy(update={"position": position, "course": earlier}), ahead=True
                ),
            ]
        return [now]

    def run(self) -> Path | None:
        """Passes until the validation loss stops falling. Returns the last checkpoint, or None if asked to stop."""
        job, log = self._job, self.loader.log(self._job.data)
        if not self.course.steps:
            self.loader.shuffle(log, self.position)
            self._validation()  # a bad row among them fails now, and not after a pass
        while self.course.epochs == self.position.epoch or self._wants_more():
            if self.course.epochs > self.position.epoch:
                self.position = self.position.model_copy(update={"epoch": self.course.epochs, "taken": 0})
            if not self.learn(self.loader.steps(log, self.position)):
                self.save()
                return None
            if not self.course.rows:
                raise InputError(f"{job.data} has too few rows to hold any out; use --holdout 0")
            course = self.course.model_copy(update={"epochs": self.course.epochs + 1}, deep=True)
            course.validation_loss += [(course.rows, loss) for loss in self._validate()]
            self.save(course, best=not _idle_passes(course))
            self._group.note(Progress(course.epochs - 1, 1.0, math.nan, course.model_copy(deep=True), self.last_save))
        return self.saved

    def learn(self, steps: Iterable[Step]) -> bool:
        """False if it stopped early, because it was asked to."""
        self._met_s = time.monotonic()
        with Ahead(steps) as ahead:
            for step, following in pairwise(chain(ahead, [None])):
                assert step is not None
                self._learn(step, following and following.batch)
                if following is None or self.course.steps % self._meeting_steps == 0:
                    self._own.waiting_s, ahead.waited_s = ahead.waited_s, 0.0
                    if self._meet(step.done, ending=following is None):
                        return False
        return True

    def save(self, course: Course | None = None, best: bool = False) -> None:
        """All workers call this at the same step.

        A trainer takes `course` for its own only once it is on disk, so one that is cut short here tries again.
        """
        start_s, course = time.monotonic(), course or self.course
        self._store.flush()
        state = self.learner.state()  # a model that is split over the workers needs them all for this

        def write(draft: Path) -> None:
            self._store.save(draft)
            write_arrays(draft / stored.DENSE, state)

        self._checkpointer.save(self.checkpoint().model_copy(update={"course": course}), write, best)
        self.course, self._met_s = course, time.monotonic()
        self.last_save = course.rows, time.time(), self._met_s - start_s

    def checkpoint(self) -> Checkpoint:
        return self._start.model_copy(update={"position": self.position, "course": self.course})

    def _learn(self, step: Step, following: Batch | None) -> None:
        start_s, batch, tokens = time.perf_counter(), step.batch, step.batch.tokens
        rows = self._store.pull(batch.keys)
        if following:
            self._store.prefetch(following.keys)
        pulled_s, reducing_s = time.perf_counter(), self._group.reducing_s
        learned = {name: each.copy() for name, each in self.learner.state().items()} if self._ahead else None
        loss, gradient = self.learner.step(self.fields(batch, rows), batch, self._group)
        if learned is not None:
            self.learner.restore(learned)
        self._ahead, self._before, self.position = False, [(self.position, self.course.rows)], step.position
        self.course.steps += 1
        self.course.rows += step.rows
        sums = row_gradients(batch, gradient)
        pushing_s = time.perf_counter()
        self._store.push(batch.keys, sums)
        self._own.loss += loss
        self._own.weight += weight_of(batch.targets)
        self._own.rows += tokens.rows
        self._own.table_s += pulled_s - start_s + time.perf_counter() - pushing_s
        self.own_rows += tokens.rows
        self.own_s += time.perf_counter() - pulled_s - (self._group.reducing_s - reducing_s)

    def fields(self, batch: Batch, rows: Array) -> Array:
        return fields_of(batch, rows, self.spec.fields)

    def _meet(self, done: float, ending: bool) -> bool:
        """Add up what the workers did since they last met. True if one of them was asked to stop."""
        group, course = self._group, self.course
        own, reducing_s, self._own, group.reducing_s = self._own, group.reducing_s, StepTotals(), 0.0
        due = self._checkpointer.due and not self._job.follow
        flags = due or group.saving.is_set(), group.stopping.is_set()
        *totals, reducing_s, took_s, saving, stopping = group.sum(
            *astuple(own), reducing_s, time.monotonic() - self._met_s, *flags
        )
        total, now_s = StepTotals(*totals), time.monotonic()
        self.own_s += own.waiting_s
        step_s = took_s / group.size * self.settings.batch / total.rows
        self._meeting_steps = 2 ** int(math.log2(min(max(MEETING_S / step_s, 1), MEETING_STEPS)))
        course.seconds, self._met_s = course.seconds + now_s - self._met_s, now_s
        course.waiting_s += total.waiting_s / group.size
        course.table_s += total.table_s / group.size
        course.reducing_s += reducing_s / group.size
        self._since_point += total.loss, total.weight
        recent = float(self._since_point[0] / (self._since_point[1] or 1))
        if not course.training_loss or course.rows >= CURVE_GROWTH * course.training_loss[-1][0]:
            course.training_loss.append((course.rows, recent))
            self._since_point[:] = 0
        group.note(
            Progress(
                self.position.epoch, done, float(total.loss / (total.weight or 1)), course.model_copy(), self.last_save
            )
        )
        if saving and not stopping and not ending:
            group.saving.clear()
            self.save()
        return bool(stopping)

    def _validation(self) -> list[Batch]:
        if self._held is None:
            job = self._job
            self._held = self.loader.validation(
                self.loader.log(job.validation or job.data), bool(job.validation), self.position
            )
        return self._held

    def _validate(self) -> list[float]:
        """The mean loss, if there are any rows to judge by."""
        held = self._validation()
        self._store.flush()
        self._group.barrier()
        loss = sum(self.learner.loss(self.fields(batch, self._store.peek(batch.keys)), batch) for batch in held)
        total, weight = self._group.sum(loss, sum(weight_of(batch.targets) for batch in held))
        return [float(total / weight)] if weight else []

    def _wants_more(self) -> bool:
        course, most, before = self.course, self._job.epochs, self.position.first_epoch
        if most and most <= before:  # all went to earlier rows, and the new ones get as many
            most += before
        usual = MAX_EPOCHS if course.validation_loss and course.rows < enough_rows(self.spec) else 1
        if course.epochs >= (most or before + usual):
            return False
        return _idle_passes(course) < (SHORT_PATIENCE if course.steps < SHORT_STEPS * course.epochs else PATIENCE)


def enough_rows(spec: Spec) -> int:
    """Clicks are soon learned by heart. Numbers and grades go on gaining from more passes."""
    return ENOUGH_ROWS * (1 if all(each.kind == "classes" for each in spec.labels) else 10)


def _idle_passes(course: Course) -> int:
    return EarlyStopping(loss for _, loss in course.validation_loss).idle
