"""Running a graph model's work in this process, or on Ray workers that share a parameter server."""

from collections.abc import Callable
from typing import Any, TypeVar

from tidewise.train.distributed.group import Group
from tidewise.train.distributed.launching import run_workers
from tidewise.train.embedding.client import Contact, ShardClient
from tidewise.train.embedding.server import ParameterServer
from tidewise.train.embedding.store import LocalStore
from tidewise.train.job import Job

Result = TypeVar("Result")


def is_spread(job: Job) -> bool:
    return bool(job.workers > 1 or job.shards or job.address)


def spread(job: Job, launcher: Group, table: dict[str, Any], work: Callable[..., Result], *given: Any) -> list[Result]:
    """Each worker's `work(group, store, *given)`. `table` holds the table's arguments."""
    if not is_spread(job):
        return [work(launcher, LocalStore(table), *given)]
    sharing: dict[str, Any] = {"shards": job.shards or job.workers, "workers": job.workers, "mode": job.mode}
    reaching: dict[str, Any] = {"address": job.address, "trust_network": job.trust_network}
    with ParameterServer(**table, **sharing, **reaching, staleness=job.staleness) as server:
        return run_workers(job.placement(), launcher, _connected, server.contact, work, *given)


def _connected(group: Group, contact: Contact, work: Callable[..., Result], *given: Any) -> Result:
    with ShardClient(contact, group.rank) as client:
        return work(group, client, *given)
