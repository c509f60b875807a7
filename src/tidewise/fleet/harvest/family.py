"""Finding a process's descendants cheaply: the watcher shares a core with the service that it protects."""

import os
from contextlib import suppress

import psutil

from tidewise._errors import InputError


def threads(pid: int) -> list[str]:
    """Their folders in /proc; none if the process has ended."""
    try:
        return [f"/proc/{pid}/task/{name}" for name in os.listdir(f"/proc/{pid}/task")]  # noqa: PTH208
    except OSError:
        return []


def read(path: str) -> bytes:
    """Empty if its process has ended."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError:
        return b""


def kilobytes(path: str, *names: bytes) -> int:
    """The sum of those lines of a file such as /proc/PID/status."""
    return sum(int(line.split()[1]) for line in read(path).splitlines() if line.partition(b":")[0] in names)


def children(pid: int) -> list[int]:
    return [int(child) for thread in threads(pid) for child in read(f"{thread}/children").split()]


def descendants(pid: int, without: int | None = None) -> list[int]:
    """Parents come before their children. psutil's own search reads every process on the machine."""
    found = [pid]
    for parent in found:
        found += [child for child in children(parent) if child != without]
    return found[1:]


def processes(pids: list[int], known: list[psutil.Process]) -> list[psutil.Process]:
    by_pid = {each.pid: each for each in known}
    for pid in pids:
        with suppress(psutil.Error):
            by_pid[pid] = by_pid.get(pid) or psutil.Process(pid)
    return [by_pid[pid] for pid in pids if pid in by_pid]


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_kernel() -> None:
    own = f"/proc/self/task/{os.getpid()}"
    for name, option in (("children", "CONFIG_PROC_CHILDREN"), ("schedstat", "CONFIG_SCHED_INFO")):
        if not os.access(f"{own}/{name}", os.R_OK):
            raise InputError(f"harvest needs /proc/PID/task/TID/{name}, from a kernel built with {option}")
