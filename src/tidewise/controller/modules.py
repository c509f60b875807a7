"""What the controller knows of each module and its replicas, from their reports."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import delete, select

from tidewise.contracts.report import REGISTRATION, KnobFacts, Registration, Report, Rules, Suggestion, Tally
from tidewise.controller.policies.rules import Arm
from tidewise.controller.refusal import RefusalError
from tidewise.controller.storage import schema
from tidewise.controller.storage.store import StorageError, Store

MAX_MODULES, MAX_REPLICAS = 1000, 20_000
REDUCED = 0.97  # of the value that the best tiers earn, or that `keep` asks for
MISSED_REPORTS, GRACE_S = 2, 2.0  # a replica that is silent for longer is gone
RECENT_TICKS = 4  # the panel's figures cover this many, so that they can be read
SHIFT, SHIFT_DEVIATIONS = 0.25, 3.0
MOST_MET = 256
SHORTEST_S = 0.05  # a shorter report says nothing of rates


@dataclass(slots=True)
class Replica:
    name: str
    registration: Registration
    seen_s: float
    tally: Tally = field(default_factory=Tally)
    shifted_s: float = -math.inf  # when its traffic last changed by more than chance
    unread: bool = False  # its tally has not been counted as evidence yet
    serving: bool = False  # a server's master process has an agent too, but never a request
    applied: str = ""  # the stamp that it reported
    arm: Arm = "main"
    rules: Rules = field(default_factory=Rules)
    resolved_for: object = None

    @property
    def current(self) -> bool:
        return self.applied == self.rules.stamp

    def target_ms(self, scenario: str) -> float:
        share = self.rules.shares.get(scenario)
        return (share and share.target_ms) or self.rules.target_ms or self.registration.target_ms


class Met(NamedTuple):
    """The labels and scenarios that a module's replicas have had, which say whose changes belong in its history."""

    labels: tuple[tuple[str, str], ...] = ()
    scenarios: tuple[str, ...] = ()

    def with_those_of(self, registration: Registration) -> "Met":
        labels = tuple(dict.fromkeys((*self.labels, *registration.labels.items())))
        scenarios = tuple(dict.fromkeys((*self.scenarios, *registration.scenarios)))
        return Met(labels[-MOST_MET:], scenarios[-MOST_MET:])


MET = TypeAdapter(Met)


