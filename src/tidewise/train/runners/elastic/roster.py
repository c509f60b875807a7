"""The tasks of a job: starting those that are wanted, hearing from them, and noticing those that are lost."""

import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any

from tidewise.contracts.assignment import Assignment, Seat
from tidewise.contracts.checkpoint import Checkpoint
from tidewise.train.distributed.cluster import START_S
from tidewise.train.job import Job
from tidewise.train.recipes import recipe_of
from tidewise.train.runners.elastic import placement
from tidewise.train.runners.elastic.shard import ShardTask
from tidewise.train.runners.elastic.tasks import POLL_S, LostError, Task, live_nodes, pinned
from tidewise.train.runners.elastic.worker import News, WorkerTask
from tidewise.train.runners.scheduler import Scheduler
from tidewise.train.settings import settings_of

SILENT_S = 60.0  # a task that has not answered for so long is taken for dead
SHUNNED_S = 60.0  # after a task's SIGTERM or failed start, no other starts on its node while there is a choice
NODES_S = 1.0  # between looks at the cluster
POLLS_PER_S = 200  # at most, over all tasks
LONGEST_TICK_S = 0.5  # a longer one means that the supervisor itself was held up, which is no task's fault
MAX_STILLBORN = 3  # times the job's tasks, dying in a row before they are ready


