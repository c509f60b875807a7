"""The floor under the price that `keep` asks for: the highest at which requests still earn that share of their value.

Recent bids say which price would lose how much. They are only a sample, so an account of what was really lost
corrects them. One price for all requests is what keeps the value for the least compute.
"""

from tidewise.control.demand import Demand
from tidewise.control.means import RecentMean

AIM = 0.98  # of the loss that is allowed, so that chance leaves the share at `keep` or just above it
HORIZON = 256  # choices, over which a surplus or a debt is worked off
MOST_SURPLUS = 2.0  # in horizons
SETTLE_EVERY = 16  # choices


class Floor:
    def __init__(self, keep: float) -> None:
        self.keep = keep
        self.price = 0.0
        self.demand = Demand([])
        self._worths = RecentMean(HORIZON, 0.0)
        self._surplus = 0.0  # the loss that was allowed and not taken
        self._counted = 0

    def count(self, best: float, served: float, scarce: bool) -> bool:
        """Note one choice's value at its best tier and as served. Returns whether `demand` is due to be renewed.

        What a `scarce` choice lost was the queue's doing, and is not made up for afterwards.
        """
        self._worths.add(best)
        if not scarce:
            self._surplus += AIM * (1 - self.keep) * best - (best - served)
        self._counted = counted = self._counted + 1
        if counted % SETTLE_EVERY:
            return False
        self.settle()
        return not counted % HORIZON or not counted & (counted - 1)

    def settle(self) -> None:
        allowed = AIM * (1 - self.keep)
        horizon = HORIZON * allowed * self._worths.mean
        self._surplus = min(max(self._surplus, -horizon), MOST_SURPLUS * horizon)
        self.price = self.demand.price_losing(allowed * (1 + self._surplus / horizon) if horizon else allowed)
