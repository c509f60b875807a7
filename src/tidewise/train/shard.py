"""One shard of the parameter server: a table behind a socket, and the clocks that keep workers in step."""

import hmac
import json
import socket
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.train.store import LocalStore
from tidewise.train.wire import Op, receive, send

OBSERVER = -1
HELLO_S, HELLO_BYTES = 10.0, 256


class Clocks:
    """A worker's clock counts its pushes. It may run `staleness` steps ahead of the slowest; with None, any number.

    At 0, a step's pushes wait for each other and become one, so the result is that of one worker with all the rows.
    A worker that leaves holds nobody back.
    """

    def __init__(self, workers: int, staleness: int | None, apply: Callable[[Array, Array], None]) -> None:
        self._workers, self._staleness, self._apply = workers, staleness, apply
        self._clocks, self._floor, self._present = dict.fromkeys(range(workers), 0), 0, set[int]()
        self._held: dict[int, dict[int, tuple[Array, Array]]] = defaultdict(dict)
        self._moved = threading.Condition()

    def join(self, worker: int) -> None:
        with self._moved:
            if worker != OBSERVER:
                if not self._moved.wait_for(lambda: worker not in self._present, 1.0):
                    raise ValueError(f"worker {worker} has a client already; close that one first")
                self._present.add(worker)
                self._clocks.setdefault(worker, max([self._floor, *(step + 1 for step in self._held)]))

    def leave(self, worker: int) -> None:
        with self._moved:
            self._present.discard(worker)
            self._clocks.pop(worker, None)
            self._advance()

    def wait(self, worker: int, early: int = 0) -> int:
        """Until the table is fresh enough for the worker's step. Returns how far the slowest worker is behind it."""
        with self._moved:
            if worker == OBSERVER or self._staleness is None:
                return 0
            needed = self._clocks[worker] + early - self._staleness
            self._moved.wait_for(lambda: self._floor >= needed)
            return self._clocks[worker] - self._floor

    def push(self, worker: int, keys: Array, gradients: Array) -> None:
        self.wait(worker)
        with self._moved:
            if worker == OBSERVER or self._staleness != 0:
                self._apply(keys, gradients)
            else:
                self._held[self._clocks[worker]][worker] = keys, gradients
            if worker != OBSERVER:
                self._clocks[worker] += 1
                self._advance()

    def _advance(self) -> None:
        floor = min(self._clocks.values(), default=max([self._floor, *(step + 1 for step in self._held)]))
        for step in sorted(step for step in self._held if step < floor):
            pushes = [push for _, push in sorted(self._held.pop(step).items())]  # in one order, for the same sums
            self._apply(*(np.concatenate(part) for part in zip(*pushes, strict=True)))
        self._floor = floor
        self._moved.notify_all()


class Shard:
    """It needs no Ray: under `torchrun` each worker holds one."""

    def __init__(
        self, options: dict[str, Any], shard: int, shards: int, workers: int, staleness: int | None, secret: str
    ) -> None:
        self._store, self._secret = LocalStore(options, shard, shards), secret.encode()
        self._clocks, self._failure = Clocks(workers, staleness, self._apply), ""

    def listen(self, host: str) -> tuple[str, int]:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=1024)
        threading.Thread(target=self._accept, daemon=True).start()
        return host, self._listener.getsockname()[1]

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._store.table, *arguments)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with link, suppress(OSError):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.settimeout(HELLO_S)
            _, worker, secret = receive(link, HELLO_BYTES)
            link.settimeout(None)
            try:
                if not hmac.compare_digest(secret.tobytes(), self._secret):
                    raise ValueError("this client belongs to another parameter server")
                self._clocks.join(worker)
            except ValueError as error:
                send(link, Op.REFUSED, 0, str(error).encode())
                return
            try:
                send(link, Op.DONE)
                while True:
                    self._answer(link, worker, *receive(link))
            finally:
                self._clocks.leave(worker)

    def _answer(self, link: socket.socket, worker: int, op: int, number: int, body: Array) -> None:
        if op == Op.PUSH:
            gradients = body[8 * number :].view(np.float32).reshape(number, self._store.dim)
            return self._clocks.push(worker, body[: 8 * number].view(np.int64), gradients)
        behind = self._clocks.wait(worker, number)
        reply: Array | bytes
        try:
            if failure := self._failure:
                self._failure = ""
                raise ValueError(failure)
            if op == Op.CALL:
                reply = json.dumps(self._call(*json.loads(body.tobytes()))).encode()
            else:
                reply = (self._store.pull if op == Op.PULL else self._store.peek)(body.view(np.int64))
        except (ValueError, OSError, MemoryError) as error:
            return send(link, Op.REFUSED, 0, str(error).encode())
        return send(link, Op.DONE, behind, reply)

    def _call(self, name: str, folder: str = "", *arguments: Any) -> int:
        if name in ("save", "load", "save_changes"):
            getattr(self._store, name)(Path(folder), *arguments)
        return len(self._store.table)

    def _apply(self, keys: Array, gradients: Array) -> None:
        try:
            self._store.push(keys, gradients)
        except (ValueError, OSError, MemoryError) as error:  # a push has no reply, so the next request hears of it
            self._failure = f"a push was lost: {error}"