class Roster:
    """A shard's `successor` is a task that waits to take its place. `split` models keep their number of workers."""

    def __init__(self, ray: Any, job: Job, scheduler: Scheduler, first: Checkpoint) -> None:
        self._ray, self._scheduler, self._first = ray, scheduler, first
        self._private = not job.address and len(live_nodes(ray)) == 1
        self.job, self.secret = job, secrets.token_hex(16)
        self.split = "mesh" in recipe_of(self.job.model).takes
        self.workers, self.successors = list[Task](), dict[int, Task]()
        self.shards: list[Task | None] = [None] * (self.job.shards or self.job.workers)
        self.assignment, self.seats, self.stranded = Assignment(), list[Seat](), False
        self._names, self._shunned = dict[str, str](), dict[str, float]()
        self._looked_s, self._ticked_s, self._stillborn = -NODES_S, time.monotonic(), 0
        self._gpus = int(ray.cluster_resources().get("GPU", 0) >= self.job.workers)

    def tasks(self) -> list[Task]:
        return [*self.workers, *filter(None, self.shards), *self.successors.values()]

    def evicted(self, task: Task) -> bool:
        return task.noticed or task.node in self.assignment.leaving

    def close(self) -> None:
        for task in self.tasks():
            task.kill()

    def listen(self, wishes: Callable[[Task], tuple[Any, ...]]) -> list[tuple[Task, News]]:
        """Poll the tasks that are due, and return what workers have answered."""
        now_s, tasks, heard = time.monotonic(), self.tasks(), []
        passed_s, self._ticked_s = min(now_s - self._ticked_s, LONGEST_TICK_S), now_s
        if now_s - self._looked_s >= NODES_S:
            self._names, self._looked_s = live_nodes(self._ray), now_s
        self.assignment = self._named(self._scheduler.assignment())
        for task in (task for task in tasks if not task.dead):
            was_ready, noticed = task.ready, task.noticed
            try:
                if news := task.hear(passed_s):
                    heard.append((task, news))
                if task.prepared.done():
                    task.result(task.prepared)
            except LostError as error:
                self._names, self._stillborn = live_nodes(self._ray), 0 if was_ready else self._stillborn + 1
                if task.node and not was_ready:  # its node may be dead, which Ray takes many seconds to notice
                    self._shunned[task.node] = now_s + SHUNNED_S
                if self._stillborn > MAX_STILLBORN * len(tasks):
                    raise ChildProcessError(f"workers or shards keep dying as they start: {error}") from error
            self._stillborn *= was_ready or not task.ready
            if task.noticed and not noticed and task.node:
                self._shunned[task.node] = now_s + SHUNNED_S
            if task.node in self.assignment.gone or task.silent_s > (SILENT_S if task.pid else START_S):
                task.kill()
            if task.due(max(POLL_S, len(tasks) / POLLS_PER_S)):
                task.poll(*(wishes(task) if task in self.workers else ()))
        return heard

    def staff(self) -> None:
        """Start what is missing, and mark as retired what should move or go."""
        given, now_s = self.assignment, time.monotonic()
        allowed = placement.usable(self._nodes(), given)
        welcome = [node for node in allowed if self._shunned.get(node, 0) < now_s] or allowed
        self.seats = list(given.workers or [Seat()] * self.job.workers)
        if self.split:
            self.seats = [*self.seats, *[Seat()] * self.job.workers][: self.job.workers]
        self.stranded = not allowed
        self.workers = [task for task in self.workers if not task.dead]
        if allowed:
            self._staff_workers(allowed, welcome)
            self._staff_shards(allowed, welcome)

    def _staff_workers(self, allowed: list[str], welcome: list[str]) -> None:
        fit = [task for task in self.workers if not (task.retired or task.noticed) and task.node in (None, *allowed)]
        chosen = placement.seated(self.seats, [task.node for task in fit], welcome)
        for task in {*self.workers} - {fit[place] for place in chosen if place is not None}:
            task.retired = True
        for seat, place in zip(self.seats, chosen, strict=True):
            if place is not None:
                fit[place].seat = seat
                continue
            node = seat.node if seat.node in welcome else self._choose(welcome, self.workers)
            free = {"num_cpus": self.job.threads_each(len(self.seats)), "num_gpus": self._gpus}
            self.workers.append(self._start(node, free, WorkerTask, self.job, self._first, self.split))
            self.workers[-1].seat = seat

    def _staff_shards(self, allowed: list[str], welcome: list[str]) -> None:
        stable = [node for node in allowed if node in self.assignment.stable]

        def fits(task: Task | None) -> bool:
            return bool(task and not (task.dead or task.noticed) and task.node in (None, *(stable or allowed)))

        for place, shard in enumerate(self.shards):
            if place in self.successors and (fits(shard) or not fits(self.successors[place])):
                self.successors.pop(place).kill()
            if not fits(shard) and place not in self.successors:
                nodes = [node for node in stable if node in welcome] or stable or welcome
                node = self._choose(nodes, [*filter(None, self.shards), *self.successors.values()])
                arguments = settings_of(self._first.settings).table(), place, len(self.shards), self.secret
                free = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
                self.successors[place] = self._start(
                    node, free, ShardTask, *arguments, self.job.trust_network, self.job.shares_table
                )

    def _choose(self, nodes: list[str], alike: Iterable[Task]) -> str | None:
        """None leaves it to Ray, which knows what else runs on the cluster."""
        staying = [task.node for task in alike if not task.dead and not task.retired]
        steered = self.assignment.workers or len(nodes) < len(self._names) or self.assignment.wrappers
        if not (steered or self._nodes() != list(self._names.values()) or any(task.noticed for task in self.tasks())):
            return None
        return placement.emptiest(nodes, staying)

    def _start(self, node: str | None, free: dict[str, Any], kind: type, *arguments: Any) -> Task:
        if node:
            identity = next(each for each, name in self._names.items() if name == node or self._private)
            free = {**free, **pinned(identity, self.assignment.wrappers.get(node, ()))}
        return Task(self._ray, node, free, kind, *arguments)

    def _nodes(self) -> list[str]:
        given = self.assignment
        named = [*given.nodes, *given.stable, *filter(None, (seat.node for seat in given.workers or ()))]
        return list(dict.fromkeys(named if self._private and named else self._names.values()))

    def _named(self, given: Assignment) -> Assignment:
        """With the label of each node that it names by ID."""
        name = self._names.get
        lists = {key: tuple(name(n, n) for n in getattr(given, key)) for key in ("stable", "nodes", "leaving", "gone")}
        seats = given.workers and tuple(
            seat.model_copy(update={"node": seat.node and name(seat.node, seat.node)}) for seat in given.workers
        )
        wrappers = {name(node, node): command for node, command in given.wrappers.items()}
        return given.model_copy(update={**lists, "workers": seats, "wrappers": wrappers})
