"""Each worker's speed, and the shares that keep a slow one from holding the rest back."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from tidewise.train.job import Job
from tidewise.train.runners.elastic import placement
from tidewise.train.runners.elastic.tasks import Task

WINDOW_S = 1.5
WINDOWS = 3  # in a row must be out of balance, so that a hiccup shifts nothing


class Place(NamedTuple):
    share: float
    threads: int


class Pace:
    def __init__(self, job: Job, batch: int) -> None:
        self._job, self._batch, self.step_s = job, batch, 1.0
        self._weights = dict[Task, float]()  # the speeds by which the shares were last set
        self.restart([])

    def restart(self, crew: Sequence[Task]) -> None:
        self._marks = dict.fromkeys(crew, (0, 0.0))
        self._latest, self._begun_s, self._uneven = dict(self._marks), time.monotonic(), 0
        self._weights = {task: weight for task, weight in self._weights.items() if not task.dead}

    def places(self, crew: Sequence[Task], even: bool) -> dict[Task, Place]:
        given = [task.seat.share for task in crew if task.seat.share]
        speeds = [0.0 if even else self._weights.get(task, 0.0) for task in crew]
        shares = placement.normal(given) if len(given) == len(crew) and not even else placement.by_speed(speeds)
        return {
            task: Place(share, task.seat.threads or self._job.threads_each(len(crew)))
            for task, share in zip(crew, shares, strict=True)
        }

    def hear(self, task: Task, rows: int, seconds: float) -> None:
        """A worker's own rows and time, since its generation began."""
        self._latest[task], passed_s = (rows, seconds), time.monotonic() - self._begun_s
        learned = {
            each: (rows - self._marks[each][0], s - self._marks[each][1]) for each, (rows, s) in self._latest.items()
        }
        if passed_s < max(WINDOW_S, 4 * self.step_s * all(mark[0] for mark in self._marks.values())):
            return
        if not all(min(each) > 0 for each in learned.values()):
            return
        total = sum(rows for rows, _ in learned.values())
        self.step_s, self._marks, self._begun_s = passed_s * self._batch / total, dict(self._latest), time.monotonic()
        for each, (own_rows, own_s) in learned.items():
            each.speed = own_rows / own_s
        shares, speeds = [rows / total for rows, _ in learned.values()], [each.speed for each in learned]
        self._uneven = 0 if placement.balanced(shares, speeds, self.step_s, self._batch) else self._uneven + 1
        if self._uneven >= WINDOWS:
            self._weights = dict(zip(learned, speeds, strict=True))
