"""What an elastic job is told while it runs."""

import math

from tidewise.contracts.assignment import Assignment, Seat
from tidewise.control.fleet import timing, tuning
from tidewise.control.fleet.placement import Placement
from tidewise.fleet import files
from tidewise.fleet.roster import Roster
from tidewise.fleet.tracked import Tracked

TUNE_S = 30.0
THROTTLED = 0.9
ASSUMED_SAVING_S = 5.0  # until a checkpoint has been timed
CRASH_RATE = 1 / 86_400  # assumed of a shard's process, on even the most stable node


class Assigner:
    def __init__(self, tracked: Tracked, roster: Roster, address: str | None) -> None:
        self._tracked, self._roster, self._address = tracked, roster, address
        self._last: Assignment | None = None
        self._speeds: dict[str, float] = {}
        self._tuned_s = -math.inf

    def assignment(self, now_s: float) -> Assignment | None:
        """The same object until something changes. None leaves the job with the one that it has."""
        tracked, roster, record = self._tracked, self._roster, self._tracked.record
        if not record.attempt or record.state != "running":
            return None
        held = {*record.seats, *record.homes}
        if not all(name in roster.members and roster.members[name].report for name in held):
            return self._last  # a node that has not said how to protect its service, or one that has just died
        if abs(now_s - self._tuned_s) >= TUNE_S:
            self._tune(roster.placement, now_s)
        names = self._in_order()
        speeds = [self._speeds.get(name, 1.0) for name in names]
        tasks = tracked.heartbeat.workers if tracked.heartbeat else ()
        # A trainer that has timed all its workers divides the rows better than the nodes' spare cores can.
        timed = [task.node for task in tasks if task.rows_per_s] == names
        shares = [None] * len(names) if timed or min(speeds) > THROTTLED else tuning.shares(speeds)
        left = sorted(self.occupied() - held)
        wrappers = {
            name: ("env", f"{files.STANCES_VARIABLE}={report.stances}/{tracked.key}", *report.wrapper, "--")
            for name in sorted(held)
            if (report := roster.members[name].report) and report.wrapper
        }
        fresh = Assignment(
            serial=record.attempt.serial,
            address=self._address,
            shards=tracked.request.shards,
            resume=record.attempts > 1,
            workers=tuple(
                Seat(node=name, share=share, threads=tuning.threads(tracked.request.cores, speed))
                for name, share, speed in zip(names, shares, speeds, strict=True)
            ),
            stable=tuple(record.homes),
            nodes=tuple(sorted(held)),
            leaving=tuple(left),
            gone=tuple(name for name in left if name in roster.members and not roster.members[name].life),
            wrappers=wrappers,
            every_s=tracked.every_s,
        )
        if fresh != self._last:
            record.attempt.serial, tracked.changed = record.attempt.serial + 1, True
            self._last = fresh.model_copy(update={"serial": record.attempt.serial})
        elif tracked.heartbeat and tracked.heartbeat.serial == record.attempt.serial:
            record.attempt.vacating.clear()
        return self._last

    def occupied(self) -> set[str]:
        """The nodes on which its tasks are, or are to be."""
        tracked, heartbeat = self._tracked, self._tracked.heartbeat
        tasks = (*heartbeat.workers, *heartbeat.shards) if heartbeat else ()
        vacating = tracked.record.attempt.vacating if tracked.record.attempt else ()
        return {*tracked.record.seats, *tracked.record.homes, *vacating, *(task.node for task in tasks)}

    def _in_order(self) -> list[str]:
        """A worker whose node still has a seat keeps its place in the list, and so need not move."""
        free = [name for name, count in self._tracked.record.seats.items() for _ in range(count)]
        before = [seat.node for seat in self._last.workers or ()] if self._last else []
        kept: list[str | None] = [None] * len(free)
        for place, name in enumerate(before[: len(free)]):
            if name is not None and name in free:
                kept[place] = free.pop(free.index(name))
        return [name or free.pop(0) for name in kept]

    def _tune(self, placement: Placement, now_s: float) -> None:
        tracked, job, heartbeat, self._tuned_s = self._tracked, self._tracked.job, self._tracked.heartbeat, now_s
        self._speeds = {self._roster.names[node]: round(float(placement.speeds[node]), 1) for node in job.seats}
        saving_s = heartbeat.saving_s if heartbeat and heartbeat.saving_s else ASSUMED_SAVING_S
        every_s = tuning.checkpoint_every_s(saving_s, placement.rollback_rate(job) + CRASH_RATE)
        if not tracked.every_s or not 0.8 < every_s / tracked.every_s < 1.25:
            tracked.every_s = round(every_s)
        most = tracked.request.workers or 1
        if timing.margin_s(job, now_s, 0.0, False) <= 0:
            job.workers = most
        elif heartbeat and heartbeat.state == "training" and sum(job.seats.values()) == job.workers:
            own = [task.rows_per_s for task in heartbeat.workers]
            job.workers = tuning.workers(job.workers, most, heartbeat.rows_per_s, own)
        if sum(job.seats.values()) > job.workers:
            slowest = min(job.seats, key=lambda node: placement.speeds[node])
            seats = {node: count - (node == slowest) for node, count in job.seats.items()}
            placement.seat(job, {node: count for node, count in seats.items() if count}, job.homes)
            tracked.note_seats()
