"""A table, sharded over Ray actors."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from tidewise._errors import InputError
from tidewise.train.distributed.cluster import START_S, connected, node_address, results
from tidewise.train.embedding.client import Contact, ShardClient
from tidewise.train.embedding.shard import Shard
from tidewise.train.embedding.table import Table

MODES = ("sync", "stale", "async")
MAX_SHARDS = MAX_WORKERS = 1024
STALENESS = 2


def staleness_of(mode: str, staleness: int = STALENESS) -> int | None:
    if mode not in MODES or staleness < 1:
        raise InputError(f"mode is {mode!r} and staleness {staleness}; expected {' or '.join(MODES)}, and 1 or more")
    return {"sync": 0, "stale": staleness, "async": None}[mode]


class ParameterServer:
    """Takes a `Table`'s arguments too. It can be passed to other processes, which then call `client`.

    In `sync` mode every step's pushes become one. In `stale` mode a pull lacks at most the last `staleness` steps.
    In `async` mode nobody waits. Without `address` it starts a Ray of its own, on this machine. Shards on
    several machines need `trust_network`, since rows travel unencrypted.
    """

    def __init__(
        self,
        dim: int,
        *,
        shards: int = 2,
        workers: int = 1,
        mode: str = "sync",
        staleness: int = STALENESS,
        address: str | None = None,
        trust_network: bool = False,
        **table: Any,
    ) -> None:
        if not (0 < shards <= MAX_SHARDS and 0 < workers <= MAX_WORKERS):
            raise InputError(f"shards is {shards} and workers {workers}; each must be from 1 to {MAX_SHARDS:,}")
        options, bound, secret = {"dim": dim, **table}, staleness_of(mode, staleness), secrets.token_hex(16)
        Table(**options)  # a bad argument fails here, before anything has started
        with ExitStack() as stack:
            ray = stack.enter_context(connected(address, trust_network))
            actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_ShardActor)
            self._actors = [actor.remote(options, shard, shards, workers, bound, secret) for shard in range(shards)]
            for each in self._actors:
                stack.callback(ray.kill, each)
            addresses = results(ray, [each.start.remote(trust_network) for each in self._actors], START_S)
            self.contact, self._stack = Contact(addresses, secret, dim, workers, bound), stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stack": ExitStack()}  # only the original can stop the shards

    def close(self) -> None:
        self._stack.close()

    def client(self, worker: int | None = None) -> ShardClient:
        """With no `worker`, a client that keeps no step: nobody waits for it, and its pushes count at once."""
        return ShardClient(self.contact, worker)

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call `function(table, *arguments)` on every shard, where its rows are. Returns each one's result."""
        import ray

        return results(ray, [each.run.remote(function, *arguments) for each in self._actors])


class _ShardActor(Shard):
    def start(self, trust_network: bool) -> tuple[str, int]:
        return self.listen(node_address(trust_network))
