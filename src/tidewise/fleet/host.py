"""A node's end of the scheduler: it makes what runs there agree with the orders, and says how things stand.

All that it knows is in the node's folder, and orders say what should be, so either end may die at any point.
"""

import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tidewise._errors import InputError
from tidewise.contracts.assignment import FOLDER_VARIABLE, Assignment, Heartbeat
from tidewise.control.yielding import Stance
from tidewise.fleet import files, runner
from tidewise.fleet.harvest.service import Service
from tidewise.fleet.settings import Protection

LOCK, LOG, BUSY = "lock", "log", "busy"
CHUNK_BYTES = 2**22
USE_S, SURVEY_S = 3.0, 1.0  # the service's use is smoothed over the first
STANCE_S = 5.0  # a harvest that has said nothing for this long has ended


@dataclass
class Launch:
    command: list[str]
    folder: str
    environment: dict[str, str]
    grace_s: float
    until_s: float
    memory_mb: int


@dataclass
class Order:
    launch: Launch | None  # until the node has said that it has the attempt
    leave: bool
    assignment: Assignment | None
    log_bytes: int  # that the scheduler has


@dataclass
class Orders:
    """Keys are JOB-ATTEMPT. Whatever else runs on the node is stale, and is killed."""

    attempts: dict[str, Order] = field(default_factory=dict)
    guests: set[str] = field(default_factory=set)  # those with workers or shards here


@dataclass
class Sighting:
    log_from: int
    log: bytes = b""
    cpu_s: float = 0.0
    heartbeat: Heartbeat | None = None
    ended_s: float | None = None  # once all of its log has been sent
    status: int | None = None  # none, if it vanished
    told: str = ""  # why it was told to leave
    killed: bool = False


@dataclass
class Yielded:
    stance: Stance
    reason: str
    for_s: float


@dataclass
class Report:
    attempts: dict[str, Sighting]
    yielded: dict[str, Yielded]
    notice: bool
    service_cores: float  # NaN if they could not be read
    wrapper: tuple[str, ...]  # the command that puts another under harvest, less its closing --
    stances: str  # the folder in which each guest's harvests have one
    trouble: str = ""


