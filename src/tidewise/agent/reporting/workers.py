"""Adding up the metrics of a server's workers, since a scrape reaches only one of them.

Each worker keeps its latest samples in a numbered file, in a private folder that is named after their parent
process. A new worker takes over a dead one's file and counts, so totals never fall and the folder stays small.
"""

import json
import multiprocessing
import os
import shutil
import socket
import stat
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import IO, Any

from tidewise.agent.reporting.metrics import METRICS, Key, adds_up

FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat
LISTENING = "0A"  # a state in /proc/net/tcp
ABANDONED_S = 86_400  # a folder that no worker has written to for this long is removed


class Workers:
    def __init__(self, parent: "Workers | None" = None) -> None:
        """`parent` is that of the process which this one was forked from."""
        self.is_worker = parent is not None or _is_worker()
        root = os.getppid() if self.is_worker else os.getpid()
        name = f"tidewise-metrics-{socket.gethostname():.64}-{root}-{_stat(root, 22)}"  # 22 is its start time
        self._name: str = parent._name if parent else name
        self._lock: IO[bytes] | None = None
        self._inherited: dict[Key, float] = {}
        self._ports: set[int] | None = None

    def publish(self, samples: dict[Key, float]) -> None:
        folder, pid = self._folder(), os.getpid()
        if self._lock is None or not self._file.with_suffix(".lock").exists():
            self._claim(folder)
        totals = {**self._inherited, **{key: value + self._inherited.get(key, 0.0) for key, value in samples.items()}}
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps({"version": 1, "pid": pid, "ports": [*self.ports], "samples": [*totals.items()]}))
        draft.replace(self._file)

    def gather(self, own: dict[Key, float]) -> dict[Key, float]:
        """The counts of all workers summed, and the gauges of each live one. `own` are this process's samples."""
        if self.is_worker:
            self.publish(own)  # first, so that no later scrape of another worker shows less than this one
        samples, modules = defaultdict(float, {} if self.is_worker else own), {key[1] for key in own}
        for worker in filter(None, map(_load, self._folder().glob("*.json"))):
            # One that listens on a port which this process does not is scraped there.
            if self.ports.issuperset(worker["ports"]):
                live = alive(worker["pid"])
                for key, value in worker["samples"].items():
                    if key[1] in modules and (live or adds_up(key)):
                        samples[key if adds_up(key) else (*key, str(worker["pid"]))] += value
        return samples

    @property
    def ports(self) -> set[int]:
        if self._ports is None:
            self._ports = _listening_ports()
        return self._ports

    def _folder(self) -> Path:
        folder = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir(), self._name)
        if self.is_worker:
            folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            found = folder.lstat()
            if not stat.S_ISDIR(found.st_mode) or (found.st_uid != os.geteuid() and os.geteuid()):
                raise PermissionError(f"{folder} is not this user's folder")
        return folder

    def _claim(self, folder: Path) -> None:
        import fcntl

        for number in count():
            self._file = folder / f"{number}.json"
            self._lock = self._file.with_suffix(".lock").open("ab")
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held until this process ends
                dead = _load(self._file) or {"ports": self.ports, "samples": {}}
                if self.ports == set(dead["ports"]):
                    self._inherited = {key: value for key, value in dead["samples"].items() if adds_up(key)}
                    break
            self._lock.close()
        for other in folder.parent.glob("tidewise-metrics-*"):
            with suppress(OSError):
                if time.time() - other.lstat().st_mtime > ABANDONED_S:
                    shutil.rmtree(other)


def alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _load(file: Path) -> dict[str, Any] | None:
    try:
        worker = json.loads(file.read_bytes())
        return {**worker, "samples": {tuple(key): value for key, value in worker["samples"] if key[0] in METRICS}}
    except (OSError, ValueError):
        return None


def _is_worker() -> bool:
    """Servers start their workers with `multiprocessing`, or by a bare fork, which only Linux tells of."""
    forked = _stat(os.getpid(), 9) & FORKED_WITHOUT_EXEC or "gunicorn.arbiter" in sys.modules
    return bool(forked) or multiprocessing.current_process().name != "MainProcess"


def _stat(pid: int, field: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[field - 3])
    except OSError:
        return 0


def _listening_ports() -> set[int]:
    """None outside Linux. Its tables list the listening sockets first, which spares reading a busy host's others."""
    own, ports = set(), set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            own.add(str(descriptor.readlink()))
    for table in ("tcp", "tcp6"):
        with suppress(OSError), Path("/proc/net", table).open() as lines:
            rows = takewhile(lambda row: row[3] in ("st", LISTENING), map(str.split, lines))
            ports |= {int(row[1].rpartition(":")[2], 16) for row in rows if f"socket:[{row[9]}]" in own}
    return ports
