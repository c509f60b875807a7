"""Picking a block's tier: the best at the price, among those that leave time for the rest of the request.

This runs for every request, so it prefers a comparison to a call.
"""

from __future__ import annotations

from bisect import bisect_right
from functools import partial
from typing import TYPE_CHECKING, Any

from tidewise.agent.itinerary import Rest
from tidewise.agent.knob_stage import KnobStage
from tidewise.agent.request import Request, Shed
from tidewise.control.deadline import CAUTION, MARGIN, cap_ms
from tidewise.control.demand import Curve, best_tier
from tidewise.control.stages import best_use

if TYPE_CHECKING:
    from tidewise.agent.knob import Knob

# Equal requests would all change tier at one price, and spending could only jump. Spread evenly by a few
# percent, they part. The golden ratio keeps any run of them even.
SPREADS = 251
SPREAD = tuple(0.95 + 0.1 * (place * 0.6180339887 % 1) for place in range(SPREADS))
CROWDING = 1.3  # work under way shares the CPU with requests that come later, and ends that much later
MOST_STRETCH = 4.0  # blocks that share a core slow each other down, though a pool of threads bounds that

# In targets:
ADMISSION_MARGIN = 0.15  # while shedding, a near miss should make way for a sure thing
MOST_SPREAD = 0.25  # kept in hand because busy threads hand their replies back at uneven times
CALM = 0.1  # the backlog under which a tier that seemed too slow may be tried again
PROBING_DEADLINE = 0.5  # a request whose caller allows less than this makes no probe

ALONE = Rest()

Bid = tuple[float, Curve, float]
"""A tier earns the first times its entry in the second, and a millisecond costs the third."""


