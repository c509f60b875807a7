"""Telling queueing from waiting on I/O, for time that a request spends inside the application."""

import math

RISE = 0.3  # how fast the baseline follows while the CPU is free
FALL = 0.1  # how fast it follows a shorter wait while the CPU is busy


class Waits:
    """While the CPU has room, no wait can be a queue for it: that is the baseline. The rest is backlog.

    The baseline never rises while the CPU is busy, so a long overload does not become the new normal.
    """

    def __init__(self) -> None:
        self._total_ms, self._count = 0.0, 0
        self._learned = False
        self._excess_ms = 0.0
        self.baseline_ms = 0.0

    def add(self, wait_ms: float, longest_ms: float = math.inf) -> None:
        if wait_ms > 0.0:
            self._total_ms += wait_ms if wait_ms < longest_ms else longest_ms
        self._count += 1

    def backlog_ms(self, busy: bool, in_use: bool) -> float:
        """Close a window. One with no samples repeats the last, as long as blocks are still `in_use`."""
        total_ms, count, self._total_ms, self._count = self._total_ms, self._count, 0.0, 0
        if count:
            excess_ms = total_ms / count - self.baseline_ms
            if not busy:
                self.baseline_ms += excess_ms * (RISE if self._learned else 1.0)
                self._learned = True
            elif excess_ms < 0:
                self.baseline_ms += excess_ms * FALL
            self._excess_ms = max(excess_ms, 0.0)
        if not busy or not (count or in_use):
            self._excess_ms = 0.0
        return self._excess_ms
