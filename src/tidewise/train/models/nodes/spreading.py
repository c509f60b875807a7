"""Running a graph model's work in this process, or on Ray workers that share a parameter server."""

from collections.abc import Callable
from typing import Any, TypeVar

from tidewise.train.distributed.group import Group
from tidewise.train.distributed.launching import on_ray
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
    sharing: dict[str, Any] = {"mode": job.mode, "staleness": job.staleness, "address": job.address}
    with ParameterServer(**table, shards=job.shards or job.workers, workers=job.workers, **sharing) as server:
        arguments = server.contact, work, *given
        return on_ray(_connected, arguments, job.workers, job.threads_each(job.workers), job.address, launcher)


def _connected(group: Group, contact: Contact, work: Callable[..., Result], *given: Any) -> Result:
    with ShardClient(contact, group.rank) as client:
        return work(group, client, *given)
