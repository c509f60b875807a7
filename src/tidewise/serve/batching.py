"""Running requests through a graph together, as far as their deadline allows."""

import asyncio
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.features.pooling import Tokens
from tidewise.features.scorer import Scorer

MAX_WAITING_ROWS = 200_000
INLINE_S = 0.002  # a run this short costs less on the event loop than the handover to a thread
SMOOTHING = 0.1


class FullError(Exception):
    """More rows are waiting than could be answered in any useful time."""


class Waiting(NamedTuple):
    scorer: Scorer
    tokens: Tokens
    due_s: float
    answer: asyncio.Future[Array]


class Batcher:
    """Nothing waits for company. What has queued up by the time of a run goes into it, while that keeps the oldest
    request on time. If it is late anyway, the run is as large as is efficient, which clears the queue soonest."""

    def __init__(self, target_s: float) -> None:
        self._target_s, self._queue, self._rows = target_s, deque[Waiting](), 0
        self._thread, self._row_s = ThreadPoolExecutor(1), 0.0
        self._running: asyncio.Task[None] | None = None

    async def scores(self, scorer: Scorer, tokens: Tokens, arrived_s: float) -> Array:
        if self._rows + tokens.rows > MAX_WAITING_ROWS:
            raise FullError
        answer: asyncio.Future[Array] = asyncio.get_running_loop().create_future()
        self._queue.append(Waiting(scorer, tokens, arrived_s + self._target_s, answer))
        self._rows += tokens.rows
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._drain())
        return await answer

    async def _drain(self) -> None:
        while self._queue:
            batch = self._take()
            scorer, tokens, start_s = batch[0].scorer, _joined([each.tokens for each in batch]), time.monotonic()
            try:
                if 0 < self._row_s * tokens.rows < INLINE_S:
                    scores = scorer(tokens)
                else:
                    scores = await asyncio.get_running_loop().run_in_executor(self._thread, scorer, tokens)
            except Exception as error:
                for each in batch:
                    if not each.answer.done():
                        each.answer.set_exception(error)
                continue
            row_s = (time.monotonic() - start_s) / max(tokens.rows, 1)
            self._row_s += (row_s - self._row_s) * (SMOOTHING if self._row_s else 1)
            for each in batch:
                own, scores = scores[: each.tokens.rows], scores[each.tokens.rows :]
                if not each.answer.done():  # its client may have gone
                    each.answer.set_result(own)
            await asyncio.sleep(0)  # let those replies out

    def _take(self) -> list[Waiting]:
        batch = [first := self._queue.popleft()]
        rows, room = first.tokens.rows, float(first.scorer.step)
        if self._row_s and (in_time := (first.due_s - time.monotonic()) / self._row_s) >= rows:
            room = min(room, in_time)
        while self._queue and self._queue[0].scorer is first.scorer and rows + self._queue[0].tokens.rows <= room:
            batch.append(self._queue.popleft())
            rows += batch[-1].tokens.rows
        self._rows -= rows
        return batch


def _joined(parts: list[Tokens]) -> Tokens:
    if len(parts) == 1:
        return parts[0]
    starts = np.append(0, np.concatenate([np.diff(part.starts) for part in parts]).cumsum())
    return Tokens(starts, *(np.concatenate([part[column] for part in parts]) for column in (1, 2, 3)))
