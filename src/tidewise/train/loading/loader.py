"""The data loader. Each worker has its own reader, which fills a bounded queue from a thread.

Every worker finds the same buckets, shuffles them alike and cuts the same steps. It then parses only its own rows of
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
from tidewise.contracts.model import Bundle
from tidewise.contracts.position import Position
from tidewise.contracts.spec import Spec
from tidewise.contracts.stores import mirror
from tidewise.data.stream.blocks import Block
from tidewise.data.stream.log import Log
from tidewise.data.stream.mixing import Mixture
from tidewise.data.stream.parsing import Parser
from tidewise.features import index
from tidewise.features.pooling import Tokens
from tidewise.features.transform import Transform
from tidewise.train.distributed.group import Group
from tidewise.train.learner import Batch
from tidewise.train.loading.shuffling import ShuffledLog
from tidewise.train.loading.stepping import joined, taken

Item = TypeVar("Item")

QUEUED_STEPS = 64
PARSED_CELLS = 2**17  # at a time: enough to hide Python's part, and few enough for the cache
MAX_VALIDATION_ROWS = 500_000
TEACHER_SHARE = 0.7  # of a distilled model's target; the rest is the label


class Step(NamedTuple):
    batch: Batch
    position: Position  # after it
    done: float  # of this pass
    rows: int  # of all workers
    ends_bucket: bool


class BatchLoader:
    """A large log's shuffled copy goes in `scratch`, which workers share, or else in the system's temporary folder."""

    def __init__(
        self,
        spec: Spec,
        batch: int,
        seed: int,
        holdout: float,
        group: Group,
        teacher: Path | None = None,
        scratch: Path | None = None,
    ) -> None:
        self._scratch, self._header = scratch, spec.header
        self._whole: tuple[Log, Position] | None = None
        self._shuffled: tuple[Log, ShuffledLog] | None = None
        self._parser, self._transform = Parser(spec), Transform(spec)
        self._batch, self._seed, self._holdout, self._group = batch, seed, holdout, group
        self.columns, self._teacher = self._parser.columns, None
        if teacher:
            from tidewise.scoring.scorer import Scorer

            mirror.pull(teacher, deep=False)
            bundle = Bundle.load(teacher)
            self._teacher = Parser(bundle.spec, labelled=False), Scorer(teacher, bundle, float32=True)
            self.columns = list(dict.fromkeys(self.columns + bundle.spec.columns))

    def log(self, path: Path) -> Log:
        mirror.pull(path)
        return Log(path, self.columns, header=self._header)

    def shuffle(self, log: Log, position: Position) -> list[int]:
        """Make the shuffled copy now, if the log needs one. Returns the rows of each bucket."""
        return self._shuffled_log(log, self._placed(log, position)).counts(self._group.stopping)

    def steps(self, log: Log, position: Position) -> Iterator[Step]:
        """The rest of a pass over the position's parts or, if it has none, over all that lies past its marks."""
        position = self._placed(log, position)
        shuffled, counts = self._shuffled_log(log, position), self.shuffle(log, position)
        done, end, total = position.taken, 0, sum(counts)
        for number in np.random.default_rng([self._seed, position.epoch]).permutation(len(counts)).tolist():
            if done < (end := end + counts[number]):
                rows = np.random.default_rng([self._seed, position.epoch, number]).permutation(counts[number])
                for batch in self.batches(shuffled.bucket(number), rows[done - end :], taught=True):
                    count = min(self._batch, end - done)
                    done += count
                    yield Step(batch, position.model_copy(update={"taken": done}), done / total, count, done == end)

    def steps_in(self, block: Block, position: Position) -> Iterator[Step]:
        """Of a block that cannot be read again, and so does not move the position."""
        rows = np.random.default_rng([self._seed, position.epoch, block.start.rows]).permutation(len(block))
        for first, batch in zip(range(0, len(rows), self._batch), self.batches(block, rows, taught=True), strict=True):
            yield Step(batch, position, 0.0, min(self._batch, len(rows) - first), first + self._batch >= len(rows))

    def validation(self, log: Log, everything: bool, position: Position | None = None) -> list[Batch]:
        """This worker's part of the rows that were held out, or of a sample of a log that is kept for judging."""
        if everything:
            whole = Position().over(log.parts(log.blocks()))
            held = ShuffledLog(log, whole, [self._parser], 0, 1.0, None, MAX_VALIDATION_ROWS).held()
        elif self._holdout:
            held = self._shuffled_log(log, self._placed(log, position or Position())).held()
        else:
            return []
        return list(self.batches(held, np.random.default_rng(0).permutation(len(held))))

    def labels(self, block: Block) -> Array:
        """It parses every cell, and so raises now what learning the rows would."""
        step, labels = max(PARSED_CELLS // len(self.columns), 1), [np.zeros(0, np.float32)]
        for first in range(0, len(block), step):
            rows = np.arange(first, min(first + step, len(block)))
            own, *_ = [parser(block, rows) for parser in self._parsers]
            labels.append(own.labels)
        return np.concatenate(labels)

    def batches(self, block: Block | Mixture, rows: Array, taught: bool = False) -> Iterator[Batch]:
        rank, bounds = self._group.rank, np.cumsum([0, *self._group.shares])
        low, high = bounds[rank : rank + 2] / bounds[-1]
        steps = (rows[start : start + self._batch] for start in range(0, len(rows), self._batch))
        shares = [step[math.ceil(low * len(step)) : math.ceil(high * len(step))] for step in steps]
        together = max(int(PARSED_CELLS / (high - low) / self._batch / len(self.columns)), 1)
        for first in range(0, len(shares), together):
            own = np.concatenate(shares[first : first + together])
            tokens, labels = (
                self._read(block, own, taught) if isinstance(block, Block) else self._mix(block, own, taught)
            )
            start = 0
            for share in shares[first : first + together]:
                yield batch_of(tokens.between(start, start + len(share)), labels[start : start + len(share)])
                start += len(share)

    @property
    def _parsers(self) -> list[Parser]:
        return [self._parser, self._teacher[0]] if self._teacher else [self._parser]

    def _read(self, block: Block, rows: Array, taught: bool) -> tuple[Tokens, Array]:
        parsed = self._parser(block, rows)
        tokens, labels = self._transform(parsed), parsed.labels
        if self._teacher and taught:
            parser, scorer = self._teacher
            labels += TEACHER_SHARE * (scorer(scorer.transform(parser(block, rows))) - labels)
        return tokens, labels

    def _mix(self, mixture: Mixture, rows: Array, taught: bool) -> tuple[Tokens, Array]:
        read = [(*self._read(block, own, taught), places) for block, own, places in mixture.by_block(rows)]
        tokens, labels, places = zip(*read, strict=True)
        if len(read) == 1:
            return tokens[0], labels[0]
        order = np.concatenate(places).argsort()
        return taken(joined(tokens), order), np.concatenate(labels)[order]

    def _placed(self, log: Log, position: Position) -> Position:
        if position.parts:
            return position
        if self._whole is None or self._whole[0] is not log:
            self._whole = log, position.over(log.parts(log.unread(position.marks)[1]))
        return position.model_copy(update={"parts": self._whole[1].parts, "held_among": self._whole[1].held_among})

    def _shuffled_log(self, log: Log, position: Position) -> ShuffledLog:
        if self._shuffled is None or self._shuffled[0].path != log.path or not self._shuffled[1].covers(position):
            self._shuffled = log, ShuffledLog(log, position, self._parsers, self._seed, self._holdout, self._scratch)
        return self._shuffled[1]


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