class Host:
    def __init__(self, folder: Path, protection: Protection, tied: bool = False) -> None:
        """With `tied`, the attempts are killed when this process ends."""
        self._folder, self._protection = folder, protection
        self._attempts, self._stances = folder / "attempts", folder / "stances"
        for each in (folder, self._attempts, self._stances):
            each.mkdir(0o700, parents=True, exist_ok=True)
        self._lifeline = os.pipe()[:1] if tied else ()
        self._runners: list[subprocess.Popen[bytes]] = []
        self._assigned: dict[str, Assignment] = {}
        self._service: Service | None = None
        self._wrapper: tuple[str, ...] = ()
        self._use, self._read_s, self._surveyed_s = math.nan, 0.0, -math.inf

    def exchange(self, orders: Orders) -> Report:
        self._runners = [each for each in self._runners if each.poll() is None]
        trouble = self._watch_service()
        self._clear_strays(orders)
        attempts = {}
        for key, order in orders.attempts.items():
            try:
                self._obey(key, order)
                attempts[key] = self._sight(self._attempts / key, order.log_bytes)
            except OSError as error:
                trouble = f"its folder failed: {error}"
        # After the sightings, so that an attempt that harvest ended is never seen without the cause.
        yielded = {each.name: worst for each in self._stances.iterdir() if (worst := _worst(each))}
        use = math.nan if trouble else self._use
        return Report(
            attempts, yielded, files.under_notice(self._folder), use, self._wrapper, str(self._stances), trouble
        )

    def _watch_service(self) -> str:
        if (protect := self._protection.protect) is None:
            return ""
        now_s = time.monotonic()
        if self._service and self._service.alive:
            use = self._service.times_s()[0] * len(self._service.cores) / max(now_s - self._read_s, 1e-3)
            weight = -math.expm1((self._read_s - now_s) / USE_S)
            self._use = use if math.isnan(self._use) else self._use + (use - self._use) * weight
        else:
            try:
                pid = protect if isinstance(protect, int) else int(Path(protect).read_text())
                self._service, self._surveyed_s = Service(pid), -math.inf
            except (OSError, ValueError):
                return f"its service was not found by {protect}"
            flags = {"protect": pid, "agent": self._protection.agent, "bid": self._protection.bid}
            given = (f"--{name}={value}" for name, value in flags.items() if value is not None)
            self._wrapper = sys.executable, "-P", "-m", "tidewise", "harvest", *given
        if now_s - self._surveyed_s >= SURVEY_S:
            self._service.survey()
            self._service.times_s()
            self._surveyed_s = now_s
        self._read_s = now_s
        return "" if self._service.alive else f"its service was not found by {protect}"

    def _clear_strays(self, orders: Orders) -> None:
        wanted = {*orders.attempts, *orders.guests}
        with suppress(OSError):
            for attempt in self._attempts.iterdir():
                if attempt.name not in orders.attempts and files.locked(attempt / LOCK):
                    (attempt / runner.KILL).touch()
                elif attempt.name not in orders.attempts:
                    shutil.rmtree(attempt)
                    self._assigned.pop(attempt.name, None)
            for stances in self._stances.iterdir():
                if stances.name not in wanted:
                    shutil.rmtree(stances)
            if not wanted:
                (self._folder / BUSY).unlink(missing_ok=True)
            elif not (self._folder / BUSY).exists():
                (self._folder / BUSY).touch()

    def _obey(self, key: str, order: Order) -> None:
        attempt = self._attempts / key
        new = not attempt.exists()
        attempt.mkdir(exist_ok=True)
        if order.assignment and order.assignment != self._assigned.get(key):
            order.assignment.write(attempt)
            self._assigned[key] = order.assignment
        if order.leave:
            (attempt / runner.LEAVE).touch()
        elif new and order.launch and (self._protection.protect is None or (self._service and self._service.alive)):
            self._start(attempt, order.launch)

    def _start(self, attempt: Path, launch: Launch) -> None:
        command, environment = launch.command, {**launch.environment, FOLDER_VARIABLE: str(attempt)}
        if self._wrapper:
            limit = [f"--memory-mb={launch.memory_mb}"] * bool(launch.memory_mb)
            command = [*self._wrapper, f"--grace={math.ceil(launch.grace_s)}", *limit, "--", *command]
            environment[files.STANCES_VARIABLE] = str(self._stances / attempt.name)
        files.write(attempt / runner.LAUNCH, **{**vars(launch), "command": command, "environment": environment})
        if (lock := files.lock(attempt / LOCK)) is None:
            return
        try:
            with (attempt / LOG).open("ab") as log:
                descriptors = lock, *self._lifeline
                arguments = [
                    sys.executable,
                    "-P",
                    "-m",
                    runner.__name__,
                    *map(str, (attempt, self._folder, *descriptors)),
                ]
                self._runners.append(
                    subprocess.Popen(
                        arguments,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        pass_fds=descriptors,
                        start_new_session=True,
                    )
                )
        finally:
            os.close(lock)

    def _sight(self, attempt: Path, log_bytes: int) -> Sighting:
        running, pulse = files.locked(attempt / LOCK), files.read(attempt / runner.PULSE)
        sighting = Sighting(log_bytes, cpu_s=pulse.get("cpu_s", 0.0))
        with suppress(FileNotFoundError), (attempt / LOG).open("rb") as log:
            log.seek(log_bytes)
            sighting.log = log.read(CHUNK_BYTES)
        with suppress(InputError):
            sighting.heartbeat = Heartbeat.read(attempt)
        if not running and len(sighting.log) < CHUNK_BYTES:
            sighting.ended_s, sighting.status = pulse.get("ended_s", _last_heard_s(attempt)), pulse.get("status")
            sighting.told, sighting.killed = pulse.get("told", ""), pulse.get("killed", False)
        return sighting


def _last_heard_s(attempt: Path) -> float:
    return (attempt / runner.PULSE if (attempt / runner.PULSE).exists() else attempt).stat().st_mtime


def _worst(stances: Path) -> Yielded | None:
    """Of a job's harvests on this node. One that told its job to leave counts even after it has ended."""
    now_s, found = time.time(), []
    for note in filter(None, map(files.read, stances.glob("*.json"))):
        if note["stance"] >= Stance.MIGRATE or now_s - note["at_s"] < STANCE_S:
            found.append(Yielded(Stance(note["stance"]), note["reason"], now_s - note["since_s"]))
    return max(found, key=lambda each: (each.stance, each.for_s), default=None)
