"""A worker or a shard as a Ray actor, and the supervisor's view of one."""

import gc
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from tidewise.contracts.assignment import NODE_LABEL, Seat
from tidewise.train.distributed.cluster import at_home

POLL_S = 0.1
CALLS = 8  # at once, in an actor


class LostError(Exception):
    """A task died or fell silent while it was needed."""


class Host:
    """In the actor. SIGTERM is a notice: the task goes on until the supervisor has moved its work."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        at_home()
        gc.set_threshold(100_000)  # or collecting takes a quarter of the time until it is ready
        self._noticed = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_noticed", True))
        self._task = kind(*arguments)

    def call(self, name: str, *arguments: Any) -> Any:
        return getattr(self._task, name)(*arguments)

    def poll(self, *wishes: Any) -> tuple[str, int, bool, Any]:
        node = sys.modules["ray"].get_runtime_context().get_node_id()
        return node, os.getpid(), self._noticed, self._task.report(*wishes)


class Task:
    """`node` is None until Ray has chosen one, if it was left to."""

    def __init__(self, ray: Any, node: str | None, options: dict[str, Any], kind: type, *arguments: Any) -> None:
        self._ray, self.node, self.pid = ray, node, 0
        self._actor = ray.remote(max_concurrency=CALLS, **options)(Host).remote(kind, *arguments)
        self._polling: Future[Any] | None = None
        self._polled_s = self.silent_s = 0.0
        self.dead = self.noticed = False
        self.retired = False  # it is to go, as soon as its work is elsewhere
        self.benched = False  # its generation has ended, so it is of no use until `running` has too
        self.accounted = False  # its leaving is in the record
        self.prepared = self.ask("prepare")
        self.running: Future[Any] | None = None  # a worker's `train`
        self.seat, self.speed = Seat(), 0.0

    @property
    def where(self) -> str:
        return "node " + re.sub(r"^([0-9a-f]{8})[0-9a-f]{48}$", r"\1", self.node or "unknown")

    @property
    def ready(self) -> bool:
        return not self.dead and bool(self.pid) and self.prepared.done() and not self.prepared.exception()

    def ask(self, name: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = self._actor.call.remote(name, *arguments).future()
        return answer

    def result(self, answer: Future[Any]) -> Any:
        """Raises what the task raised, or LostError if it has died."""
        try:
            return answer.result()
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except self._ray.exceptions.RayError as error:
            self.kill()
            raise LostError(str(error).splitlines()[0]) from error

    def due(self, period_s: float) -> bool:
        return not self.dead and self._polling is None and time.monotonic() - self._polled_s >= period_s

    def poll(self, *wishes: Any) -> None:
        self._polling, self._polled_s = self._actor.poll.remote(*wishes).future(), time.monotonic()

    def hear(self, passed_s: float) -> Any:
        """Its news, if an answer has come."""
        if self.dead or self._polling is None:
            return None
        if not self._polling.done():
            self.silent_s += passed_s
            return None
        answer, self._polling, self.silent_s = self._polling, None, 0.0
        node, self.pid, self.noticed, news = self.result(answer)
        self.node = self.node or live_nodes(self._ray).get(node, node)
        return news

    def kill(self) -> None:
        if not self.dead:
            self.dead = True
            self._ray.kill(self._actor)


def live_nodes(ray: Any) -> dict[str, str]:
    """Their names, by their IDs."""
    return {each["NodeID"]: each["Labels"].get(NODE_LABEL, each["NodeID"]) for each in ray.nodes() if each["Alive"]}


def pinned(node_id: str, wrapper: Sequence[str]) -> dict[str, Any]:
    """An actor's options. It asks Ray for no cores, which the task that it replaces may still hold."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
    return options | ({"runtime_env": {"py_executable": shlex.join([*wrapper, sys.executable])}} if wrapper else {})
