"""Lets requests into the application a slice at a time, so that the event loop keeps reading its sockets.

Left alone, a loop runs every request of a turn before it looks for more. The queue then builds unseen in
the kernel, and a new connection, which needs several turns (uvloop accepts one a turn), waits many times
as long as the rest. Here the queue is in plain sight and in order of arrival, and health checks go past it.
"""

import asyncio
from collections import deque

from tidewise.agent.backlog import clock_ms

SLICE = 0.04  # in targets
QUIET_MS = 0.08  # a turn this short accepted and parsed nothing
QUIET_TURNS = 2
SHARE = 4.0  # whatever else the loop does, requests get this many times as long


class Turnstile:
    def __init__(self, loop: asyncio.AbstractEventLoop, target_ms: float) -> None:
        self.loop, self._slice_ms = loop, SLICE * target_ms
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._running = False
        self._each_ms = self._slice_ms  # how long a request holds the loop before it first awaits
        self._mark_ms = self._ended_ms = 0.0

    def wait(self) -> asyncio.Future[None]:
        turn = self.loop.create_future()
        self._waiting.append(turn)
        if not self._running:
            self._running = True
            self._release(0.0)
        return turn

    def _release(self, gap_ms: float) -> None:
        # Callbacks run in order, so exactly the released requests run between these two.
        self.loop.call_soon(self._begin)
        count = min(len(self._waiting), max(1, round(max(self._slice_ms, SHARE * gap_ms) / self._each_ms)))
        for _ in range(count):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        self.loop.call_soon(self._end, count)

    def _begin(self) -> None:
        self._mark_ms = clock_ms()

    def _end(self, count: int) -> None:
        self._ended_ms = now_ms = clock_ms()
        self._each_ms = max((now_ms - self._mark_ms) / count, self._each_ms / 2, 1e-3)
        self._mark_ms = now_ms
        self.loop.call_soon(self._listen, 0)

    def _listen(self, quiet_turns: int) -> None:
        now_ms = clock_ms()
        quiet_turns = quiet_turns + 1 if now_ms - self._mark_ms < QUIET_MS else 0
        self._mark_ms = now_ms
        if quiet_turns < QUIET_TURNS and now_ms - self._ended_ms < self._slice_ms / 2:
            self.loop.call_soon(self._listen, quiet_turns)
        elif self._waiting:
            self._release(now_ms - self._ended_ms)
        else:
            self._running = False
