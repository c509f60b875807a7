"""The data loader. Each worker has its own reader, which fills a bounded queue from a thread.

Every worker finds the same blocks, shuffles them alike and cuts the same steps. It then parses only its own rows of
each step. So the steps do not depend on the number of workers, and one position holds for all of them.
"""

import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import Position
from tidewise.contracts.model import Bundle
from tidewise.contracts.spec import Spec
from tidewise.features import index
from tidewise.features.pooling import Tokens
from tidewise.features.transform import Transform
from tidewise.tables.blocks import Block
from tidewise.tables.log import Log
from tidewise.tables.parsing import Parser
from tidewise.train.group import Group
from tidewise.train.models import Batch

Item = TypeVar("Item")

QUEUED_STEPS = 64
PARSED_CELLS = 2**17  # at a time: enough to hide Python's part, and few enough for the cache
HELD_FROM_ROWS = 1_000_000  # rows are held out of these first ones only, so that reading them again is quick
MAX_VALIDATION_ROWS = 500_000
TEACHER_SHARE = 0.7  # of a distilled model's target; the rest is the label


class Step(NamedTuple):
    batch: Batch
    position: Position  # after it
    done: float  # of this pass
    rows: int  # of all workers


class BatchLoader:
    def __init__(
        self, spec: Spec, batch: int, seed: int, holdout: float, group: Group, teacher: Path | None = None
    ) -> None:
        self._parser, self._transform = Parser(spec), Transform(spec)
        self._batch, self._seed, self._holdout, self._group = batch, seed, holdout, group
        self.columns, self._teacher = self._parser.columns, None
        if teacher:
            from tidewise.features.scorer import Scorer

            bundle = Bundle.load(teacher)
            self._teacher = Parser(bundle.spec, labelled=False), Scorer(teacher, bundle, float32=True)
            self.columns = list(dict.fromkeys(self.columns + bundle.spec.columns))

    def steps(self, log: Log, position: Position) -> Iterator[Step]:
        """The rest of a pass."""
        before = sum(mark.rows for mark in position.marks.values())
        done = None
        for block in log.blocks(position.marks, position.block):
            name = log.name_of(block.source.path)
            rows = np.flatnonzero(~self._held(block, before))
            np.random.default_rng([self._seed, position.epoch, before]).shuffle(rows)
            inside = position.model_copy(update={"block": (name, len(block))})
            taken, before = position.taken * (position.block == inside.block), before + len(block)
            position = Position(epoch=position.epoch).model_copy(update={"marks": {**position.marks, name: block.end}})
            start = (block.done * block.start.rows / max(block.end.rows, 1)) if done is None else done
            for batch in self.batches(block, rows[taken:], taught=True):
                count = min(self._batch, len(rows) - taken)
                taken += count
                at = inside.model_copy(update={"taken": taken}) if taken < len(rows) else position
                yield Step(batch, at, start + (block.done - start) * taken / len(rows), count)
            done = block.done

    def validation(self, log: Log, everything: bool) -> list[Batch]:
        """This worker's part of the rows that were held out, or of all the rows of a log kept for that."""
        batches, before = list[Batch](), 0
        if everything or self._holdout:
            for block in log.blocks():
                rows = np.arange(len(block))
                rows = rows[: MAX_VALIDATION_ROWS - before] if everything else rows[self._held(block, before)]
                batches += self.batches(block, np.random.default_rng(0).permutation(rows))
                before += len(block)
                if before >= (MAX_VALIDATION_ROWS if everything else HELD_FROM_ROWS):
                    break
        return batches

    def _held(self, block: Block, before: int) -> Array:
        if before >= HELD_FROM_ROWS:
            return np.zeros(len(block), bool)
        ordinals = before + np.arange(len(block))
        return (index.shard_of(ordinals, 2**20) < self._holdout * 2**20) & (ordinals < HELD_FROM_ROWS)

    def batches(self, block: Block, rows: Array, taught: bool = False) -> Iterator[Batch]:
        rank, bounds = self._group.rank, np.cumsum([0, *self._group.shares])
        low, high = bounds[rank : rank + 2] / bounds[-1]
        steps = (rows[start : start + self._batch] for start in range(0, len(rows), self._batch))
        shares = [step[math.ceil(low * len(step)) : math.ceil(high * len(step))] for step in steps]
        together = max(int(PARSED_CELLS / (high - low) / self._batch / len(self.columns)), 1)
        for first in range(0, len(shares), together):
            own = np.concatenate(shares[first : first + together])
            parsed = self._parser(block, own)
            tokens, labels, start = self._transform(parsed), parsed.labels, 0
            if self._teacher and taught:
                parser, scorer = self._teacher
                labels += TEACHER_SHARE * (scorer(scorer.transform(parser(block, own))) - labels)
            for share in shares[first : first + together]:
                yield batch_of(tokens.between(start, start + len(share)), labels[start : start + len(share)])
                start += len(share)


def batch_of(tokens: Tokens, labels: Array) -> Batch:
    return Batch(tokens, *index.distinct(tokens.keys), labels)


class Ahead(Generic[Item]):
    """Runs a generator in a thread, some items ahead. What it raises is raised in order, where the items are taken."""

    def __init__(self, items: Iterable[Item], most: int = QUEUED_STEPS) -> None:
        self._queue: queue.Queue[tuple[Item] | BaseException] = queue.Queue(most)
        self._closed, self.waited_s = False, 0.0
        self._thread = threading.Thread(target=self._fill, args=(iter(items),), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        while self._thread.is_alive():
            with suppress(queue.Empty):
                self._queue.get(timeout=0.01)

    def __iter__(self) -> Iterator[Item]:
        while True:
            start_s = time.perf_counter()
            item = self._queue.get()
            self.waited_s += time.perf_counter() - start_s
            if isinstance(item, StopIteration):
                return
            if isinstance(item, BaseException):
                raise item
            yield item[0]

    def _fill(self, items: Iterator[Item]) -> None:
        try:
            while not self._closed:
                self._queue.put((next(items),))
        except BaseException as error:
            self._queue.put(error)
