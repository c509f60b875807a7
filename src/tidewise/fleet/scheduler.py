"""The live scheduler's step: hear the nodes, plan, write down what was decided, and only then give orders."""

import math
from collections import defaultdict
from collections.abc import Mapping

from tidewise.contracts.assignment import Assignment
from tidewise.contracts.bulletin import FleetView, PoolView
from tidewise.contracts.job import ATTEMPT_VARIABLE
from tidewise.control.fleet.capacity import Cluster
from tidewise.control.fleet.lifecycle import ended
from tidewise.control.fleet.planner import Planner
from tidewise.control.yielding import OVER_MEMORY
from tidewise.fleet.assigning import Assigner
from tidewise.fleet.host import Launch, Order, Orders, Report, Sighting
from tidewise.fleet.roster import Roster
from tidewise.fleet.settings import Settings
from tidewise.fleet.store import JobStore
from tidewise.fleet.tracked import Tracked

REVIEW_S, SAVE_S, LEARN_S = 2.0, 2.0, 60.0
LEARNED = "learned"
RESUME = Assignment(resume=True)  # so that `tidewise train` goes on even without its flag


class Scheduler:
    def __init__(self, store: JobStore, settings: Settings, now_s: float) -> None:
        self._store, self._settings = store, settings
        self.roster = Roster(store.folder, settings, store.note(LEARNED), now_s)
        noticing_s = settings.silence_s if settings.ray else 1.0
        self._planner = Planner(self.roster.placement, noticing_s, REVIEW_S)
        number = {name: place for place, name in enumerate(settings.pools)}
        self._clusters = {
            name: Cluster(
                {number[pool]: most for pool, most in each.cores.items()},
                {number[pool]: most for pool, most in each.gpus.items()},
            )
            for name, each in settings.clusters.items()
        }
        self.tracked: dict[int, Tracked] = {}
        self._assigners: dict[int, Assigner] = {}
        self._newest = 0
        self._then_s = self._saved_s = self._learned_s = now_s

    def step(self, now_s: float, elapsed_s: float) -> None:
        if now_s < self._then_s:  # the wall clock was set back
            for tracked in self.tracked.values():
                tracked.job.review_s = now_s
        self._then_s = now_s
        self._read_news(now_s)
        self._save(now_s)  # a job that is started twice under one number could be neither found nor fenced
        self._hear(self.roster.exchange(self._orders(now_s), now_s, elapsed_s), now_s)
        states = ("running", "leaving") if self.roster.settling else ("running", "leaving", "waiting")
        self._planner.plan(now_s, [each.job for each in self.tracked.values() if each.record.state in states])
        for tracked in self.tracked.values():
            self._follow_plan(tracked, now_s)
        self._save(now_s)

    def close(self) -> None:
        self._store.save((number, each.record) for number, each in self.tracked.items() if each.record.attempt)
        self._store.keep_note(LEARNED, self.roster.learned())

    def view(self, now_s: float) -> FleetView:
        roster, placement, pools = self.roster, self.roster.placement, []
        for number, (pool, stated) in enumerate(zip(roster.pools, self._settings.pools.values(), strict=True)):
            members = roster.nodes.members[number]
            usable = members[placement.usable[members]]
            pools.append(
                PoolView(
                    name=pool.name,
                    kind=pool.kind,
                    place="/".join(filter(None, (stated.region, stated.zone))),
                    price=pool.price,
                    nodes=len(usable),
                    cores=placement.profiles.firm[usable].sum(),
                    held=max(roster.nodes.held[members, 0].sum().round(6), 0),
                    life_s=1 / placement.profiles.survival.overall()[number],
                )
            )
        waiting = sum(each.record.state == "waiting" for each in self.tracked.values())
        return FleetView(
            time=now_s, pools=pools, waiting=waiting, running=len(self.tracked) - waiting, troubles=roster.troubles
        )

    def _read_news(self, now_s: float) -> None:
        for stored in self._store.open_jobs(self._newest):
            cluster = self._clusters.get(stored.request.cluster or "") or Cluster({})
            tracked = self.tracked[stored.id] = Tracked(stored, cluster, self.roster, self._settings)
            self._newest = stored.id
            if stored.request.workers:
                self._assigners[stored.id] = Assigner(tracked, self.roster, self._settings.ray)
        for number in self._store.cancels():
            if number in self.tracked:
                self.tracked[number].meet("cancel", "", now_s)

    def _orders(self, now_s: float) -> Mapping[str, Orders]:
        orders: defaultdict[str, Orders] = defaultdict(Orders)
        for number, tracked in self.tracked.items():
            record, assigner = tracked.record, self._assigners.get(number)
            if not record.attempt:
                continue
            assignment = assigner.assignment(now_s) if assigner else RESUME if record.attempts > 1 else None
            launch = None if tracked.seen or (assigner and not assignment) else self._launch(tracked, now_s)
            log = self._store.log(number, record.attempts)
            order = Order(launch, record.state != "running", assignment, log.stat().st_size if log.exists() else 0)
            orders[record.attempt.node].attempts[tracked.key] = order
            for name in assigner.occupied() if assigner else ():
                orders[name].guests.add(tracked.key)
        return orders

    def _launch(self, tracked: Tracked, now_s: float) -> Launch | None:
        request, roster, attempt = tracked.request, self.roster, tracked.record.attempt
        if not attempt or attempt.node not in roster.members:
            return None
        node = roster.members[attempt.node].number
        environment = {"OMP_NUM_THREADS": str(math.ceil(request.cores)), "PYTHONUNBUFFERED": "1"}
        environment |= self._store.environment(tracked.id)
        environment |= {
            ATTEMPT_VARIABLE: str(tracked.record.attempts),
            **(roster.environment if request.workers else {}),
        }
        if roster.nodes.size[node, 1]:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, attempt.gpus))
        until_s = now_s + roster.pools[roster.nodes.pool[node]].open_for_s(now_s) - roster.drain_s
        memory_mb = 0 if request.workers else request.memory_mb
        return Launch(list(request.command), request.folder, environment, self._settings.grace_s, until_s, memory_mb)

    def _hear(self, reports: Mapping[str, Report], now_s: float) -> None:
        members = self.roster.members
        for tracked in self.tracked.values():
            record = tracked.record
            if not (attempt := record.attempt):
                continue
            for name in {attempt.node, *record.seats, *record.homes} & reports.keys():
                tracked.hear_harvests(name, reports[name].yielded.get(tracked.key))
                if (yielded := tracked.evicted_from(name)) and yielded.reason != OVER_MEMORY:
                    self._planner.evict(tracked.job, members[name].number, now_s, f"evicted: {yielded.reason}")
            if attempt.node not in members or members[attempt.node].life != attempt.life:
                tracked.lose(now_s)
            elif attempt.node in reports and (sighting := reports[attempt.node].attempts.get(tracked.key)):
                self._keep_log(tracked, sighting)
                tracked.see(sighting, now_s)

    def _keep_log(self, tracked: Tracked, sighting: Sighting) -> None:
        if sighting.log:
            path = self._store.log(tracked.id, tracked.record.attempts)
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with path.open("ab") as log:
                log.write(sighting.log[max(log.tell() - sighting.log_from, 0) :])  # an answer may overlap the last

    def _follow_plan(self, tracked: Tracked, now_s: float) -> None:
        record, job, roster = tracked.record, tracked.job, self.roster
        if record.state == "running" and record.attempt:
            node = roster.members[record.attempt.node].number
            seats, homes = ({roster.names[n]: count for n, count in each.items()} for each in (job.seats, job.homes))
            # An elastic job's command stays where it is while its tasks move, for as long as its own node does.
            stays = job.seats and roster.placement.keeps(job, {node: 1}) if job.shards else node in job.seats
            if not stays:
                tracked.meet("leave", job.cause or "its node was taken away", now_s)
            elif (seats, homes) != (record.seats, record.homes) and self._ready(tracked):
                tracked.note_seats()
            tracked.estimate()
        elif record.state == "waiting" and job.seats:
            self._begin(tracked, now_s)
        elif record.state == "waiting" and job.reason != record.reason:
            record.reason, tracked.changed = job.reason, True

    def _ready(self, tracked: Tracked) -> bool:
        """A task must not start on a service's machine before the node has said how to protect the service."""
        names = {self.roster.names[node] for node in (*tracked.job.seats, *tracked.job.homes)}
        held = {*tracked.record.seats, *tracked.record.homes} if tracked.record.attempt else set()
        return all(self.roster.members[name].ready for name in names - held)

    def _begin(self, tracked: Tracked, now_s: float) -> None:
        """Once those that are leaving its node have gone."""
        job, nodes = tracked.job, self.roster.nodes
        node = next(iter(job.homes or job.seats))
        name = self.roster.names[node]
        there = [each for each in self.tracked.values() if each.record.attempt and name in each.record.seats]
        held = [sum(each.job.shape[part] * each.record.seats[name] for each in there) for part in range(3)]
        wanted = [amount * job.seats.get(node, 0) for amount in job.shape]
        if self._ready(tracked) and (nodes.size[node] + 1e-6 - held >= wanted).all():
            taken = {gpu for each in there if each.record.attempt for gpu in each.record.attempt.gpus}
            free = [gpu for gpu in range(int(nodes.size[node, 1])) if gpu not in taken]
            tracked.begin(name, free[: int(wanted[1])], now_s)
            if job.shards:
                self._assigners[tracked.id] = Assigner(tracked, self.roster, self._settings.ray)

    def _save(self, now_s: float) -> None:
        regular = abs(now_s - self._saved_s) >= SAVE_S
        due = [each for each in self.tracked.values() if each.changed or (regular and each.record.attempt)]
        if due:
            self._store.save((each.id, each.record) for each in due)
        for each in due:
            each.changed = False
            if ended(each.record.state):
                del self.tracked[each.id]
                self._assigners.pop(each.id, None)
        self._saved_s = now_s if regular else self._saved_s
        if abs(now_s - self._learned_s) >= LEARN_S:
            self._store.keep_note(LEARNED, self.roster.learned())
            self._store.prune()
            self._learned_s = now_s
