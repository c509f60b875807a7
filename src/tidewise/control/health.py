"""Throttling a knob whose blocks fail, and probing the tiers that it has lost, to failure or to slowness."""

FAILURE_WEIGHT = 0.1
HEALTHY = 0.01
PATIENCE, MOST_PATIENCE = 32, 256  # refusals between probes: at the most, under half a percent of requests
SELDOM = 1 / 8  # what a refusal counts for when there is no reason to think the tier any faster
MOST_WAIT_MS, LEAST_REFUSALS = 30_000.0, 32  # a quiet service probes by the clock


class Health:
    def __init__(self, tiers: int, tolerated: float, grace_ms: float) -> None:
        """Tiers are taken away once over `tolerated` of the blocks have been failing for `grace_ms`."""
        self._tolerated, self._grace_ms = tolerated, grace_ms
        self._failing_ms: float | None = None
        self._lowest_failed = False
        self._patience, self._probed_ms = PATIENCE, 0.0
        self.failing = 0.0
        """The recent share of blocks that failed. While it is 0, successes need not be noted."""
        self.allowed = tiers
        self.refusals = 0.0

    def note(self, now_ms: float, tier: int, failed: bool) -> None:
        self.failing += (failed - self.failing) * FAILURE_WEIGHT
        if self.failing <= self._tolerated:
            self._failing_ms = None
            if self.failing < HEALTHY:
                self.failing = 0.0
        elif self._failing_ms is None:
            self._failing_ms = now_ms
        if failed and self._failing_ms is not None and now_ms - self._failing_ms >= self._grace_ms:
            self.allowed = min(self.allowed, max(1, (tier + 1) // 2))
        if not tier:
            if self._lowest_failed and not failed:  # what was down is up again
                self._patience = 1
            self._lowest_failed = failed

    def probe_due(self, now_ms: float, in_doubt: bool) -> bool:
        """Ask for each request that is refused a tier. What is never served could never be seen to mend."""
        if not self.refusals:
            self._probed_ms = now_ms
        self.refusals += 1 if in_doubt else SELDOM
        waited = in_doubt and self.refusals >= LEAST_REFUSALS and now_ms - self._probed_ms >= MOST_WAIT_MS
        if self.failing > self._tolerated / 2 or not (waited or self.refusals >= self._patience):
            return False
        self.refusals, self._patience = 0.0, min(max(4 * self._patience, PATIENCE), MOST_PATIENCE)
        return True

    def note_probe_passed(self, tier: int, last: bool) -> None:
        """The tier above is probed at once, unless this was the `last` that was wanted."""
        self.allowed = max(self.allowed, tier + 1)
        self._patience = PATIENCE if last else 1
