"""One job that has not ended: its record, kept in step with what the nodes say and what the planner wants."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from tidewise.contracts.assignment import Heartbeat
from tidewise.contracts.job import Attempt
from tidewise.control.fleet import lifecycle
from tidewise.control.fleet.capacity import HOUR_S, PRICES, SHARD, Cluster, Shape, Workload
from tidewise.control.yielding import OVER_MEMORY, Stance
from tidewise.fleet.host import Sighting, Yielded
from tidewise.fleet.roster import RAY_TAG, Roster
from tidewise.fleet.settings import Settings
from tidewise.fleet.store import Stored

MAX_FAILURES, MAX_ATTEMPTS = 3, 1000
ASSUMED_SAVE_S = 600.0  # between the checkpoints of a command that does not say when it saves
TELLING = 0.05  # with this much done, its own pace says more than --takes
PACES = {Stance.RUN: 1.0, Stance.THROTTLE: 1 / 3}

Value = TypeVar("Value")

logger = logging.getLogger("tidewise.fleet")


class Tracked:
    def __init__(self, stored: Stored, cluster: Cluster, roster: Roster, settings: Settings) -> None:
        self.id, self.request, self.record = stored
        self._roster, self._settings = roster, settings
        request, record = self.request, self.record
        self.job = Workload(
            self.id,
            cluster,
            Shape(request.cores, request.gpus, request.memory_mb),
            request.workers or 1,
            request.shards if request.workers else 0,
            request.priority,
            (*request.tags.items(), *[RAY_TAG] * bool(request.workers)),
            request.data_region,
            request.green,
            deadline_s=record.submitted_s + (request.within_s or math.inf),
            restart_s=settings.restart_s,
            waiting_since_s=record.submitted_s,
            shunned=self._numbered(record.shunned),
        )
        self.heartbeat: Heartbeat | None = None
        self.every_s: float | None = None  # between the checkpoints that it was told to write
        self.seen = False  # its node has the attempt
        self.changed = False  # in a way that must be on disk before anything follows from it
        self._yielded: dict[str, Yielded] = {}
        if record.state == "running":
            roster.nodes.seat(self.job, self._numbered(record.seats), self._numbered(record.homes))
        self.estimate()

    @property
    def key(self) -> str:
        return f"{self.id}-{self.record.attempts}"

    def meet(self, event: lifecycle.Event, reason: str, now_s: float) -> None:
        record = self.record
        if (state := lifecycle.after(record.state, event)) != record.state:
            record.state, record.reason, self.changed = state, reason, True
            logger.info("Job %d is %s%s", self.id, state, f": {reason}" if reason else "")
        if lifecycle.ended(state):
            record.ended_s = record.ended_s or now_s
        if lifecycle.ended(state) or state == "cancelling":
            self._roster.placement.seat(self.job, {}, {})

    def begin(self, node: str, gpus: list[int], now_s: float) -> None:
        record = self.record
        record.attempt = Attempt(
            node=node, life=self._roster.members[node].life, gpus=gpus, began_s=now_s, counted_s=now_s
        )
        record.attempts, self.heartbeat, self.seen, self._yielded = record.attempts + 1, None, False, {}
        self.note_seats()
        self.meet("start", "", now_s)

    def note_seats(self) -> None:
        record, names, job = self.record, self._roster.names, self.job
        before = {*record.seats, *record.homes}
        record.seats, record.homes = ({names[node]: n for node, n in each.items()} for each in (job.seats, job.homes))
        if record.attempt and record.state == "running":
            record.attempt.vacating = (record.attempt.vacating | before) - {*record.seats, *record.homes}
        held = {*record.seats, *record.homes, record.attempt and record.attempt.node}
        self._yielded = {node: each for node, each in self._yielded.items() if node in held}
        self.changed = True

    def hear_harvests(self, node: str, yielded: Yielded | None) -> None:
        if first := self.evicted_from(node):
            yielded = yielded and replace(yielded, reason=first.reason)  # and not that it was slow to leave
        self._yielded.pop(node, None)
        if yielded:
            self._yielded[node] = yielded
        if self.record.state == "running":
            held = (each for each in self._yielded.values() if each.stance == Stance.PAUSE)
            self.record.reason = next((f"paused: {each.reason}" for each in held), "")

    def evicted_from(self, node: str) -> Yielded | None:
        yielded = self._yielded.get(node)
        return yielded if yielded and yielded.stance >= Stance.MIGRATE else None

    def see(self, sighting: Sighting, now_s: float) -> None:
        if not (attempt := self.record.attempt):
            return
        self.seen = True
        self._count(attempt, sighting, min(sighting.ended_s or now_s, now_s))
        if sighting.heartbeat:
            self._read(attempt, sighting.heartbeat)
        if sighting.ended_s is not None:
            self._end(attempt, sighting, now_s)
        self.estimate()

    def lose(self, now_s: float) -> None:
        if attempt := self.record.attempt:
            self._interrupt(attempt, "its node died", False, now_s)
            self.estimate()

    def estimate(self) -> None:
        request, record, job = self.request, self.record, self.job
        job.resumes = request.resumes or record.resumes or bool(request.workers)
        job.unsaved_s = record.attempt.unsaved_s if record.attempt else 0.0
        whole_s = request.takes_s or math.inf
        if record.done and record.done > TELLING:
            job.left_s = (1 - record.done) * record.worked_s / record.done
        else:
            job.left_s = max(whole_s - record.worked_s, record.worked_s / 10)  # one that overruns is not yet done
        job.at_risk_s = (
            min(self.every_s or ASSUMED_SAVE_S, whole_s) if job.resumes else request.takes_s or 2 * record.longest_s
        )
        job.unsaved_s = min(job.unsaved_s, job.at_risk_s) if job.resumes else job.unsaved_s
        shunned = {self._roster.names[node]: until_s for node, until_s in job.shunned.items()}
        record.shunned, self.changed = shunned, self.changed or shunned != record.shunned

    def _count(self, attempt: Attempt, sighting: Sighting, until_s: float) -> None:
        record, roster, shape = self.record, self._roster, self.job.shape
        elapsed_s, attempt.counted_s = max(until_s - attempt.counted_s, 0.0), max(until_s, attempt.counted_s)
        cpu_s, attempt.cpu_s = max(sighting.cpu_s - attempt.cpu_s, 0.0), max(sighting.cpu_s, attempt.cpu_s)
        starting = bool(self.request.workers) and (not sighting.heartbeat or sighting.heartbeat.state == "starting")
        for seats, each in ((record.seats, shape), (record.homes, SHARD)):
            for name, count in seats.items():
                if name in roster.members:
                    pool = roster.pools[roster.nodes.pool[roster.members[name].number]]
                    pace = PACES.get(self._yielded[name].stance, 0.0) if name in self._yielded else 1.0
                    core_s, grams = count * each.cores * elapsed_s, pool.grams_per_kwh[int(until_s // HOUR_S) % 24]
                    busy_s = pace * core_s if self.request.workers else cpu_s  # Ray's workers are not its children
                    record.account.hold(
                        pool, core_s, busy_s, count * each.gpus * elapsed_s, self._settings.power, grams
                    )
                    pace *= not starting
                    record.account.lose((1 - pace) * core_s)
                    worked_s = pace * elapsed_s * count / (self.request.workers or 1) * (each is shape)
                    record.worked_s += worked_s
                    attempt.unsaved_s += worked_s
                    attempt.useful_core_s += pace * core_s
        self._price()

    def _price(self) -> None:
        prices = [pool.price for pool in self._roster.pools if pool.kind == "dedicated"]
        self.record.dedicated_cost = self.record.account.dedicated_cost(min(prices, default=PRICES["dedicated"]))

    def _read(self, attempt: Attempt, heartbeat: Heartbeat) -> None:
        record, self.heartbeat = self.record, heartbeat
        if heartbeat.whole_done:
            record.done = min(max(heartbeat.whole_done, 0.0), 1.0)
        if heartbeat.saved_rows > (attempt.saved_rows or 0):
            record.failures *= attempt.saved_rows is None  # the first may be an earlier attempt's checkpoint
            record.resumes, attempt.unsaved_s, attempt.useful_core_s = True, 0.0, 0.0
        attempt.saved_rows = heartbeat.saved_rows
        for tier, count in heartbeat.recoveries.items():
            record.account.recoveries[tier] += max(count - attempt.recoveries.get(tier, 0), 0)
            attempt.recoveries[tier] = count
        cores = self.request.cores * sum(record.seats.values()) + SHARD.cores * sum(record.homes.values())
        record.account.lose(cores * max(heartbeat.paused_s - attempt.paused_s, 0.0))
        attempt.paused_s = heartbeat.paused_s

    def _end(self, attempt: Attempt, sighting: Sighting, now_s: float) -> None:
        record, status, evicted = self.record, sighting.status, self.evicted_from(attempt.node)
        record.status = status
        if record.state != "running" or sighting.told:
            reason = sighting.told if record.state == "running" else record.reason
            return self._interrupt(attempt, reason, not sighting.killed, now_s)
        if evicted and evicted.reason != OVER_MEMORY:
            return self._interrupt(attempt, f"evicted: {evicted.reason}", evicted.stance == Stance.MIGRATE, now_s)
        if status == 0 and not evicted:
            record.attempt = None
            return self.meet("succeed", "", min(sighting.ended_s or now_s, now_s))
        record.failures += 1
        reason = "its runner vanished" if status is None else f"it ended with status {status}"
        # Status 1 from a trainer may be a task that it could not recover. From another command it is its own fault.
        passing = status is None or status > 128 or (status == 1 and self.heartbeat is not None)
        if passing and not evicted and record.failures < MAX_FAILURES:
            return self._interrupt(attempt, reason, False, now_s)
        record.attempt = None
        tries = f", {record.failures} times running" if record.failures > 1 else ""
        return self.meet("fail", evicted.reason if evicted else reason + tries, now_s)

    def _interrupt(self, attempt: Attempt, reason: str, saved: bool, now_s: float) -> None:
        record, job = self.record, self.job
        if record.state == "running":
            self._roster.placement.seat(job, {}, {})
        if record.state != "cancelling":
            lost_s = 0.0 if saved and job.resumes else job.unsaved_s if job.resumes else record.worked_s
            record.account.lose(attempt.useful_core_s * min(lost_s / (attempt.unsaved_s or math.inf), 1.0))
            record.worked_s, record.done = max(record.worked_s - lost_s, 0.0), record.done if job.resumes else None
            record.longest_s = max(record.longest_s, lost_s)
            record.account.recoveries["job"] += 1
            record.status = None
            self._price()
        record.attempt, job.review_s, job.waiting_since_s = None, -math.inf, now_s
        if record.attempts >= MAX_ATTEMPTS and record.state == "running":
            self.meet("fail", f"it was interrupted {MAX_ATTEMPTS:,} times", now_s)
        self.meet("interrupt", reason, now_s)

    def _numbered(self, by_name: Mapping[str, Value]) -> dict[int, Value]:
        members = self._roster.members
        return {members[name].number: value for name, value in by_name.items() if name in members}
