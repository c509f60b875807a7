"""What keeps the workers of a shard in step."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tidewise.contracts.arrays import Array

OBSERVER = -1


class Clocks:
    """A worker's clock counts its pushes. It may run `staleness` steps ahead of the slowest; with None, any number.

    At 0, a step's pushes wait for each other and become one, so the result is that of one worker with all the rows.
    A worker that leaves holds nobody back, unless the clocks are of a numbered `generation`. Those start at `step`,
    wait for all their workers until they are fenced, and drop pushes for the steps that are `applied` already.
    """

    def __init__(
        self,
        workers: int,
        staleness: int | None,
        apply: Callable[[Array, Array], None],
        generation: int = 0,
        step: int = 0,
        applied: int = 0,
    ) -> None:
        self._workers, self._staleness, self._apply = workers, staleness, apply
        self._clocks, self._floor, self._present = dict.fromkeys(range(workers), step), step, set[int]()
        self._held: dict[int, dict[int, tuple[Array, Array]]] = defaultdict(dict)
        self._moved, self.generation, self._applied, self._fenced = threading.Condition(), generation, applied, False
        self._terms, self._sums, self._rounds = dict[int, Array](), np.zeros(0), 0
        self._halt_at = math.inf

    def join(self, worker: int) -> None:
        with self._moved:
            if worker != OBSERVER:
                if not self._moved.wait_for(lambda: worker not in self._present, 1.0):
                    raise ValueError(f"worker {worker} has a client already; close that one first")
                self._present.add(worker)
                self._clocks.setdefault(worker, max([self._floor, *(step + 1 for step in self._held)]))

    def leave(self, worker: int) -> None:
        with self._moved:
            if not self.generation:
                self._present.discard(worker)
                self._clocks.pop(worker, None)
                self._advance()

    def halt(self) -> None:
        """From the first step that no worker can have pulled for."""
        with self._moved:
            self._halt_at = min(self._halt_at, max(self._clocks.values()) + 1 + (self._staleness != 0))

    def halts(self, worker: int, early: int) -> bool:
        return worker != OBSERVER and self._clocks[worker] + early >= self._halt_at

    def fence(self) -> int:
        """Nothing more is applied or answered. Returns the number of steps that are in the table."""
        with self._moved:
            self._fenced = True
            self._moved.notify_all()
            return max(self._floor, self._applied)

    def wait(self, worker: int, early: int = 0) -> int:
        """Until the table is fresh enough for the worker's step. Returns how far the slowest worker is behind it."""
        with self._moved:
            if worker == OBSERVER or self._staleness is None:
                self._until(lambda: True)
                return 0
            needed = self._clocks[worker] + early - self._staleness
            self._until(lambda: self._floor >= needed)
            return self._clocks[worker] - self._floor

    def push(self, worker: int, keys: Array, gradients: Array) -> None:
        with self._moved:
            self.wait(worker)
            if worker == OBSERVER or self._staleness != 0:
                self._apply(keys, gradients)
            elif self._clocks[worker] >= self._applied:
                self._held[self._clocks[worker]][worker] = keys, gradients
            if worker != OBSERVER:
                self._clocks[worker] += 1
                self._advance()

    def sum(self, worker: int, terms: Array) -> Array:
        with self._moved:
            self._terms[worker], rounds = terms, self._rounds
            if len(self._terms) == self._workers:
                self._sums = np.sum([self._terms.pop(each) for each in range(self._workers)], axis=0)
                self._rounds += 1
                self._moved.notify_all()
            self._until(lambda: self._rounds > rounds)
            return self._sums

    def _until(self, condition: Callable[[], bool]) -> None:
        self._moved.wait_for(lambda: self._fenced or condition())
        if self._fenced:
            raise ConnectionAbortedError

    def _advance(self) -> None:
        floor = min(self._clocks.values(), default=max([self._floor, *(step + 1 for step in self._held)]))
        for step in sorted(step for step in self._held if step < floor):
            pushes = [push for _, push in sorted(self._held.pop(step).items())]  # in one order, for the same sums
            self._apply(*(np.concatenate(part) for part in zip(*pushes, strict=True)))
        self._floor = floor
        self._moved.notify_all()
