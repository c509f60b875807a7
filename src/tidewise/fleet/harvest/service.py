"""Watching the protected service from outside: its threads' time on and waiting for a core, and memory."""

import os

import psutil

from tidewise._cgroups import CpuQuota
from tidewise._errors import InputError
from tidewise.fleet.harvest import cgroups, family

PRESSURE = "/proc/pressure/memory"


class Service:
    """The process and all below it, such as a server's workers, but never `harvest` or its job."""

    def __init__(self, pid: int) -> None:
        family.check_kernel()
        try:
            self._process = psutil.Process(pid)
            self.cores = os.sched_getaffinity(pid)
        except (psutil.Error, OSError, ValueError, OverflowError) as error:
            raise InputError(f"--protect is {pid}, but there is no such process") from error
        self._files: list[str] = []
        self._counted: dict[str, tuple[int, int]] = {}
        self._stalled_us, self._limits = self._read_stalled_us(), cgroups.memory_limits(pid)
        self.quota = CpuQuota(pid).cores
        """The cores that it and the job may use between them."""
        self.alive = True

    def survey(self) -> None:
        pid = self._process.pid
        try:
            self.alive = family.is_alive(self._process)
            self.cores = os.sched_getaffinity(pid)
        except (psutil.Error, OSError):
            self.alive = False
        pids = [pid, *family.descendants(pid, without=os.getpid())] if self.alive else []
        self._files = [f"{thread}/schedstat" for each in pids for thread in family.threads(each)]

    def times_s(self) -> tuple[float, float]:
        """Running and waiting to run since the last call, for each of its cores."""
        ran_ns = waited_ns = 0
        before, self._counted = self._counted, {}
        for name in self._files:
            if numbers := family.read(name).split():
                ran, waited = self._counted[name] = int(numbers[0]), int(numbers[1])
                then_ran, then_waited = before.get(name, (ran, waited))
                ran_ns, waited_ns = ran_ns + ran - then_ran, waited_ns + waited - then_waited
        cores = min(len(self.cores), self.quota)
        return ran_ns / 1e9 / cores, waited_ns / 1e9 / cores

    def memory(self) -> tuple[float, float]:
        """The share that is available, and the seconds since the last call for which some task stalled on it."""
        memory, then_us, self._stalled_us = psutil.virtual_memory(), self._stalled_us, self._read_stalled_us()
        free = min([memory.available / memory.total, *(limit.free() for limit in self._limits)])
        return free, (self._stalled_us - then_us) / 1e6

    def _read_stalled_us(self) -> int:
        """0 on a kernel without pressure stall information."""
        return int(family.read(PRESSURE).partition(b"\n")[0].rpartition(b"=")[2] or 0)
