"""A worker that outlives its generations. It keeps the network and its place in the log from one to the next."""

import errno
import socket
import time
from collections import deque
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import Checkpoint
from tidewise.features import index
from tidewise.train.distributed.cluster import node_address
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.client import Contact
from tidewise.train.embedding.sharing import MappedTables
from tidewise.train.embedding.store import LocalStore
from tidewise.train.embedding.wire import HaltedError
from tidewise.train.job import Job, Start
from tidewise.train.loop.progress import Progress
from tidewise.train.loop.trainer import Point, Trainer
from tidewise.train.runners.elastic.crew import Crew, Journal, Member, Orders
from tidewise.train.settings import settings_of

MAX_NOTES = 1000
UNREACHABLE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN)


class News(NamedTuple):
    generation: int
    notes: list[Progress]
    stepped_s: tuple[float, float] | None  # Unix times of the generation's first and last step
    own_rows: int
    own_s: float


class Ending(NamedTuple):
    finished: bool = False  # and not halted or cut off
    last: Path | None = None  # as `Trainer.run` gives it
    fault: str = ""


class WorkerTask:
    """`enlist`, `train` and `stand` are called in that order for each generation; `report` and `cut` at any time."""

    def __init__(self, job: Job, first: Checkpoint, split: bool) -> None:
        self._job, self._first, self._split = job, first, split
        self._journal, self._notes = Journal(), deque[Any](maxlen=MAX_NOTES)
        self._listener: socket.socket | None = None
        self._crew: Crew | None = None
        self._trainer: Trainer | None = None
        self._saved: Path | None = None
        self._stepped_s: tuple[float, float] | None = None

    def prepare(self) -> None:
        """Rehearse a step, so that libraries and kernels load while the others are still learning."""
        options = {**settings_of(self._first.settings).table(), "max_bytes": None}
        store = LocalStore(options, shared=self._job.shares_table)
        job = replace(self._job, follow=True, threads=1)  # which writes no checkpoint
        trainer = Trainer(job, Start(self._first, None), Group(), store)
        blocks = filter(None, trainer.loader.log(job.data).blocks())
        trainer.learn(islice(trainer.loader.steps_in(next(blocks), trainer.position), 1))
        index.find(index.index_of(keys := np.arange(2)), index.shard_of(keys, 2))
        if layout := store.layout():
            with suppress(OSError):
                MappedTables().read([layout], keys)
        if trainer.learner.state():
            import_module("torch.distributed")

    def listen(self) -> tuple[str, int]:
        self._listener = socket.create_server((node_address(self._job.trust_network), 0))
        return self._listener.getsockname()[:2]  # type: ignore[no-any-return]

    def enlist(self, orders: Orders, point: Point, state: Mapping[str, Array] | None, saved_steps: int) -> None:
        """Without `state`, the network has its first values."""
        self._crew, self._listener = Crew(orders, self._listener if orders.rank == 0 else None), None
        self._orders, self._point, self._state, self._trainer, self._stepped_s = orders, point, state, None, None
        self._journal.keep(saved_steps, point.checkpoint.course.steps)
        self._notes.clear()
        if orders.rank == 0:
            self._crew.note = self._notes.append

    def train(self) -> Ending:
        crew = self._crew
        assert crew is not None
        job = replace(self._job, threads=self._orders.threads)
        try:
            with closing(crew), Member(self._orders.contact, crew.rank, self._pushing) as crew.client:
                if crew.broken.done():
                    return Ending()
                if self._split:
                    crew.join()
                trainer = Trainer(job, Start(self._point.checkpoint, None), crew, crew.client)
                trainer.take_over(self._point, self._state)
                self._trainer, self._state, self._saved = trainer, None, trainer.saved
                with suppress(HaltedError):
                    return Ending(finished=True, last=trainer.run())
                crew.client.flush()
                return Ending()
        except OSError as error:
            if not isinstance(error, ConnectionError | TimeoutError) and error.errno not in UNREACHABLE:
                raise
            return Ending(fault=str(error))

    def cut(self, generation: int) -> None:
        if (crew := self._crew) and crew.generation <= generation and not crew.broken.done():
            crew.broken.set_result(None)
            if hasattr(crew, "client"):
                crew.client.cut()

    def report(self, generation: int, stopping: bool, saving: bool, every_s: float | None) -> News:
        crew, trainer = self._crew or Group(), self._trainer
        crew.every_s = every_s
        for event, wanted in ((crew.stopping, stopping), (crew.saving, saving)):
            if wanted and generation == crew.generation:
                event.set()
        notes = [self._notes.popleft() for _ in range(len(self._notes))]
        return News(
            crew.generation, notes, self._stepped_s, *((trainer.own_rows, trainer.own_s) if trainer else (0, 0))
        )

    def stand(self) -> tuple[list[Point], int, tuple[float, float] | None]:
        """Where it could go on from, the step from which its journal is whole, and when it stepped."""
        return self._trainer.points() if self._trainer else [self._point], self._journal.whole_from, self._stepped_s

    def state(self) -> Mapping[str, Array] | None:
        return self._trainer.learner.state() if self._trainer else self._state

    def replay(self, contact: Contact, rank: int, shard: int, shards: int, steps: range) -> None:
        """Push those steps again, to one new shard."""
        nothing = np.zeros(0, np.int64), np.zeros((0, contact.dim), np.float32)
        with Member(contact, rank) as client:
            for step in steps:
                keys, sums = self._journal.pushes.get(step, nothing)
                own = index.shard_of(keys, shards) == shard
                client.push(keys[own], sums[own])
            client.flush()

    def _pushing(self, keys: Array, sums: Array) -> None:
        trainer = self._trainer
        assert trainer is not None
        step, now_s = trainer.course.steps - 1, time.time()
        if trainer.saved != self._saved:
            self._saved = trainer.saved
            self._journal.keep(step, step)
        self._journal.add(step, keys, sums)
        self._stepped_s = self._stepped_s[0] if self._stepped_s else now_s, now_s
