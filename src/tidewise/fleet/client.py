"""Submitting jobs, and asking after them. Any of these starts a scheduler if jobs need one and none runs."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from threading import Thread

from tidewise._errors import InputError
from tidewise.contracts.bulletin import FleetView, JobView
from tidewise.contracts.job import Record, Request
from tidewise.control.fleet.capacity import matches
from tidewise.control.fleet.lifecycle import ended
from tidewise.fleet import files
from tidewise.fleet.harvest.family import check_kernel
from tidewise.fleet.settings import DEFAULT, FILE, Settings, fleet_folder, read_settings
from tidewise.fleet.store import JobStore

LOCK, VIEW, LOG = "scheduler.lock", "view.json", "scheduler.log"
POLL_S, WAKE_S = 0.1, 60.0
CHUNK_BYTES, MAX_LOG_BYTES = 2**20, 2**24


class Fleet:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder.absolute() if folder else fleet_folder()
        self._store = JobStore(self.folder)

    def close(self) -> None:
        self._store.close()

    def submit(self, request: Request) -> int:
        """The job gets this process's environment."""
        check_kernel()
        request = _checked(request, read_settings(self.folder), self.folder / FILE)
        number = self._store.add(request, Record(submitted_s=time.time()), os.environ)
        self._wake()
        return number

    def job(self, number: int) -> JobView:
        self._store.job(number)
        self._wake()
        return JobView.of(*self._store.job(number))

    def jobs(self, ended_most: int) -> list[JobView]:
        self._wake()
        stored = {each.id: each for each in (*self._store.open_jobs(), *self._store.ended_jobs(ended_most))}
        return [JobView.of(*stored[number]) for number in sorted(stored)]

    def view(self) -> FleetView | None:
        """None unless a scheduler runs."""
        found = files.read(self.folder / VIEW) if files.locked(self.folder / LOCK) else {}
        return FleetView.model_validate(found["view"]) if found else None

    def cancel(self, number: int) -> None:
        """Returns at once; the job has its grace to end in."""
        self._store.job(number)
        self._store.cancel(number)
        self._wake()

    def wait(self, number: int) -> JobView:
        while not ended((job := self.job(number)).state):
            time.sleep(POLL_S)
        return job

    def output(self, number: int, follow: bool = False) -> Iterator[tuple[int, bytes]]:
        """What each attempt wrote to standard output and standard error, in pieces with the attempt's number."""
        attempt, offset = 1, 0
        while True:
            job, path, piece = self.job(number), self._store.log(number, attempt), b""
            if path.exists():
                with path.open("rb") as log:
                    log.seek(offset)
                    piece = log.read(CHUNK_BYTES)
            if piece:
                offset += len(piece)
                yield attempt, piece
            elif attempt < job.attempts:
                attempt, offset = attempt + 1, 0
            elif follow and not ended(job.state):
                time.sleep(POLL_S)
            else:
                return

    def give_notice(self, node: str | None, seconds: float) -> list[str]:
        """To the named node, or else to all that this machine has. Returns their names."""
        nodes, settings = self.folder / "nodes", read_settings(self.folder)
        joined = [each.parent.name for each in nodes.glob(f"*/{files.JOINED}") if files.locked(each)]
        here = sorted({*settings.nodes, *joined})
        if node and node not in here and not (settings.ray and re.fullmatch(r"\w[\w.-]{0,62}", node)):
            raise InputError(f"there is no node {node!r}; this machine has {', '.join(here) or 'none'}")
        if not (names := [node] if node else here):
            raise InputError("this machine has no node; name one")
        for name in names:
            (nodes / name).mkdir(0o700, parents=True, exist_ok=True)
            files.give_notice(nodes / name, seconds)
        self._wake()
        return names

    def _wake(self) -> None:
        """Returns once the new scheduler has looked at every job, so that what is read next is true."""
        if not self._store.open_count() or files.locked(self.folder / LOCK):
            return
        read_settings(self.folder)
        path, began_s = self.folder / LOG, time.time()
        with path.open("wb" if path.exists() and path.stat().st_size > MAX_LOG_BYTES else "ab") as log:
            command = sys.executable, "-P", "-m", "tidewise.fleet.daemon", self.folder
            process = subprocess.Popen(
                command, cwd="/", stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        Thread(target=process.wait, daemon=True).start()
        while process.returncode is None and time.time() - began_s < WAKE_S:
            if files.read(self.folder / VIEW).get("view", {}).get("time", 0) >= began_s:
                return
            time.sleep(POLL_S / 2)
        if process.returncode:
            raise ChildProcessError(f"the scheduler could not start, and the jobs wait for it; see {path}")


def _checked(request: Request, settings: Settings, file: Path) -> Request:
    """Refuse now what could never start."""
    clusters = settings.clusters
    name = request.cluster or (next(iter(clusters)) if len(clusters) == 1 else DEFAULT)
    if name not in clusters:
        given = f"--cluster is {name!r}" if request.cluster else "--cluster is missing"
        raise InputError(f"{given}; expected one of {', '.join(clusters)}")
    if request.workers and not settings.ray:
        raise InputError(
            f"--workers spreads a job over a Ray cluster, and {file} names none. On this machine, ask for --cores"
        )
    program = request.command[0]
    if not shutil.which(str(Path(request.folder, program)) if "/" in program else program) and not settings.ray:
        raise InputError(f"the command {program!r} was not found, or may not be run")
    cluster = clusters[name]
    pools = [
        pool
        for pool, cores in cluster.cores.items()
        if cores >= request.cores and cluster.gpus.get(pool, request.gpus) >= request.gpus
    ]
    if not pools:
        raise InputError(f"the job needs more cores or GPUs than the cluster {name} may have of any one pool")
    nodes = {each: node for each, node in settings.nodes.items() if node.pool in pools}
    tags = (settings.pools[node.pool].tags(node.pool, each, node.gpus) for each, node in nodes.items())
    if not settings.ray and nodes and not any(matches(each, tuple(request.tags.items())) for each in tags):
        raise InputError(f"no node of the cluster {name} has the tags that --tag asks for")
    for flag in ("cores", "gpus", "memory_mb") if not settings.ray else ():
        if getattr(request, flag) > (most := max((getattr(node, flag) for node in nodes.values()), default=0)):
            wanted = f"--{flag.replace('_', '-')} is {getattr(request, flag):g}"
            raise InputError(f"{wanted}, but no node of the cluster {name} has more than {most:g}")
    return request.model_copy(update={"cluster": name})
