"""A job's side of `contracts.assignment`. Without a scheduler, nothing is read or written."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tidewise._errors import InputError
from tidewise.contracts.assignment import FOLDER_VARIABLE, Assignment, Heartbeat
from tidewise.train.distributed.group import Group
from tidewise.train.job import Job
from tidewise.train.loop.progress import Progress
from tidewise.train.loop.trainer import ENOUGH_ROWS, MAX_EPOCHS

READ_S, WRITE_S = 0.1, 1.0


class Scheduler:
    def __init__(self, job: Job, launcher: Group) -> None:
        self._folder = Path(os.environ[FOLDER_VARIABLE]) if os.environ.get(FOLDER_VARIABLE) else None
        self._assignment = given = (self._folder and Assignment.read(self._folder)) or Assignment()
        self.job = replace(
            job,
            resume=job.resume or given.resume,
            address=job.address or given.address,
            shards=given.shards or job.shards,
            workers=len(given.workers) if given.workers and not job.follow else job.workers,
        )
        self._launcher, self._refused, self.present = launcher, "", bool(self._folder)
        self.seated = bool(given.workers) and not job.follow
        self.say: Callable[[Any], None] = launcher.note
        self._read_s = self._written_s = -math.inf
        self._since = 0, 0.0
        self.heartbeat = Heartbeat(at_s=0, state="starting", epochs=job.epochs)

    def assignment(self) -> Assignment:
        """The last good one."""
        if self._folder and time.monotonic() - self._read_s >= READ_S:
            self._read_s = time.monotonic()
            try:
                self._assignment = Assignment.read(self._folder) or self._assignment
            except InputError as error:
                if self._refused != str(error):
                    self.say(f"Keeping the last assignment: {error}")
                self._refused = str(error)
        return self._assignment

    def tell(self, urgent: bool = True, **changes: Any) -> None:
        before, self.heartbeat = self.heartbeat, self.heartbeat.model_copy(update=changes)
        if self._folder and ((urgent and self.heartbeat != before) or time.monotonic() - self._written_s >= WRITE_S):
            self._written_s = time.monotonic()
            with suppress(InputError, OSError):  # the scheduler's full disk must not end the job
                self.heartbeat.model_copy(update={"at_s": time.time()}).write(self._folder)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """To the launcher's notes."""
        self._launcher.note, state = self._note, "failed"
        self.tell(state="starting")
        try:
            yield
            state = "trained"
        except InterruptedError:
            state = "stopped"
            raise
        finally:
            self._launcher.note = self.say
            self.tell(state=state, workers=(), shards=())

    def _note(self, note: Any) -> None:
        self.say(note)
        if isinstance(note, Progress):
            job, course, passes = self.job, note.course, max(note.epoch + note.done, 1e-9)
            judged = job.held_share or job.validation
            most = job.epochs or (min(math.ceil(ENOUGH_ROWS * passes / course.rows), MAX_EPOCHS) if judged else 1)
            changes: dict[str, Any] = {
                "epoch": note.epoch,
                "done": note.done,
                "whole_done": min(passes / most, 1),
                "rows": course.rows,
            }
            rows, seconds = course.rows - self._since[0], course.seconds - self._since[1]
            if rows <= 0 or not 0 < seconds < WRITE_S or not self.heartbeat.rows_per_s:
                changes["rows_per_s"] = rows / seconds if min(rows, seconds) > 0 else self.heartbeat.rows_per_s
                self._since = course.rows, course.seconds
            changes |= dict(zip(("saved_rows", "saved_at_s", "saving_s"), note.saved or (), strict=False))
            self._launcher.every_s = self.assignment().every_s
            self.tell(urgent=False, **changes)
