"""Where training runs: in this process, on Ray, or in the processes of `torchrun` or `mpirun`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tidewise.train.distributed.group import Group, launched
from tidewise.train.distributed.launching import launch, on_ray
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
        if launched():
            sent = function, self.threads, self.note, *arguments
            return launch(_prepared, *sent, trust_network=self.trust_network)[0]  # type: ignore[no-any-return]
        if self.count > 1 or self.address:
            given = function, self.threads, None, *arguments
            results = on_ray(_prepared, given, self.count, self.threads, self.address, launcher, self.trust_network)
            return results[0]  # type: ignore[no-any-return]
        return _prepared(launcher, function, self.threads, None, *arguments)  # type: ignore[no-any-return]


def _prepared(
    group: Group, function: Callable[..., Any], threads: int, note: Callable[[str], None] | None, *arguments: Any
) -> Any:
    if note and not group.rank:
        group.note = note
    torch.set_num_threads(threads)
    keep_freed_memory()
    with torch.random.fork_rng(devices=[]):
        return function(group, *arguments)
