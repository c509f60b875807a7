"""How long a request waited before the application saw it. Timing the handler shows none of this."""

import asyncio
import os
import socket
import struct
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

_LAST_DATA_RECV = struct.Struct("52xI")  # tcpi_last_data_recv in Linux's struct tcp_info, in ms
_CLOCK_MONOTONIC_COARSE = 6  # ticks with the kernel's timer, as that field does
_TICK_MS = 1000 * time.clock_getres(_CLOCK_MONOTONIC_COARSE) if sys.platform == "linux" else 0.0

DESCRIPTORS = 4096
LONG_TURN_MS = 0.5
WATCHED_TURNS = 3  # from readable socket to running handler, asyncio takes up to this many turns


def clock_ms() -> float:
    """Monotonic, so that a step of the wall clock changes nothing."""
    return time.perf_counter() * 1000


def socket_wait_ms(connection: Any) -> float | None:
    """Time since the kernel received the request's last bytes, accept queue included; None if it won't say."""
    if sys.platform != "linux" or connection is None:
        return None
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECV.size)
        return max(0.0, float(_LAST_DATA_RECV.unpack(info)[0]) - _TICK_MS / 2)
    except (OSError, struct.error):  # not TCP, or closed already
        return None


def reserve_descriptors() -> None:
    """Grow the table of open files now, by opening one high number and closing it again.

    In a process with threads, Linux stalls for 10 to 20 ms each time that table doubles. Left to itself it
    does so several times in the first moments of a surge, as the new connections arrive.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), Path(os.devnull).open("rb") as file:
            os.close(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, min(DESCRIPTORS, os.sysconf("SC_OPEN_MAX")) - 1))


class Turns:
    """Counts and times an event loop's turns, with one callback that stops soon after the loop goes quiet."""

    def __init__(self) -> None:
        self.count = 0
        self._began_ms: deque[float] = deque(maxlen=WATCHED_TURNS)
        self._left = self._turns = 0

    def watch(self, loop: asyncio.AbstractEventLoop, turns: int) -> None:
        if not self._left:
            self._began_ms.clear()
            self._began_ms.append(clock_ms())
            loop.call_soon(self._turned, loop)
        self._left, self._turns = max(self._left, turns), max(self._turns if self._left else 0, turns)

    def wait_ms(self, now_ms: float) -> float:
        """At most how long a request that reaches the application now has waited for a busy loop."""
        return now_ms - self._began_ms[0] if self._left else 0.0

    def _turned(self, loop: asyncio.AbstractEventLoop) -> None:
        now_ms = clock_ms()
        self.count += 1
        busy = self._turns > 1 and now_ms - self._began_ms[-1] > LONG_TURN_MS
        self._left = self._turns if busy else self._left - 1
        self._began_ms.append(now_ms)
        if self._left:
            loop.call_soon(self._turned, loop)


_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, Turns] = WeakKeyDictionary()


def watch_loop(turns: int) -> Turns | None:
    """Watch this thread's event loop, if it runs one, for at least so many more turns."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    if (watcher := _turns.get(loop)) is None:
        watcher = _turns[loop] = Turns()
    watcher.watch(loop, turns)
    return watcher
