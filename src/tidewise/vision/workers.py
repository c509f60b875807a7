"""Where training runs: in this process, on Ray, or in the processes of `torchrun` or `mpirun`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tidewise.train.distributed.group import Group
from tidewise.train.distributed.launching import Placement, run_workers
from tidewise.train.models.allocator import keep_freed_memory

Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    count: int = 1
    threads: int = 1
    address: str | None = None
    note: Callable[[str], None] = lambda _: None
    """Gets the first worker's progress."""
    trust_network: bool = False

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function(group, *arguments)` on each, and return the first one's result."""
        launcher = Group()
        launcher.note = self.note
        placement = Placement(self.count, self.threads, self.address, self.trust_network)
        return run_workers(placement, launcher, _prepared, function, self.threads, *arguments)[0]  # type: ignore[no-any-return]


def _prepared(group: Group, function: Callable[..., Any], threads: int, *arguments: Any) -> Any:
    torch.set_num_threads(threads)
    keep_freed_memory()
    with torch.random.fork_rng(devices=[]):
        return function(group, *arguments)
