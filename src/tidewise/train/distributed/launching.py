"""Running one function on every worker of a group: in this process, on Ray, or under `torchrun` or `mpirun`."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

from tidewise._errors import InputError
from tidewise.train.distributed.cluster import START_S, at_home, connected, node_address, results
from tidewise.train.distributed.group import Group, join, launched, launcher_group

Result = TypeVar("Result")

POLL_S = 0.2
MAX_NOTES = 1000


class Placement(NamedTuple):
    workers: int = 1
    threads: int = 1  # of each
    address: str | None = None
    trust_network: bool = False


def launch(
    function: Callable[..., Result],
    *arguments: Any,
    workers: int = 2,
    threads: int = 1,
    address: str | None = None,
    trust_network: bool = False,
) -> list[Result]:
    """Call `function(group, *arguments)` on each worker, with `torch.distributed` ready. Returns every result.

    Under `torchrun` or `mpirun` the workers are their processes. Otherwise they are actors on the Ray cluster at
    `address`, or on a Ray of this machine's own. If one raises, all stop, and its exception is raised here.
    Workers on several machines need `trust_network`, since they talk unencrypted.
    """
    placement = Placement(workers, threads, address, trust_network)
    if launched():
        return run_workers(placement, Group(), function, *arguments)
    return _on_ray(placement, Group(), function, arguments)


def run_workers(
    placement: Placement, launcher: Group, function: Callable[..., Result], *arguments: Any
) -> list[Result]:
    """As `launch`, but a lone worker runs in this process.

    `launcher` gets the first worker's notes, and its `stopping` reaches the workers.
    """
    if launched():
        with launcher_group(placement.trust_network) as group:
            group.stopping, group.note = launcher.stopping, group.note if group.rank else launcher.note
            return group.gather(function(group, *arguments))
    if placement.workers > 1 or placement.address:
        return _on_ray(placement, launcher, function, arguments)
    return [function(launcher, *arguments)]


def _on_ray(
    placement: Placement, launcher: Group, function: Callable[..., Result], arguments: tuple[Any, ...]
) -> list[Result]:
    workers, threads, address, trust_network = placement
    if workers < 1 or threads < 1:
        raise InputError(f"workers is {workers} and threads {threads}; each must be 1 or more")
    with connected(address, trust_network) as ray, ExitStack() as stack:
        room = ray.cluster_resources()
        gpus = int(room.get("GPU", 0) >= workers)
        actor = ray.remote(num_cpus=threads, num_gpus=gpus, max_concurrency=2)(_Worker)
        actors = [actor.remote(rank, workers) for rank in range(workers)]
        for each in actors:
            stack.callback(ray.kill, each)
        master, *_ = results(ray, [each.prepare.remote(trust_network) for each in actors], START_S)
        running = calls = [each.run.remote(master, threads, function, *arguments) for each in actors]
        while running:
            done, running = ray.wait(running, timeout=POLL_S)
            for note in results(ray, [actors[0].poll.remote(launcher.stopping.is_set())])[0]:
                launcher.note(note)
            results(ray, done)
        return results(ray, calls)


class _Worker:
    def __init__(self, rank: int, size: int) -> None:
        self._group, self._notes = Group(rank, size), deque[Any](maxlen=MAX_NOTES)
        self._group.note = self._notes.append
        self._listener: socket.socket | None = None

    def prepare(self, trust_network: bool) -> tuple[str, int] | None:
        host = node_address(trust_network)
        if self._group.rank:
            return None
        self._listener = socket.create_server((host, 0))
        return self._listener.getsockname()[:2]  # type: ignore[no-any-return]

    def run(self, master: tuple[str, int], threads: int, function: Callable[..., Any], *arguments: Any) -> Any:
        import torch

        at_home()
        torch.set_num_threads(threads)
        join(self._group.rank, self._group.size, *master, self._listener)
        return function(self._group, *arguments)

    def poll(self, stopping: bool) -> list[Any]:
        if stopping:
            self._group.stopping.set()
        return [self._notes.popleft() for _ in range(len(self._notes))]
