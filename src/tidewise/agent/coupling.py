"""Knobs that stay within another's tier, as fine ranking stays within what retrieval found."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from itertools import accumulate

from tidewise.agent.itinerary import Stage
from tidewise.agent.knob_stage import KnobStage
from tidewise.agent.ledger import Ledger
from tidewise.agent.request import Request
from tidewise.agent.valuer import Valuer
from tidewise.control.stages import Frontier


class Coupling:
    """One knob's place among such knobs. A leader chooses for its followers too, as far as it limits them."""

    def __init__(self, ledger: Ledger, valuer: Valuer) -> None:
        self._ledger, self._valuer = ledger, valuer
        self._leader: Coupling | None = None
        self._counts: Sequence[int] = ()  # for each of the leader's tiers, how many of ours fit within it
        self._latest: ContextVar[int] = ContextVar("tidewise.tier")  # where no adapter keeps a request
        self.followers: tuple[Coupling, ...] = ()

    def follow(self, leader: Coupling, counts: Sequence[int]) -> None:
        self._leader, self._counts = leader, counts
        leader.followers += (self,)

    def top(self, request: Request | None) -> int:
        """How many tiers fit within the one that the leader served."""
        if (leader := self._leader) is None:
            return len(self._ledger.labels)
        return self._counts[request.tiers.get(leader, -1) if request else leader._latest.get(-1)]

    def note(self, request: Request | None, tier: int) -> None:
        if request:
            request.tiers[self] = tier
        elif self.followers:
            self._latest.set(tier)

    def with_followers(self, values: list[float], worth: float | None, group: object, price: float) -> list[float]:
        """Add to each tier's value the most that it lets the followers gain, net of what they would pay."""
        for each in self.followers:
            ledger = each._ledger
            their_worth, gains, size = each._valuer.guess(worth, group)
            nets = [their_worth * gain - price * size * ms for gain, ms in zip(gains, ledger.priced_ms, strict=True)]
            best = list(accumulate(each.with_followers(nets, worth, group, price), max))
            top = min(ledger.high, ledger.health.allowed)
            values = [value + best[min(count, top) - 1] for value, count in zip(values, each._counts, strict=True)]
        return values

    def frontier_within(self, tier: int, stage: Stage) -> Frontier:
        """A later stage's frontier, if this knob serves `tier`."""
        limits = [(each, each._counts[tier]) for each in self.followers]
        for each, count in limits:
            if isinstance(stage, KnobStage) and stage.ledger is each._ledger:
                return stage.frontier(count)
            limits += [(lower, lower._counts[count - 1]) for lower in each.followers]
        return stage.frontier()
