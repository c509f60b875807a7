"""A shard that serves one generation of workers after another, and can take the place of another shard."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from tidewise.contracts.stores import mirror
from tidewise.features import index
from tidewise.train.distributed.cluster import node_address
from tidewise.train.embedding.clocks import Clocks
from tidewise.train.embedding.shard import Shard
from tidewise.train.embedding.store import LocalStore


class ShardTask(Shard):
    def __init__(
        self,
        options: dict[str, Any],
        shard: int,
        shards: int,
        secret: str,
        trust_network: bool = False,
        shared: bool = False,
    ) -> None:
        super().__init__(options, shard, shards, 0, 0, secret, shared)
        self._made, self._steps, self._trust_network = (options, shard, shards, shared), 0, trust_network
        self._fencing, self._open = threading.Lock(), False
        self._clocks.fence()

    def prepare(self) -> tuple[str, int]:
        """Kernels load now, while nobody waits."""
        table, keys = LocalStore({**self._made[0], "max_bytes": None}), np.arange(100).repeat(2)
        table.push(keys, table.pull(keys) + table.peek(keys))
        index.shard_of(keys, 2)
        return self.listen(node_address(self._trust_network))

    def report(self) -> None:
        """A shard has no news."""

    def open(self, generation: int, workers: int, staleness: int | None, step: int) -> None:
        self.fence()
        self._clocks = Clocks(workers, staleness, self._apply, generation, step, self._steps)
        self._open = True

    def cut(self, generation: int) -> None:
        """Calls may overtake each other, so this one names what it ends."""
        if (clocks := self._clocks).generation <= generation:
            clocks.fence()

    def halt(self) -> None:
        self._clocks.halt()

    def fence(self) -> int:
        """Refuse the present generation from now on. Returns how many steps the table has learned."""
        with self._fencing:
            if self._open:
                self._steps, self._open = self._clocks.fence(), False
        return self._steps

    def restore(self, folder: Path | None, steps: int) -> None:
        self.fence()
        self._store, self._steps, self._failure = LocalStore(*self._made), steps, ""
        if folder:
            self._store.load(folder)

    def copy_out(self, file: Path, since: int) -> int:
        mirror.make_room(file.parent)
        clock = self._store.table._copy_out(file, since)
        mirror.hand_over(file)
        return clock

    def copy_in(self, file: Path) -> None:
        mirror.collect(file)
        self._store.table.load(file)
        file.unlink()

    def restored(self, steps: int) -> None:
        self._steps = steps
