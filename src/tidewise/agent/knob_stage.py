"""A knob as a stage of one scenario's requests, whose worth and size may be unlike those of other scenarios."""

from bisect import bisect_right

from tidewise.agent.ledger import Ledger
from tidewise.control.stages import Frontier

WORTHS, SIZES = 512, 32  # requests in each running mean; worths have a long tail


class KnobStage:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.remote = ledger, ledger.remote
        self.worth = self._size = 1.0
        self._count = 0

    def note(self, worth: float, size: float) -> None:
        self._count = count = self._count + 1
        self.worth += (worth - self.worth) / (count if count < WORTHS else WORTHS)
        self._size += (size - self._size) / (count if count < SIZES else SIZES)

    def range_ms(self) -> tuple[float, float]:
        ledger = self.ledger
        unit = self._size * ledger.risk
        return unit * ledger.time_ms[ledger.low], unit * ledger.time_ms[self._top() - 1]

    def frontier(self, top: int | None = None) -> Frontier:
        """For a typical request, which may choose from the first `top` tiers."""
        ledger = self.ledger
        unit, gains, top = self._size * ledger.risk, ledger.usual_gains(), min(top or ledger.high, self._top())
        tiers = range(min(ledger.low, top - 1), top)
        return Frontier((unit * ledger.time_ms[tier], self.worth * gains[tier]) for tier in tiers)

    def _top(self) -> int:
        ledger = self.ledger
        budgeted = bisect_right(ledger.time_ms, ledger.budget.budget_ms / self._size) if ledger.budget else ledger.high
        return max(ledger.low + 1, min(ledger.high, ledger.health.allowed, budgeted))
