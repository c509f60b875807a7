"""The settings of a running job: its workers, their shares and threads, and the time between its checkpoints."""

import math
from collections.abc import Sequence

LEAST_EVERY_S, MOST_EVERY_S = 10.0, 3600.0
LEAST_SHARE = 0.05  # of the fastest worker's, so that a slow one is still measured
WASTEFUL, THRIFTY = 0.35, 0.6  # of the workers' time, spent on their own rows


def checkpoint_every_s(saving_s: float, loss_rate: float) -> float:
    """Young's interval, at which saving costs as much as the work that losses undo. The rate is a second's."""
    return min(max(math.sqrt(2 * saving_s / max(loss_rate, 1e-12)), LEAST_EVERY_S), MOST_EVERY_S)


def shares(speeds: Sequence[float]) -> list[float]:
    """Of each step's rows, so that all workers finish it together."""
    floor = LEAST_SHARE * max(speeds) or 1.0
    total = sum(max(speed, floor) for speed in speeds)
    return [max(speed, floor) / total for speed in speeds]


def threads(cores: float, speed: float) -> int:
    """More threads than a throttled node has cores for would only wait for each other."""
    return max(1, math.floor(cores * speed + 0.25))


def workers(now: int, most: int, rows_per_s: float, own_rows_per_s: Sequence[float]) -> int:
    """One fewer where workers mostly wait for each other, and one more where they seldom do."""
    if len(own_rows_per_s) != now or rows_per_s <= 0 or min(own_rows_per_s) <= 0:
        return now
    efficiency = rows_per_s / sum(own_rows_per_s)
    return min(max(now - (efficiency < WASTEFUL) + (efficiency > THRIFTY), 1), most)
