"""What recent requests would spend at each price, and so the price for any level of spending.

The feedback laws steer spending, which is a pure ratio. This is the one place where it becomes a
price, which is why no law needs to know the unit of value.
"""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise
from operator import neg

import numpy as np

from tidewise.control.decision import Curve

Bid = tuple[float, Curve, float, Curve]
"""(worth, gains, size, costs): a tier earns `worth * gains[tier]` and costs `size * costs[tier]`."""


def steps(gains: Curve, costs: Curve) -> list[tuple[float, float]]:
    """The (gain per cost, extra cost) of each step up the concave hull. Costs must not fall."""
    hull: list[tuple[float, float]] = []
    for cost, gain in zip(costs, gains, strict=True):
        if hull and gain <= hull[-1][1]:
            continue
        if hull and cost == hull[-1][0]:
            hull.pop()
        while len(hull) > 1:
            (cost0, gain0), (cost1, gain1) = hull[-2:]
            if (gain1 - gain0) * (cost - cost1) > (gain - gain1) * (cost1 - cost0):
                break
            hull.pop()
        hull.append((cost, gain))
    return [((gain1 - gain0) / (cost1 - cost0), cost1 - cost0) for (cost0, gain0), (cost1, gain1) in pairwise(hull)]


class Demand:
    def __init__(self, bids: Iterable[Bid]) -> None:
        hulls: dict[tuple[Curve, Curve], list[float]] = {}
        flat: list[float] = []  # the slope and the extra cost of every step of every bid
        scales: list[float] = []
        counts: list[int] = []
        least = most = value = 0.0
        for worth, gains, size, costs in bids:
            if (hull := hulls.get((gains, costs))) is None:
                hull = hulls[gains, costs] = [number for step in steps(gains, costs) for number in step]
            flat += hull
            scales += worth / size, size
            counts.append(len(hull) // 2)
            least += size * costs[0]
            most += size * costs[-1]
            value += worth * max(gains)
        with np.errstate(over="ignore", invalid="ignore"):
            prices, extras = (np.reshape(flat, (-1, 2)) * np.repeat(np.reshape(scales, (-1, 2)), counts, axis=0)).T
        order = np.argsort(-prices)
        self.least, self.most = least, most
        """What the lowest and the top tiers cost."""
        self.prices: list[float] = prices[order].tolist()
        """Falling; at each, one more step is bought."""
        self._spent: list[float] = [least, *(least + np.cumsum(extras[order])).tolist()]
        self._value, self._extras = value, extras[order]

    def spent(self, price: float) -> float:
        return self._spent[bisect_right(self.prices, -price, key=neg)]

    def price(self, share: float) -> float:
        """The price at which the bids spend no more than `share` of what their top tiers cost."""
        if share >= 1 or not self.prices:
            return 0.0
        return self._price_buying(bisect_right(self._spent, share * self.most) - 1)

    def price_losing(self, share: float) -> float:
        """The highest price at which the bids lose no more than `share` of what their best tiers earn."""
        if not self.prices:
            return 1e-6 * self._value / self.most if self.most else 0.0
        lost = np.cumsum((self._extras * self.prices)[::-1])
        return self._price_buying(len(lost) - int(np.searchsorted(lost, share * self._value, "right")))

    def _price_buying(self, bought: int) -> float:
        if bought <= 0:
            return 2 * self.prices[0] or 1e-200  # clear of the keenest bid seen
        # A price above zero, however small, stops requests from buying what earns them nothing.
        refused = self.prices[bought] if bought < len(self.prices) else 0.0
        return refused * (1 + 1e-9) or 1e-6 * min((price for price in self.prices if price), default=1.0)
