"""Telling an overload that the lowest tiers cannot absorb from a burst or a pause, which they can."""

SPAN = 0.2  # in targets of arrivals; a burst that arrives at once never completes a span
SPANS = 2  # a pause grows the backlog in one span only
URGENT = 0.8  # in targets; under this backlog requests are on time, and chance alone may have grown it
SWAMPED = 0.5  # in targets; with this much of the lowest tiers' work in plain sight, there is no need to wait and see
SPARE = 0.2  # while this share of a span goes on higher tiers, a growing backlog is more likely noise
DRAINING = 0.05  # a backlog that falls by less than this share of a span is standing


class Overload:
    def __init__(self, target_ms: float) -> None:
        self.target_ms = target_ms
        self._arrived_ms = self._backlog_ms = self._optional_ms = 0.0
        self._growing = 0

    def step(self, now_ms: float, backlog_ms: float, optional_ms: float, waiting_ms: float) -> bool:
        """Would the backlog stand or grow even without `optional_ms`, the work done above the lowest tiers?

        `waiting_ms` is what the requests known to be waiting would cost at their lowest tiers.
        """
        self._optional_ms += optional_ms
        arrived_ms = now_ms - backlog_ms  # when the requests now being served came in
        span_ms = arrived_ms - self._arrived_ms
        if span_ms >= SPAN * self.target_ms:
            growth_ms = backlog_ms - self._backlog_ms - self._optional_ms
            spare = self._optional_ms > SPARE * span_ms
            standing = backlog_ms > SPAN * self.target_ms and growth_ms > -DRAINING * span_ms and not spare
            self._growing = self._growing + 1 if standing else 0
            self._arrived_ms, self._backlog_ms, self._optional_ms = arrived_ms, backlog_ms, 0.0
        if waiting_ms > SWAMPED * self.target_ms and backlog_ms + waiting_ms > self.target_ms:
            return True
        return self._growing >= SPANS and backlog_ms > URGENT * self.target_ms
