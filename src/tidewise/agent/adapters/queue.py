"""Lets requests into the application a slice at a time, so that the event loop keeps reading its sockets.

Left alone, a loop runs every request of a turn before it looks for more. The queue then builds unseen in
the kernel, and a new connection, which needs several turns (uvloop accepts one a turn), waits many times
as long as the rest. Here the queue is in plain sight and in order of arrival, and health checks go past it.
"""

import asyncio
from collections import deque

from tidewise.agent.measure.clocks import clock_ms
from tidewise.agent.module import Module

SLICE = 0.04  # in targets
QUIET_MS = 0.08  # a turn this short accepted and parsed nothing
QUIET_TURNS = 2
SHARE = 4.0  # whatever else the loop does, requests get this many times as long


class AdmissionQueue:
    def __init__(self, loop: asyncio.AbstractEventLoop, module: Module) -> None:
        self.loop, self._module = loop, module
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._running = False
        self._each_ms = self._slice_ms  # how long a request holds the loop
        self._count = 0  # requests in the last slice
        self._began_ms = self._ended_ms = self._turned_ms = self._inline_ms = 0.0

    @property
    def _slice_ms(self) -> float:
        return SLICE * self._module.pace_ms

    async def wait(self) -> None:
        turn = self.loop.create_future()
        self._waiting.append(turn)
        if not self._running:
            self._running, self._began_ms = True, clock_ms()
            self._release(0.0)
        self._module.load.behind += 1
        try:
            await turn
        finally:
            self._module.load.behind -= 1

    def unseen_ms(self, now_ms: float) -> float:
        """Where the kernel won't say: a request that joins a queue came in, on average, halfway through a slice."""
        return (now_ms - self._began_ms) / 2 if self._waiting and self._ended_ms > self._began_ms else 0.0

    def _release(self, gap_ms: float) -> None:
        # Callbacks run in order, so exactly the released requests run between these two.
        self.loop.call_soon(self._begin)
        self._count = min(len(self._waiting), max(1, round(max(self._slice_ms, SHARE * gap_ms) / self._each_ms)))
        for _ in range(self._count):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
        self.loop.call_soon(self._end)

    def _begin(self) -> None:
        self._began_ms = clock_ms()

    def _end(self) -> None:
        self._ended_ms = self._turned_ms = clock_ms()
        self._inline_ms = self._module.load.inline_ms
        self.loop.call_soon(self._listen, 0)

    def _listen(self, quiet_turns: int) -> None:
        now_ms = clock_ms()
        quiet_turns = quiet_turns + 1 if now_ms - self._turned_ms < QUIET_MS else 0
        self._turned_ms, gap_ms = now_ms, now_ms - self._ended_ms
        if quiet_turns < QUIET_TURNS and gap_ms < self._slice_ms / 2:
            self.loop.call_soon(self._listen, quiet_turns)
            return
        # Some middleware runs the handler in a task of its own, a turn or two later. That work is the slice's.
        spilled_ms = min(self._module.load.inline_ms - self._inline_ms, gap_ms)
        self._each_ms = max((self._ended_ms - self._began_ms + spilled_ms) / self._count, self._each_ms / 2, 1e-3)
        if self._waiting:
            self._release(gap_ms - spilled_ms)
        else:
            self._running = False
