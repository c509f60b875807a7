"""Frames between a client and a shard. They bypass Ray, whose calls take milliseconds. Nothing is pickled."""

import socket
import struct
from enum import IntEnum

import numpy as np

from tidewise.contracts.arrays import Array

HEADER = struct.Struct("<qqq")  # what, a number, and the bytes that follow
MAX_FRAME_BYTES = 2**31


class Op(IntEnum):
    HELLO = 0  # number: the worker, or -1; body: the secret, then the generation
    PULL = 1  # number: how many steps early; body: keys. The reply's number is how far the slowest worker is behind
    PEEK = 2
    PUSH = 3  # number: how many keys; body: keys, then gradients. No reply
    CALL = 4  # body: JSON
    DONE = 5
    REFUSED = 6  # body: why
    SUM = 7  # body: float64 numbers. The reply comes once every worker has sent its own, and has the sums
    HALTED = 8  # the reply to a pull for a step that this generation of workers is not to take
    LAYOUT = 9  # in place of a pull. The reply comes when that would, and says where a shared table lies


class HaltedError(Exception):
    """Between two steps, the same for every worker."""


def send(link: socket.socket, op: Op, number: int = 0, *parts: Array | bytes) -> None:
    size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
    if size > MAX_FRAME_BYTES:
        raise ValueError(f"a batch takes {size:,} bytes on one shard; the limit is {MAX_FRAME_BYTES:,}")
    link.sendall(b"".join([HEADER.pack(op, number, size), *parts]))  # type: ignore[list-item, unused-ignore]


def receive(link: socket.socket, max_bytes: int = MAX_FRAME_BYTES) -> tuple[int, int, Array]:
    op, number, size = HEADER.unpack(_exactly(link, HEADER.size).data)
    if not 0 <= size <= max_bytes:
        raise ConnectionError("the other side does not speak the parameter server's protocol")
    return op, number, _exactly(link, size)


def _exactly(link: socket.socket, size: int) -> Array:
    data, filled = np.empty(size, np.uint8), 0
    while filled < size:
        if not (more := link.recv_into(data[filled:].data, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the connection between a worker and a shard was closed")
        filled += more
    return data
