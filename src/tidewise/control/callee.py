"""What a module knows of another that it calls, within one scenario."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tidewise.control.stages import Frontier

SAMPLES = 31


class Offer(NamedTuple):
    """What a callee says in its reply."""

    latency_ms: float  # of this request, as it saw that
    points: Sequence[tuple[float, float]]  # what each deadline would earn there


class Callee:
    """Its time is its budget if it has been given one, else what it offers, else what it has been taking."""

    remote = True

    def __init__(self, budget_ms: Callable[[], float | None]) -> None:
        self.budget_ms = budget_ms
        self._times_ms: deque[float] = deque([0.0], maxlen=SAMPLES)
        self._transits_ms: deque[float] = deque([0.0], maxlen=SAMPLES)
        self._offered: Sequence[tuple[float, float]] = ()
        self._frontier: Frontier | None = None
        self.transit_ms = 0.0
        """What a call takes beyond the latency that the callee itself sees."""

    def note(self, wall_ms: float, offer: Offer | None, failed: bool) -> None:
        if failed and wall_ms < _quantile(self._times_ms, 0.5):  # a quick refusal does not show that it is fast
            return
        self._times_ms.append(wall_ms)
        if offer:
            self._transits_ms.append(max(0.0, wall_ms - offer.latency_ms))
            self._offered = offer.points
        self._frontier = None

    def range_ms(self) -> tuple[float, float]:
        times_ms = self.frontier().ms
        return times_ms[0], times_ms[-1]

    def frontier(self) -> Frontier:
        if (frontier := self._frontier) is None:
            self.transit_ms = _quantile(self._transits_ms, 0.75)
            if budget_ms := self.budget_ms():  # budgets are seconds old, so a callee that has slowed overrides its own
                points = [(max(budget_ms, _quantile(self._times_ms, 0.5)), 0.0)]
            else:
                points = [(ms + self.transit_ms, value) for ms, value in self._offered]
            frontier = self._frontier = Frontier(points or [(_quantile(self._times_ms, 0.9), 0.0)])
        return frontier


def _quantile(samples: deque[float], share: float) -> float:
    ordered = sorted(samples)
    return ordered[int(share * len(ordered))]
