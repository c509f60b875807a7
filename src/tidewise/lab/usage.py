"""The CPU time that a process and those below it take, over time."""

from contextlib import suppress

import numpy as np
import psutil

from tidewise.lab.report import Points

SURVEY_S = 2.0  # finding the children reads all of /proc, which a replay would feel


class Usage:
    def __init__(self, *pids: int) -> None:
        self._roots = [psutil.Process(pid) for pid in pids]
        self._taken_s = dict.fromkeys(self._roots, 0.0)
        self._surveyed_s = -SURVEY_S
        self._times_s: list[float] = []
        self._totals_s: list[float] = []

    def sample(self, time_s: float) -> None:
        if time_s - self._surveyed_s >= SURVEY_S:
            self._surveyed_s = time_s
            for root in self._roots:
                with suppress(psutil.Error):
                    self._taken_s = dict.fromkeys(root.children(recursive=True), 0.0) | self._taken_s
        for process in self._taken_s:
            with suppress(psutil.Error):  # one that has ended keeps its last reading
                self._taken_s[process] = max(self._taken_s[process], sum(process.cpu_times()[:2]))
        self._times_s.append(time_s)
        self._totals_s.append(sum(self._taken_s.values()))

    def seconds(self, start_s: float, end_s: float) -> float:
        start, end = np.interp([start_s, end_s], self._times_s, self._totals_s)
        return float(end - start)

    def cores(self, start_s: float, end_s: float) -> float:
        return self.seconds(start_s, end_s) / (end_s - start_s)

    def over_time(self, bin_s: float) -> Points:
        starts_s = np.arange(0, self._times_s[-1] - bin_s, bin_s).tolist()
        return [(start_s + bin_s / 2, self.cores(start_s, start_s + bin_s)) for start_s in starts_s]
