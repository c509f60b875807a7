"""How long a request waited before the application saw it. Timing the handler shows none of this."""

import os
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_LAST_DATA_RECV = struct.Struct("52xI")  # tcpi_last_data_recv in Linux's struct tcp_info, in ms
_CLOCK_MONOTONIC_COARSE = 6  # ticks with the kernel's timer, as that field does
_TICK_MS = 1000 * time.clock_getres(_CLOCK_MONOTONIC_COARSE) if sys.platform == "linux" else 0.0

DESCRIPTORS = 4096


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
