"""Telling a job to leave: who gets SIGTERM, and whether it then gets the CPU time to save its work."""

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from tidewise.fleet.harvest import family

SHELLS = {"ash", "bash", "busybox", "dash", "fish", "ksh", "ksh93", "mksh", "sh", "zsh"}
FILTERS = {"awk", "cat", "gawk", "grep", "gzip", "logger", "mawk", "sed", "tee", "zstd"}
STARVED = 0.05  # of a core


class Notice:
    """SIGTERM goes once to each child of this process, and through shells, which pass none on, to their commands.

    A program's own workers are its to stop, and are told only if it leaves them behind. A filter in a pipeline is
    told last, or the job would die of a broken pipe as it saves. What starts later, such as a trap's command, is not.
    """

    def __init__(self) -> None:
        self._due = set(psutil.Process().children(recursive=True))
        self._working: set[psutil.Process] = set()
        self.began_s = time.monotonic()

    def give(self) -> None:
        """Call it again and again."""
        programs, worked = dict(_through_shells(psutil.Process())), self._working
        # A command is out of sight for as long as its shell takes to die, so those seen before are asked directly.
        self._working = {each for each, program in programs.items() if program not in SHELLS | FILTERS}
        self._working.update(filter(family.is_alive, worked))
        working = worked or self._working  # a shell may be between two commands
        told = {each for each, program in programs.items() if not (working and program in FILTERS)} & self._due
        send(told, signal.SIGTERM)
        self._due -= told


class Starvation:
    def __init__(self) -> None:
        self._ran_s, self._then_s = 0.0, time.monotonic()

    def read(self, processes: Iterable[psutil.Process]) -> bool:
        """Whether they want a core, and have had next to none since the last reading."""
        threads, now_s = [thread for each in processes for thread in family.threads(each.pid)], time.monotonic()
        ran_s = sum(int(family.read(f"{thread}/schedstat").partition(b" ")[0] or 0) for thread in threads) / 1e9
        idle = 0 <= ran_s - self._ran_s < STARVED * (now_s - self._then_s)
        self._ran_s, self._then_s = ran_s, now_s
        return idle and any(family.read(f"{each}/stat").rpartition(b") ")[2].startswith(b"R") for each in threads)


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for each in processes:
        with suppress(psutil.Error):  # psutil checks that the ID has not passed to another process
            each.send_signal(number)


def _through_shells(parent: psutil.Process) -> Iterator[tuple[psutil.Process, str]]:
    for child in family.processes(family.children(parent.pid), []):
        with suppress(psutil.NoSuchProcess):
            try:
                program = Path(child.exe()).name
            except psutil.AccessDenied:
                program = child.name()
            if program:  # else it has ended
                yield child, program
            if program in SHELLS:
                yield from _through_shells(child)
