"""One generation's group and client. Unlike the plain ones, they can be broken off from another thread."""

import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tidewise._private_names import forget_process_groups
from tidewise.contracts.arrays import Array
from tidewise.train.distributed.group import Group, join
from tidewise.train.embedding.client import Contact, ShardClient
from tidewise.train.embedding.wire import Op

if TYPE_CHECKING:
    from torch import Tensor

Item = TypeVar("Item")

JOINING = timedelta(seconds=10)  # all have just met, so one that takes longer is gone
JOURNAL_BYTES = 2**29


class Orders(NamedTuple):
    contact: Contact
    rank: int
    shares: list[float]
    threads: int
    master: tuple[str, int]


class Journal:
    """A worker's pushes by step. With the last checkpoint, all workers' journals rebuild a shard that has died."""

    def __init__(self) -> None:
        self.pushes: dict[int, tuple[Array, Array]] = {}
        self.whole_from, self._bytes, self._full = 0, 0, False

    def add(self, step: int, keys: Array, sums: Array) -> None:
        self._bytes += keys.nbytes + sums.nbytes
        if self._full or self._bytes > JOURNAL_BYTES:
            self.pushes, self.whole_from, self._full = {}, step + 1, True
        else:
            self.pushes[step] = keys, sums

    def keep(self, first: int, last: int) -> None:
        """Only the steps from `first`, which is a checkpoint's, to before `last`."""
        self.pushes = {step: push for step, push in self.pushes.items() if first <= step < last}
        self._bytes = sum(keys.nbytes + sums.nbytes for keys, sums in self.pushes.values())
        self.whole_from = min(self.whole_from, last)
        self._full = self.whole_from > first


class Member(ShardClient):
    def __init__(self, contact: Contact, rank: int, on_push: Callable[[Any, Any], None] = lambda *_: None) -> None:
        super().__init__(contact, rank)
        self._on_push = on_push

    def push(self, ids: ArrayLike, grads: ArrayLike) -> None:
        self._on_push(ids, grads)
        super().push(ids, grads)

    def sum(self, terms: Array) -> Array:
        self._settle()
        return self._ask(Op.SUM, 0, [terms])[0][1].view(np.float64)

    def cut(self) -> None:
        for link in self._links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)


class Crew(Group):
    """Small sums go through the first shard, so a model with no network loads no PyTorch.

    A call to `torch.distributed` cannot be interrupted, and never returns if a peer's machine has vanished. So it runs
    in a thread, which a broken crew leaves behind.
    """

    client: Member

    def __init__(self, orders: Orders, listener: socket.socket | None) -> None:
        super().__init__(orders.rank, len(orders.shares))
        self.generation, self.shares, self.broken = orders.contact.generation, orders.shares, Future[Any]()
        self._master, self._listener, self._joined, self._thread = orders.master, listener, False, ThreadPoolExecutor(1)

    def sum(self, *values: float) -> Array:
        start_s, terms = time.perf_counter(), np.array(values, np.float64)
        sums = self.client.sum(terms) if self.size > 1 else terms
        self.reducing_s += time.perf_counter() - start_s
        return sums

    def add_up(self, values: "Tensor | Array") -> None:
        if self.size > 1:
            self._collective(super().add_up, values)

    def gather(self, item: Item) -> list[Item]:
        return self._collective(super().gather, item) if self.size > 1 else [item]

    def join(self) -> None:
        if not self._joined and self.size > 1:
            import torch  # noqa: F401  # before the meeting, since it takes seconds

            self.barrier()
            self._joined = True
            try:
                join(self.rank, self.size, *self._master, self._listener, JOINING)
            except RuntimeError as error:
                raise ConnectionError(f"the workers could not connect: {error}") from error

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        if self._listener:
            self._listener.close()
        if self._joined:
            distributed = sys.modules["torch"].distributed
            if distributed.is_initialized():
                distributed.destroy_process_group()
            forget_process_groups()

    def _collective(self, call: Callable[[Any], Item], argument: Any) -> Item:
        self.join()
        running = self._thread.submit(call, argument)
        wait([running, self.broken], return_when=FIRST_COMPLETED)
        if not running.done() or isinstance(running.exception(), RuntimeError):
            raise ConnectionError("a worker left in the middle of an all-reduce")
        return running.result()
