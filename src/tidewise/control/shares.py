"""Dividing a module's spending among the scenarios that share it.

Each is first given its floor, as far as it has a use for it. The rest goes to the keenest bids of all,
at one price, which a scenario's weight divides. So a share that lies idle is lent, and comes back at once.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from tidewise.control.demand import Demand

HALVINGS = 20
MOST_CREDIT, LEAST_CREDIT = 1.0, 0.05  # in targets


class Claim(NamedTuple):
    demand: Demand
    weight: float = 1.0
    floor: float = 0.0  # a share of what the module spends


class Terms(NamedTuple):
    price: float = 0.0
    admitted: float = 1.0
    protected: bool = False  # its floor buys it more than the common price would


class Credit:
    """What a scenario is owed of its floor. Terms rest on a sample of bids, and this on what was spent."""

    def __init__(self) -> None:
        self._ms = 0.0

    def settle(self, terms: Terms, due_ms: float, spent_ms: float, target_ms: float) -> Terms:
        self._ms = min(max(self._ms + due_ms - spent_ms, 0.0), MOST_CREDIT * target_ms)
        owed = self._ms > LEAST_CREDIT * target_ms and terms.price > 0 and terms.admitted >= 1
        return Terms(protected=True) if owed else terms


class Shares:
    """A `share` is of what all scenarios would spend at their top tiers."""

    def __init__(self, claims: Sequence[Claim]) -> None:
        self._claims = claims
        self._most = sum(claim.demand.most for claim in claims)
        self._bidding = [claim.demand for claim in claims if claim.demand.most]
        contested = claims if len(self._bidding) > 1 else ()
        self._prices = sorted([claim.weight * price for claim in contested for price in claim.demand.prices])
        low, high = sum(claim.demand.least for claim in claims), self._most
        for _ in range(HALVINGS if any(claim.floor for claim in contested) else 0):
            middle = (low + high) / 2
            needed = sum(max(claim.demand.least, self._owed(claim, middle)) for claim in claims)
            low, high = (middle, high) if needed > middle else (low, middle)
        self.least_share = low / self._most if self._most else 1.0
        """Below this, keeping every floor means turning requests away."""

    def terms(self, share: float, admitted: float = 1.0) -> tuple[float, list[Terms]]:
        """The common price and each scenario's terms. `admitted` scales the least share down, by shedding."""
        claims = self._claims
        if share >= 1 or not self._most:
            return 0.0, [Terms(0.0, admitted)] * len(claims)
        if len(self._bidding) == 1:
            weight = next(claim.weight for claim in claims if claim.demand.most)
            price = weight * self._bidding[0].price(share)
            idle = [claim.floor > 0 and not claim.demand.most for claim in claims]
            return price, [
                Terms(protected=True) if owed else Terms(price / claim.weight, admitted)
                for claim, owed in zip(claims, idle, strict=True)
            ]
        total = self._most * max(share, self.least_share) * admitted
        owed = [self._owed(claim, total) for claim in claims]

        def affordable(price: float) -> bool:
            spent = (claim.demand.spent(price * (1 + 1e-9) / claim.weight) for claim in claims)
            return sum(map(max, spent, owed)) <= total

        place = bisect_left(self._prices, True, key=affordable)
        if share > self.least_share and place < len(self._prices):
            price = self._prices[place] * (1 + 1e-9)
        else:
            price = 2 * max(self._prices, default=0.0)
        terms = []
        for claim, due, let_in in zip(claims, owed, self._admit(total, owed, admitted), strict=True):
            demand, common = claim.demand, price / claim.weight
            own = demand.price(due / demand.most if demand.most else 1.0)
            protected = claim.floor > 0 and due >= demand.least and own < common
            terms.append(Terms(own if protected else common, let_in, protected))
        return price, terms

    def _owed(self, claim: Claim, total: float) -> float:
        return min(claim.floor * total, claim.demand.most)

    def _admit(self, total: float, owed: Sequence[float], admitted: float) -> list[float]:
        """Scenarios past their floors are let in by weight, until their lowest tiers use up `total`."""
        if admitted >= 1:
            return [1.0] * len(owed)
        pairs = list(zip(self._claims, owed, strict=True))

        def spent(level: float) -> list[float]:
            return [max(due, claim.demand.least * min(1.0, level * claim.weight)) for claim, due in pairs]

        low, high = 0.0, 1 / min(claim.weight for claim in self._claims)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if sum(spent(middle)) > total else (middle, high)
        leasts = [claim.demand.least for claim in self._claims]
        return [min(1.0, each / least) if least else 1.0 for each, least in zip(spent(high), leasts, strict=True)]
