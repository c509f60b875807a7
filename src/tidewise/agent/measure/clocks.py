"""The agent's clock, and the kernel's record of how long a request waited before the application saw it."""

import socket
import struct
import sys
import time
from time import perf_counter
from typing import Any

_LAST_DATA_RECV = struct.Struct("52xI")  # tcpi_last_data_recv in Linux's struct tcp_info, in ms
_CLOCK_MONOTONIC_COARSE = 6  # ticks with the kernel's timer, as that field does
_TICK_MS = 1000 * time.clock_getres(_CLOCK_MONOTONIC_COARSE) if sys.platform == "linux" else 0.0


def clock_ms() -> float:
    """Monotonic, so that a step of the wall clock changes nothing."""
    return perf_counter() * 1000.0


def socket_wait_ms(connection: Any) -> float | None:
    """Time since the kernel received the request's last bytes, accept queue included; None if it won't say."""
    if sys.platform != "linux" or connection is None:
        return None
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECV.size)
        return max(0.0, float(_LAST_DATA_RECV.unpack(info)[0]) - _TICK_MS / 2)
    except (OSError, struct.error):  # not TCP, or closed already
        return None