@dataclass
class Module:
    name: str
    registration: Registration
    """The latest, which outlives the replicas."""
    stepped_s: float
    replicas: dict[str, Replica] = field(default_factory=dict)
    met: Met = field(default_factory=Met)
    seen_s: float | None = None
    silent_s: float = 0.0
    """For how long this controller has been listening without a report of it."""
    stale_s: float = 0.0
    """For how long Prometheus has had nothing usable of it."""
    recent: deque[Tally] = field(default_factory=lambda: deque(maxlen=RECENT_TICKS))
    steered: deque[Tally] = field(default_factory=lambda: deque(maxlen=RECENT_TICKS))
    """The same readings with their scenarios, but without canaries and the holdout."""
    suggestions: dict[Arm, Suggestion] = field(default_factory=dict)

    @property
    def keep(self) -> float:
        return min((each.rules.keep or each.registration.keep for each in self.replicas.values()), default=1.0)

    def is_reduced(self, tally: Tally) -> bool:
        """It gives up more value than it was asked to."""
        return tally.earned < REDUCED * self.keep * tally.offered if tally.offered else tally.price_s > tally.floor_s

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.serving]

    @property
    def knobs(self) -> list[KnobFacts]:
        """During a deployment, one name may come in two forms."""
        registrations = self.registration, *(replica.registration for replica in self.replicas.values())
        return list(dict.fromkeys(knob for each in registrations for knob in each.knobs))

    @property
    def remote(self) -> set[str]:
        return {knob.name for knob in self.registration.knobs if knob.remote}

    @property
    def target_ms(self) -> float:
        """That of most of its requests: units may differ, and a scenario's requests are held to the scenario's."""
        scenario, reading = "", self.steered[-1] if self.steered else None
        if reading and reading.scenarios:
            counts = {name: each.requests + each.shed for name, each in reading.scenarios.items()}
            counts[""] = reading.requests - sum(counts.values())
            scenario = max(counts, key=counts.__getitem__)
        targets = sorted(replica.target_ms(scenario) for replica in self.replicas.values())
        return targets[len(targets) // 2] if targets else self.registration.target_ms

    def readings(self) -> dict[Arm, Tally]:
        """Each arm's sum of its replicas' latest reports, per second."""
        readings: dict[Arm, Tally] = {}
        for replica in self.serving:
            if replica.tally.seconds >= SHORTEST_S:
                if replica.arm not in readings:
                    readings[replica.arm] = Tally()
                readings[replica.arm].add(replica.tally, 1 / replica.tally.seconds)
        return readings


class Modules(dict[str, Module]):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: set[str] = set()
        self.replicas = 0

    async def load(self, now_s: float) -> None:
        for row in await self._store.read(select(schema.modules)):
            registration = REGISTRATION.validate_python(row["registration"])
            met = MET.validate_python(row["met"] or ()).with_those_of(registration)
            self[row["name"]] = Module(row["name"], registration, now_s, met=met)

    async def save(self) -> None:
        names, self._unsaved = self._unsaved & self.keys(), set()
        rows = [
            {"name": name, "registration": REGISTRATION.dump_python(self[name].registration), "met": self[name].met}
            for name in names
        ]
        try:
            if rows:
                await self._store.write(self._store.put(schema.modules, rows))
        except StorageError:
            self._unsaved |= names
            raise

    def find(self, name: str) -> Module:
        if name not in self:
            raise RefusalError(404, f"no agent has reported a module named {name!r}")
        return self[name]

    async def forget(self, name: str) -> None:
        if self.find(name).replicas:
            raise RefusalError(409, f"module {name!r} still has replicas that report")
        await self._store.write(delete(schema.modules).where(schema.modules.c.name == name))
        self.pop(name, None)

    def hear(self, report: Report, now_s: float) -> tuple[Module, Replica] | None:
        """None if the replica has yet to register."""
        module = self.get(report.module)
        replica = module.replicas.get(report.replica) if module else None
        if report.registration:
            module, replica = self._register(report, report.registration, now_s)
        if module is None or replica is None:
            return None
        replica.seen_s = module.seen_s = now_s
        replica.applied, module.silent_s = report.stamp, 0.0
        if report.tally.seconds >= SHORTEST_S:
            if _shifted(replica.tally, report.tally):
                replica.shifted_s = now_s
            replica.tally, replica.unread = report.tally, True
            replica.serving = replica.serving or bool(report.tally.requests or report.tally.knobs)
        return module, replica

    def drop_silent(self, every_s: float, elapsed_s: float, now_s: float) -> None:
        for module in self.values():
            module.silent_s += elapsed_s
            for replica in list(module.replicas.values()):
                if abs(now_s - replica.seen_s) > MISSED_REPORTS * every_s + GRACE_S:  # the clock may step back
                    del module.replicas[replica.name]
                    self.replicas -= 1

    def _register(self, report: Report, registration: Registration, now_s: float) -> tuple[Module, Replica]:
        module = self.get(report.module)
        if module is None and len(self) >= MAX_MODULES:
            raise RefusalError(429, f"the controller has {MAX_MODULES:,} modules, which is its limit")
        replica = module.replicas.get(report.replica) if module else None
        if replica is None and self.replicas >= MAX_REPLICAS:
            raise RefusalError(429, f"the controller has {MAX_REPLICAS:,} replicas, which is its limit")
        if module is None:
            module = self[report.module] = Module(report.module, registration, now_s)
            self._unsaved.add(module.name)
        elif registration.knobs == module.registration.knobs:
            registration.knobs = module.registration.knobs  # one copy serves all
        if (registration.knobs or not module.registration.knobs) and registration != module.registration:
            module.registration = registration
            self._unsaved.add(module.name)
        if (met := module.met.with_those_of(registration)) != module.met:
            module.met = met
            self._unsaved.add(module.name)
        if replica is None:
            replica = module.replicas[report.replica] = Replica(report.replica, registration, now_s)
            self.replicas += 1
        replica.registration, replica.resolved_for = registration, None
        return module, replica


def _shifted(before: Tally, after: Tally) -> bool:
    seen, expected = after.requests, before.requests * after.seconds / (before.seconds or math.inf)
    return abs(seen - expected) > max(SHIFT * max(seen, expected), SHIFT_DEVIATIONS * math.sqrt(seen + expected))


def draw(replicas: Iterable[Replica], seed: object) -> list[Replica]:
    """In a random order that every controller would agree on."""
    return sorted(replicas, key=lambda replica: chance(seed, replica.name))


def chance(*seed: object) -> float:
    return int.from_bytes(blake2b(repr(seed).encode(), digest_size=6).digest()) / 2**48
