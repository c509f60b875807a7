"""Measuring the time for which one block holds the scarce resource.

No single clock does it. Wall time counts other requests' work and waits on I/O, the thread's CPU time
misses native and pooled threads, and the process's CPU time counts everybody.
"""

import asyncio
import math
import time
from typing import ClassVar, NamedTuple
from weakref import WeakKeyDictionary

from tidewise.agent.request import Request


class Reading(NamedTuple):
    own_ms: float
    """The work of the block's own thread or task."""
    all_ms: float
    """With other threads' work. Alone, that is its cost. Else it is what was done since the last block ended,
    which is right when summed over blocks."""
    alone: bool = True
    inline: bool = False


class Meter:
    """The process's CPU time, cut into pieces at the end of each block."""

    def __init__(self) -> None:
        self.cut_ms = 0.0


class Turns:
    """Shows whether an event loop has turned, and so whether a block has awaited, with one callback at a time."""

    _of_loop: ClassVar["WeakKeyDictionary[asyncio.AbstractEventLoop, Turns]"] = WeakKeyDictionary()

    def __init__(self) -> None:
        self.count, self._watching = 0, False

    @classmethod
    def watch(cls) -> "Turns | None":
        """Count the next turn of this thread's loop, if it runs one."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return None
        if (turns := cls._of_loop.get(loop)) is None:
            turns = cls._of_loop[loop] = cls()
        if not turns._watching:
            turns._watching = True
            loop.call_soon(turns._turned)
        return turns

    def _turned(self) -> None:
        self.count, self._watching = self.count + 1, False


class Stopwatch:
    __slots__ = ("_held_ms", "_meter", "_process_ms", "_request", "_thread_ms", "_turn", "_turns")

    def __init__(self, meter: Meter, request: Request | None, now_ms: float, first: bool, inline: bool) -> None:
        """`first` says that no other block is open, and `inline` that this one is not expected to await."""
        self._meter, self._request = meter, request
        exclusive = request is not None and request.exclusive
        self._turns = None if exclusive else Turns.watch()
        self._turn = self._turns.count if self._turns else 0
        if exclusive or (inline and self._turns):  # the CPU clocks are system calls, and would not be needed
            self._process_ms = math.nan
            return
        self._held_ms = request.holding_ms(now_ms) if request and self._turns else None
        self._process_ms, self._thread_ms = 1000 * time.process_time(), 1000 * time.thread_time()
        if first:
            meter.cut_ms = self._process_ms

    def read(self, now_ms: float, wall_ms: float, alone: bool) -> Reading | None:
        """None if the block awaited against expectation."""
        request = self._request
        if (self._turns and self._turns.count == self._turn) or (request and request.exclusive):
            return Reading(wall_ms, wall_ms, inline=True)  # it held the loop, or the whole worker, throughout
        if math.isnan(self._process_ms):
            return None
        thread_ms = 1000 * time.thread_time() - self._thread_ms
        ended_ms = 1000 * time.process_time()
        process_ms = max(ended_ms - self._process_ms, thread_ms, 1e-6)
        piece_ms, self._meter.cut_ms = max(0.0, ended_ms - self._meter.cut_ms), ended_ms
        if not self._turns:
            # A thread that did most of the work did not hand any on; the rest is the server's.
            own_ms, whole_ms = thread_ms, thread_ms if 2 * thread_ms > process_ms else process_ms
        elif request and self._held_ms is not None and (held_ms := request.holding_ms(now_ms)) is not None:
            own_ms = min(held_ms - self._held_ms, thread_ms)
            whole_ms = own_ms + process_ms - thread_ms
            piece_ms = own_ms + piece_ms * (1 - thread_ms / process_ms)  # the loop's other work is not this block's
        else:  # a task that no adapter times
            own_ms, whole_ms = 0.0, process_ms
        return Reading(own_ms, min(wall_ms, whole_ms) if alone else piece_ms, alone)