class Pick:
    __slots__ = ("_asked", "_knob", "_others", "_probe", "_request", "_serial", "_stage", "began_ms", "rest", "size")

    _knob: Knob[Any]
    _asked: tuple[Any, Any, Any, Any, Any]  # the arguments of `choose`
    _serial: int
    _request: Request | None
    _stage: KnobStage  # within a request
    _others: int  # blocks that were open when this one began
    _probe: tuple[float, bool] | None  # the time within which it passes, and whether it is of the tier wanted
    began_ms: float
    rest: Rest
    size: float  # as stated, times its group's factor

    def _choose(self, worth: float, gains: Curve, top: int) -> tuple[int, int, int, float]:
        """Returns the tier, how many were open to it, the tier to show the regulator, and the price."""
        knob, request, serial, size = self._knob, self._request, self._serial, self.size
        module, ledger = knob._module, knob._ledger
        stake = worth
        if module.blind:
            worth, gains, size = knob._valuer.alike(size)
        spread = SPREAD[serial % SPREADS]
        backlog_ms = CROWDING * module.ahead_ms(request) if self._others else 0.0
        if request is None:
            lane, cut_ms, hurried = module.common, 0.0, False
            self.rest, price, left_ms = ALONE, lane.price, lane.deadline_ms - backlog_ms
        else:
            lane, inside_ms, deadline_ms = request.lane, self.began_ms - request.started_ms, request.deadline_ms
            self._stage = stage = lane.stages.get(ledger) or lane.stages.setdefault(ledger, KnobStage(ledger))
            stage.note(worth, self.size)
            self.rest = rest = lane.itinerary.visit(request, stage, module.steps)
            ledger.tail_ms, cut_ms = rest.tail_ms, lane.deadline_ms - deadline_ms
            if cut_ms < MARGIN * module.pace_ms:  # the noise of a proxy's stamps
                cut_ms = 0.0
            hurried = cut_ms > 0 or request.outside_ms > 0 or rest.outside or ledger.remote
            left_ms = deadline_ms - backlog_ms - request.queued_ms - inside_ms - rest.tail_ms
            backlog_ms += request.queued_ms
            if module.busy:
                backlog_ms += max(0.0, inside_ms - request.spent_ms - ledger.waits.baseline_ms)
                left_ms -= min(rest.spread_ms, MOST_SPREAD * module.pace_ms)
            if not request.chosen:
                request.chosen, request.price = True, lane.price
                self._admit(request, stake * spread * max(gains), backlog_ms, left_ms - size * ledger.time_ms[0])
            price = request.price
        bid = worth * spread, gains, price * size
        ledger.bids.append((bid[0], gains, size, serial, lane, top))
        if knob._coupling and knob._coupling.followers:
            stated = worth if module.blind or self._asked[0] is not None or self._asked[1] is not None else None
            joint = knob._coupling.with_followers([worth * gain for gain in gains], stated, self._asked[2], price)
            bid = spread, joint, price * size
        if price or bid[1] is not knob._valuer.rising:
            wanted = best_tier(bid[0], bid[1], bid[2], ledger.priced_ms, top)
        else:
            wanted = top - 1
        health, needed_ms = ledger.health, self.size * ledger.risk * ledger.time_ms[top - 1] + self.rest.most_ms
        most_ms = left_ms - MARGIN * module.pace_ms - CAUTION * backlog_ms
        if most_ms < needed_ms or module.behind or self._others:
            most_ms = self._cap_ms(left_ms, backlog_ms, hurried)
        if needed_ms <= most_ms and top <= health.allowed:
            return wanted, top, 0, price
        tier, allowed = self._squeeze(bid, gains, wanted, top, most_ms, backlog_ms, cut_ms > 0)
        if cut_ms > 0 and request and not request.believed:
            # Anyone can send a tight deadline, so the regulator is shown the tier that there would have been without.
            fitting = self._fitting(self._cap_ms(left_ms + cut_ms, backlog_ms, False), top)
            return tier, allowed, best_tier(*bid, ledger.priced_ms, min(fitting, health.allowed)), price
        return tier, allowed, 0, price

    def _admit(self, request: Request, stake: float, backlog_ms: float, spare_ms: float) -> None:
        """Raise `Shed` if the request is among the least valuable, or if the backlog has made it late already."""
        module, lane = self._knob._module, request.lane
        stake += 1e-300 * SPREAD[self._serial % SPREADS]  # parts requests that are all worth nothing
        lane.stakes.append(stake)
        module.observer.choosers += 1
        if not module.regulator.shedding or module.shadow or not request.sheddable or lane.protected:
            return
        if stake < lane.least_stake or spare_ms < ADMISSION_MARGIN * module.pace_ms < spare_ms + backlog_ms:
            request.shed = True
            raise Shed

    def _cap_ms(self, left_ms: float, backlog_ms: float, hurried: bool) -> float:
        """The most that this block and the later stages may take."""
        module, ledger, request, rest = self._knob._module, self._knob._ledger, self._request, self.rest
        behind = module.behind
        if behind and (ledger.remote or not ledger.known or (request and request.lane.protected)):
            behind = 0
        least_ms = self.size * ledger.time_ms[0] + rest.least_ms
        most_ms = cap_ms(module.pace_ms, left_ms, backlog_ms, behind, least_ms, not hurried)
        if self._others and ledger.holds:
            most_ms /= min(1 + module.in_parallel(request), MOST_STRETCH)
        return most_ms

    def _fitting(self, most_ms: float, top: int) -> int:
        """How many tiers leave the later stages their least. One that a parallel stage outlasts delays nothing."""
        ledger, rest = self._knob._ledger, self.rest
        room_ms = max(most_ms - rest.least_ms, rest.beside_ms)
        return max(1, bisect_right(ledger.time_ms, room_ms / self.size / ledger.risk, hi=top))

    def _squeeze(
        self, bid: Bid, gains: Curve, wanted: int, top: int, most_ms: float, backlog_ms: float, cut: bool
    ) -> tuple[int, int]:
        """The tier when not everything fits or works, and how many were open to it. `cut`: its caller is in a hurry."""
        module, ledger, rest = self._knob._module, self._knob._ledger, self.rest
        calm = backlog_ms < CALM * module.pace_ms
        # A mere guess at the cost takes nothing away in a calm.
        fitting = self._fitting(most_ms, top) if ledger.known or cut or not calm else top
        allowed, tier = min(fitting, ledger.health.allowed), wanted
        if wanted >= allowed:
            spare = ledger.remote or allowed < fitting or (calm and not bid[2] and not module.behind)
            if spare and (probed := self._to_probe(wanted, allowed, fitting)):
                self._probe = max(most_ms - rest.least_ms, rest.beside_ms), probed == wanted
                return probed, allowed
            tier = best_tier(*bid, ledger.priced_ms, allowed)
        if tier and rest.most_ms > rest.least_ms and ledger.known:
            tier = self._share_time(tier, gains, most_ms)
        return tier, allowed

    def _to_probe(self, wanted: int, allowed: int, fitting: int) -> int:
        """A tier to try although it seems too slow or to fail; 0 for none."""
        module, ledger, request = self._knob._module, self._knob._ledger, self._request
        if request and request.deadline_ms < PROBING_DEADLINE * module.pace_ms:
            return 0
        in_doubt = True
        if allowed == fitting:
            if (learned := ledger.learned) is None:
                return 0
            if learned.samples[wanted] == 1 and self.size * ledger.time_ms[wanted] > module.pace_ms / 2:
                ledger.retries += 1
                if ledger.retries <= len(ledger.labels):
                    return wanted  # its one sample may have been a cold cache
            in_doubt = learned.in_doubt(allowed, ledger.remote)
        return allowed if ledger.health.probe_due(self.began_ms, in_doubt) else 0

    def _share_time(self, highest: int, gains: Curve, most_ms: float) -> int:
        """Go no higher than where the later stages would earn more with the time."""
        knob, ledger, rest = self._knob, self._knob._ledger, self.rest
        # The other stages' values are a typical request's, so this one's are brought to that scale.
        worth, most_ms = self._stage.worth, max(most_ms, rest.beside_ms + rest.least_ms)
        coupling = knob._coupling if knob._coupling and knob._coupling.followers else None
        best, most = 0, float("-inf")
        for tier in range(highest + 1):
            others = rest.frontiers(tier, partial(coupling.frontier_within, tier)) if coupling else rest.frontiers()
            ms = self.size * ledger.risk * ledger.time_ms[tier]
            value = worth * gains[tier] + best_use(ms, *others, most_ms)[0]
            if value >= most and value > float("-inf"):
                best, most = tier, value
        return best
