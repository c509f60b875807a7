"""One shard of the parameter server: a table behind a socket."""

import hmac
import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.stores import mirror
from tidewise.train.embedding.clocks import Clocks
from tidewise.train.embedding.store import LocalStore
from tidewise.train.embedding.wire import Op, receive, send

HELLO_S, HELLO_BYTES = 10.0, 256


class Shard:
    """It needs no Ray: under `torchrun` each worker holds one.

    A `shared` table suits workers in `sync` mode, on its machine, that push every ID that they pull.
    """

    def __init__(
        self,
        options: dict[str, Any],
        shard: int,
        shards: int,
        workers: int,
        staleness: int | None,
        secret: str,
        shared: bool = False,
    ) -> None:
        self._store, self._secret = LocalStore(options, shard, shards, shared), secret.encode()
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
            _, worker, hello = receive(link, HELLO_BYTES)
            (secret, _, generation), clocks = hello.tobytes().rpartition(b" "), self._clocks
            link.settimeout(None)
            try:
                if not hmac.compare_digest(secret, self._secret):
                    raise ValueError("this client belongs to another parameter server")
                if int(generation) != clocks.generation:
                    return
                clocks.join(worker)
            except ValueError as error:
                send(link, Op.REFUSED, 0, str(error).encode())
                return
            try:
                send(link, Op.DONE)
                while True:
                    self._answer(link, clocks, worker, *receive(link))
            finally:
                clocks.leave(worker)

    def _answer(self, link: socket.socket, clocks: Clocks, worker: int, op: int, number: int, body: Array) -> None:
        if op == Op.PUSH:
            gradients = body[8 * number :].view(np.float32).reshape(number, self._store.dim)
            return clocks.push(worker, body[: 8 * number].view(np.int64), gradients)
        if op == Op.SUM:
            return send(link, Op.DONE, 0, clocks.sum(worker, body.view(np.float64)))
        if op in (Op.PULL, Op.LAYOUT) and clocks.halts(worker, number):
            return send(link, Op.HALTED)
        behind = clocks.wait(worker, number)
        reply: Array | bytes
        try:
            if failure := self._failure:
                self._failure = ""
                raise ValueError(failure)
            if op == Op.CALL:
                reply = json.dumps(self._call(*json.loads(body.tobytes()))).encode()
            elif op == Op.LAYOUT:
                reply = self._store.layout()
            else:
                reply = (self._store.pull if op == Op.PULL else self._store.peek)(body.view(np.int64))
        except (ValueError, OSError, MemoryError) as error:
            return send(link, Op.REFUSED, 0, str(error).encode())
        return send(link, Op.DONE, behind, reply)

    def _call(self, name: str, folder: str = "", *arguments: Any) -> int:
        if name == "load":
            self._store.load(Path(folder))
        elif name in ("save", "_save_changes"):
            mirror.make_room(Path(folder))
            getattr(self._store, name)(Path(folder), *arguments)
            mirror.hand_over(self._store.file_in(Path(folder)))
        return len(self._store.table)

    def _apply(self, keys: Array, gradients: Array) -> None:
        try:
            self._store.push(keys, gradients)
        except (ValueError, OSError, MemoryError) as error:  # a push has no reply, so the next request hears of it
            self._failure = f"a push was lost: {error}"
