"""Reading ahead of the learner."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Generic, Self, TypeVar

Item = TypeVar("Item")

QUEUED_STEPS = 64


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
