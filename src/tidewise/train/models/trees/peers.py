"""A connection between every two workers. Each leaf of a tree takes two small exchanges, for which Gloo is too slow."""

import hmac
import secrets
import select
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.train.distributed.group import TIMEOUT, Group
from tidewise.train.embedding.shard import HELLO_BYTES, HELLO_S
from tidewise.train.embedding.wire import Op, receive, send


class Peers:
    def __init__(self, rank: int, links: dict[int, socket.socket]) -> None:
        self._rank, self._links = rank, links
        for link in links.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(False)  # or two workers that both send a large block would wait for each other

    def exchange(self, blocks: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
        """Send each worker its block of bytes. Returns the block from each, whose `sizes` are known."""
        received = [np.empty(size, np.uint8) for size in sizes]
        received[self._rank][:] = blocks[self._rank]
        left = {link: (blocks[rank].data, received[rank].data) for rank, link in self._links.items()}
        while True:
            left = {link: rest for link, views in left.items() if any(rest := _advance(link, *views))}
            if not left:
                return received
            poll = select.poll()
            for link, (unsent, unfilled) in left.items():
                poll.register(link, select.POLLOUT * bool(unsent) | select.POLLIN * bool(unfilled))
            if not poll.poll(1000 * TIMEOUT.total_seconds()):
                raise TimeoutError("another worker stopped answering")


@contextmanager
def connected_peers(group: Group, host: str) -> Iterator[Peers]:
    """Each worker listens on its `host`, only until the others have come, and admits those with the job's secret."""
    secret, links = group.gather(secrets.token_bytes(16))[0], dict[int, socket.socket]()
    with ExitStack() as stack:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family, backlog=group.size + 16) as listener:
            listener.settimeout(TIMEOUT.total_seconds())
            for rank, address in enumerate(group.gather(listener.getsockname()[:2])[: group.rank]):
                links[rank] = stack.enter_context(socket.create_connection(address, TIMEOUT.total_seconds()))
                send(links[rank], Op.HELLO, group.rank, secret)
            while len(links) < group.size - 1:
                link = listener.accept()[0]
                if (caller := _caller(link, secret)) is None:
                    link.close()
                else:
                    links[caller] = stack.enter_context(link)
        yield Peers(group.rank, links)


def _caller(link: socket.socket, secret: bytes) -> int | None:
    with suppress(OSError):
        link.settimeout(HELLO_S)
        _, rank, given = receive(link, HELLO_BYTES)
        if hmac.compare_digest(given.tobytes(), secret):
            return rank
    return None


def _advance(link: socket.socket, unsent: memoryview, unfilled: memoryview) -> tuple[memoryview, memoryview]:
    """Send and receive what needs no waiting, and return what is left of each."""
    if unsent:
        with suppress(BlockingIOError):
            unsent = unsent[link.send(unsent) :]
    if unfilled:
        with suppress(BlockingIOError):
            if not (count := link.recv_into(unfilled)):
                raise ConnectionError("another worker has left")
            unfilled = unfilled[count:]
    return unsent, unfilled
