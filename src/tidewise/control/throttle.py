"""A proportional-integral law that holds a backlog at its setpoint by scaling work.

It works on the logarithm of the work, and measures time in latency targets. A saturated queue then
has the same dynamics in every service (1% more work adds 0.01 targets of backlog per target of
time), so one set of gains fits all.
"""

import math

PROPORTIONAL = 1.2  # corrects a backlog in about one target; much more, and the queue's own delay makes it ring
INTEGRAL = 0.4  # a third of the above, which is close to critical damping
LONGEST_STEP = 0.3  # a pause is one observation, however long it lasted
EMPTY = 0.35  # a backlog under this share of its setpoint means that there is capacity to spare
RECOVERY_MS = 200.0  # a service with a long target still recovers at this pace


class Throttle:
    def __init__(self, target_ms: float) -> None:
        self.target_ms = target_ms
        self._level = 0.0
        self._empty_for = 0.0
        self.share = 1.0
        """The share of the full work that is allowed."""

    @property
    def released(self) -> bool:
        """Nothing is held back, and nothing would be at the setpoint either."""
        return self._level == 0 and self.share == 1

    def close(self, least: float) -> None:
        self._level, self._empty_for, self.share = math.log(least), 0.0, least

    def step(self, elapsed_ms: float, backlog_ms: float, setpoint_ms: float, least: float, used: float | None) -> None:
        """`least` bounds the share from below. `used` is the share of the full work that was really done."""
        error = min((backlog_ms - setpoint_ms) / self.target_ms, 1.0)
        step = min(elapsed_ms / self.target_ms, LONGEST_STEP)
        if backlog_ms < EMPTY * setpoint_ms:
            # An empty queue does not say how much capacity is spare, so climb faster the longer it lasts.
            step = elapsed_ms / min(self.target_ms, RECOVERY_MS)
            self._level -= INTEGRAL * error * step * (1 + self._empty_for + step / 2)
            self._empty_for += step
        else:
            self._empty_for = 0.0
            self._level -= INTEGRAL * error * step
            if error > 0 and used is not None:
                # Deadlines are cutting work that this law allowed. They are blind to value, so take over.
                self._level += step * min(used / self.share - 1, 0.5)
        floor = math.log(least)
        self._level = min(max(self._level, floor), 0.0)
        output = self._level - PROPORTIONAL * error
        self.share = least if output <= floor else math.exp(min(output, 0.0))
