"""The parameter server's client. It needs only NumPy and sockets, so any framework can train through it."""

import json
import socket
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import table_files
from tidewise.contracts.stores import mirror
from tidewise.features import index
from tidewise.train.embedding.clocks import OBSERVER
from tidewise.train.embedding.sharing import MappedTables
from tidewise.train.embedding.table import as_keys, merged
from tidewise.train.embedding.wire import HaltedError, Op, receive, send

CONNECT_S = 30.0
CACHED_PULLS = 8


class Contact(NamedTuple):
    """All that another process needs to reach a parameter server."""

    addresses: Sequence[tuple[str, int]]
    secret: str
    dim: int
    workers: int
    staleness: int | None
    generation: int = 0  # a shard answers only the latest


class Cached(NamedTuple):
    floor: int  # every worker's pushes before this step are in the rows
    slots: Array
    rows: Array


class ShardClient:
    """A `Table`'s `pull`, `peek` and `push`, on shards. A worker pushes once in each step. For one thread."""

    def __init__(self, contact: Contact, worker: int | None = None) -> None:
        if worker is not None and not 0 <= worker < contact.workers:
            raise InputError(f"worker is {worker}; this server has workers 0 to {contact.workers - 1}")
        self.dim, self._clock = contact.dim, 0
        self._staleness = 0 if worker is None else contact.staleness
        self._cache: deque[Cached] = deque(maxlen=min(self._staleness or 0, CACHED_PULLS))
        self._mapped = MappedTables() if worker is not None and self._staleness == 0 else None
        self._background = ThreadPoolExecutor(1)  # one thread, so that requests keep their order
        self._pushing: Future[None] | None = None
        self._prefetched: tuple[Array, int, Future[Array]] | None = None
        self._links = [socket.create_connection(address, CONNECT_S) for address in contact.addresses]
        for link in self._links:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.settimeout(None)
        hello = f"{contact.secret} {contact.generation}".encode()
        self._ask(Op.HELLO, OBSERVER if worker is None else worker, [hello] * len(self._links))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failed: type[BaseException] | None, *_: object) -> None:
        self._leave() if failed else self.close()

    def __len__(self) -> int:
        return self._call("len")

    def close(self) -> None:
        """Leave. The other workers no longer wait for this one."""
        try:
            self._settle()
        finally:
            self._leave()

    def pull(self, ids: ArrayLike) -> Array:
        keys, early, self._prefetched = as_keys(ids), self._prefetched, None
        if early and early[1] >= self._clock and np.array_equal(early[0], keys):
            return early[2].result()
        self._settle()
        rows = self._read_in_place(keys)
        return self._fetch(Op.PULL, keys, self._clock) if rows is None else rows

    def peek(self, ids: ArrayLike) -> Array:
        self._settle()
        return self._fetch(Op.PEEK, as_keys(ids), self._clock)

    def prefetch(self, ids: ArrayLike) -> None:
        """Start the next step's pull, before this step's push. In synchronous mode that would be too early."""
        if self._staleness != 0:
            keys = as_keys(ids).copy()
            self._prefetched = (
                keys,
                self._clock + 1,
                self._background.submit(self._fetch, Op.PULL, keys, self._clock, 1),
            )

    def push(self, ids: ArrayLike, grads: ArrayLike) -> None:
        keys, sums = merged(ids, grads, self.dim)
        parts = [(keys[own], sums.take(own, axis=0)) for own in self._routes(keys)]

        def deliver() -> None:
            for link, (own_keys, own_sums) in zip(self._links, parts, strict=True):
                send(link, Op.PUSH, len(own_keys), own_keys, own_sums)

        self._clock += 1
        if self._staleness == 0:
            return deliver()
        earlier, self._pushing = self._pushing, self._background.submit(deliver)
        return earlier.result() if earlier else None

    def flush(self) -> None:
        """Wait until this client's pushes are in the table."""
        self._call("len")

    def save(self, folder: str | PathLike[str]) -> None:
        """A file for each shard, in a folder that they all can reach, and that holds no earlier save."""
        if table_files(Path(folder)):
            raise InputError(f"{folder} holds a saved table already; save to a new folder")
        mirror.discard(Path(folder))
        self._call("save", str(Path(folder).absolute()))
        mirror.collect(Path(folder))

    def load(self, folder: str | PathLike[str]) -> None:
        """What any number of shards saved."""
        if not table_files(Path(folder)):
            raise InputError(f"{folder} holds no saved table")
        self._call("load", str(Path(folder).absolute()))
        self._cache.clear()

    def _save_changes(self, folder: str | PathLike[str], everything: bool = False) -> None:
        self._call("_save_changes", str(Path(folder).absolute()), everything)
        mirror.collect(Path(folder))

    def _read_in_place(self, keys: Array) -> Array | None:
        """None unless every shard shares its table, and none of them changed it meanwhile."""
        if self._mapped is None:
            return None
        if all(layouts := [body.tobytes() for _, body in self._ask(Op.LAYOUT, 0, [b""] * len(self._links))]):
            with suppress(OSError):
                rows = self._mapped.read(layouts, keys.ravel())
                return None if rows is None else rows.reshape(*keys.shape, self.dim)
        self._mapped = None
        return None

    def _fetch(self, op: Op, ids: Array, clock: int, early: int = 0) -> Array:
        keys, places = index.distinct(ids.ravel())
        rows, missing = np.empty((len(keys), self.dim), np.float32), np.arange(len(keys))
        for cached in self._cache if op == Op.PULL else ():
            if cached.floor >= clock + early - (self._staleness or 0):
                found = index.find(cached.slots, keys[missing])
                rows[missing[found >= 0]] = cached.rows.take(found[found >= 0], axis=0)
                missing = missing[found < 0]
        routes = [missing[own] for own in self._routes(keys[missing])]
        replies = self._ask(op, early, [keys[own] for own in routes])
        asked = np.concatenate(routes)
        fresh = np.concatenate([body for _, body in replies]).view(np.float32).reshape(-1, self.dim)
        whole = np.dtype((np.void, 4 * self.dim))  # NumPy moves a row faster as one item
        rows.view(whole)[asked, 0] = fresh.view(whole)[:, 0]
        if self._cache.maxlen and op == Op.PULL:
            floor = clock - max(behind for behind, _ in replies)
            self._cache.appendleft(Cached(floor, index.index_of(keys[asked]), fresh))
        return (rows if len(keys) == len(places) else rows.take(places, axis=0)).reshape(*ids.shape, self.dim)

    def _routes(self, keys: Array) -> list[Array]:
        owners = index.shard_of(keys, len(self._links))
        ends = np.bincount(owners, minlength=len(self._links)).cumsum()
        return np.split(owners.astype(np.uint16).argsort(kind="stable"), ends[:-1])

    def _call(self, *message: Any) -> int:
        self._settle()
        replies = self._ask(Op.CALL, 0, [json.dumps(message).encode()] * len(self._links))
        return sum(int(body.tobytes()) for _, body in replies)

    def _ask(self, op: Op, number: int, bodies: Sequence[Array | bytes]) -> list[tuple[int, Array]]:
        links = self._links[: len(bodies)]
        for link, body in zip(links, bodies, strict=True):
            send(link, op, number, body)
        replies = [receive(link) for link in links]
        for answer, _, why in replies:
            if answer == Op.REFUSED:
                raise InputError(why.tobytes().decode())
            if answer == Op.HALTED:
                raise HaltedError
        return [reply[1:] for reply in replies]

    def _settle(self) -> None:
        """Take the sockets back from the background."""
        if self._staleness != 0:
            self._background.submit(lambda: None).result()
        if self._pushing:
            self._pushing.result()

    def _leave(self) -> None:
        for link in self._links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            link.close()
        self._mapped = None
        self._background.shutdown(cancel_futures=True)
