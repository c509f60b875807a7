"""Taking the steady skew of proxies' clocks out of the times at which they say that requests came in."""

from bisect import bisect_right
from collections import deque

KEPT = 256
STEADY, STEADY_SHARE = 16, 1 / 8  # an offset must be this common to be a clock's: so up to eight clocks
LONGEST_WAIT_MS = 60_000.0  # proxies give up by then, so more can only be a wrong clock
WIDTH_MS = 5.0  # proxies stamp whole milliseconds, and the network adds its own noise


class Skew:
    """An offset is our clock at a request's arrival less its stamp: the wait, plus the skew.

    With no queue there is no wait, so an offset that is common then belongs to a clock. A few forged
    stamps make no clock, and many make one of their own, which leaves the honest clocks as they were.
    """

    def __init__(self) -> None:
        self._offsets_ms: deque[float] = deque(maxlen=KEPT)
        self._count = 0
        self._clocks_ms = [0.0]
        self.known = False
        """Some clock has been seen to be steady."""

    def wait_ms(self, offset_ms: float, calm: bool) -> float:
        """`calm` says that the service was idle, so that the request cannot have queued for it."""
        if calm:
            self._offsets_ms.append(offset_ms)
            self._count += 1
            if not self._count % (STEADY // 2):
                self._find_clocks()
        clocks_ms = self._clocks_ms
        place = bisect_right(clocks_ms, offset_ms + WIDTH_MS)
        wait_ms = offset_ms - clocks_ms[place - 1] if place else 0.0
        return wait_ms if 0 < wait_ms < LONGEST_WAIT_MS else 0.0

    def _find_clocks(self) -> None:
        offsets_ms = sorted(self._offsets_ms)
        least = max(STEADY, STEADY_SHARE * len(offsets_ms))
        clocks_ms, start = [], 0
        while start < len(offsets_ms):
            end = bisect_right(offsets_ms, offsets_ms[start] + 2 * WIDTH_MS)
            if end - start >= least:
                clocks_ms.append(offsets_ms[(start + end) // 2])
                start = end
            else:
                start += 1
        self.known = bool(clocks_ms)
        if not clocks_ms or any(abs(offset_ms) <= WIDTH_MS for offset_ms in offsets_ms):
            clocks_ms.append(0.0)  # a clock that agrees with ours needs no crowd to be believed
        self._clocks_ms = sorted(clocks_ms)
