"""What inference shares. It needs no PyTorch."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.images import MAX_SIDE, MIN_SIDE, PICTURES
from tidewise.scoring.scorer import session
from tidewise.vision.pictures import UnreadableError, Warn

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]
"""What is being done, how much of it is, and of how much."""

MAX_THREADS = 16


class Graph:
    """One thread for each call; calls may overlap."""

    def __init__(self, path: Path, *outputs: str) -> None:
        try:
            self._session, self._outputs = session(path.read_bytes()), list(outputs)
            self(np.zeros((64, 64, 3), np.uint8))
        except Exception as error:  # ONNX Runtime's errors have no other class in common
            raise InputError(f"{path} is not a graph from pictures to {' and '.join(outputs)}: {error}") from error

    def __call__(self, pixels: Array) -> list[Array]:
        return [output[0] for output in self._session.run(self._outputs, {PICTURES: pixels[None]})]


def checked_side(side: int) -> int:
    if not MIN_SIDE <= side <= MAX_SIDE:
        raise InputError(f"side is {side}; expected {MIN_SIDE} to {MAX_SIDE} pixels")
    return side


def cores() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, MAX_THREADS)


def each_readable(work: Callable[[Item], Result], items: Iterable[Item], warn: Warn) -> Iterator[tuple[Item, Result]]:
    """In order, on every core, a few items ahead. One whose picture cannot be read is named and passed over."""
    waiting, threads = deque[tuple[Item, Future[Result]]](), cores()

    def finished(keep: int) -> Iterator[tuple[Item, Result]]:
        while len(waiting) > keep:
            item, future = waiting.popleft()
            try:
                yield item, future.result()
            except UnreadableError as error:
                warn(f"Skipped {error}")

    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append((item, pool.submit(work, item)))
            yield from finished(2 * threads)
        yield from finished(0)
