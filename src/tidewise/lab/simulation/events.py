"""The simulator's clock: actions, run in order of time."""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any


class Events:
    def __init__(self) -> None:
        self.now_ms = 0.0
        self._heap: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order, self._finishing = count(), False

    def at(self, time_ms: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._heap, (time_ms, next(self._order), action, arguments))

    def repeat(self, action: Callable[[], float], first_s: float = 0.0) -> None:
        """`action` returns the seconds until it is to run again."""

        def run() -> None:
            if not self._finishing:
                self.at(self.now_ms + 1000 * action(), run)

        self.at(self.now_ms + 1000 * first_s, run)

    def finish(self) -> None:
        """Run all that is left, without what repeats."""
        self._finishing = True
        self.run_until(math.inf)

    def run_until(self, end_ms: float) -> None:
        heap = self._heap
        while heap and heap[0][0] < end_ms:
            self.now_ms, _, action, arguments = heapq.heappop(heap)
            action(*arguments)
        self.now_ms = end_ms
