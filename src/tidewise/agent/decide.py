"""One block's decision: gathers what the three steps of `control.decision` need, and runs them.

This runs for every request, so it prefers a comparison to a call.
"""

import math
from bisect import bisect_right
from functools import partial

from tidewise.agent import quotas
from tidewise.agent.knob_state import KnobState
from tidewise.agent.module import Module
from tidewise.agent.request import Request
from tidewise.agent.time_left import TimeLeft
from tidewise.control.deadline import MARGIN
from tidewise.control.decision import SPREAD, SPREADS, Curve, Limits, Prices, admit, factored, limit, pick, spread
from tidewise.control.floor import Floor
from tidewise.control.knob_meter import Block
from tidewise.control.stages import best_use

# In targets:
ADMISSION_MARGIN = 0.15  # while shedding, a near miss should make way for a sure thing
AMPLE = 0.5  # a block that takes less than this, with no queue in sight, needs no closer look at its deadline
PROBING_DEADLINE = 0.5  # a request whose caller allows less than this makes no probe


def decide(module: Module, knob: KnobState, request: Request | None, block: Block, in_budget: int, within: int) -> int:
    """Set the block's tier and reason, or raise `Shed`. Returns the tier whose cost the regulator is to see."""
    meter, top, size = knob.meter, block.top, block.size
    scenario = module.common if request is None else request.scenario
    unhindered = request is None and not block.crowded and not meter.remote
    if unhindered and size * meter.risk * meter.top_ms < AMPLE * scenario.deadline_ms:
        price, room_ms, time = scenario.price, math.inf, None  # nothing is known to stand in its way
    else:
        time = TimeLeft(module, knob, request, block)
        if request is not None and not request.chosen:
            _admit(module, knob, request, block, time)
        price, room_ms = scenario.price if request is None else request.price, time.room_ms
        if request is None and module.request.get() is not None:  # the rest of a stream, or a background task
            room_ms = math.inf
    if (floor := module.floor) is not None and floor.price > price:
        price = floor.price

    others = _other_limits(module, knob, request, block) if meter.remote or knob.spends or meter.streams else ()
    count, reason = limit(knob.low, knob.high, in_budget, meter.health.allowed, within, meter.time_ms, room_ms, others)

    worth, gains = block.worth, block.gains
    if module.blind:
        worth, gains = knob.values.average, knob.values.gains
        size = knob.values.sizes.mean * meter.groups.typical if module.uniform else size
    worth *= SPREAD[block.serial % SPREADS]
    knob.bids.append((worth, gains, size, block.serial, scenario.name, top))
    if knob.followers:
        worth, gains = _joint(module, knob, block, worth, gains, price)
    prices: Prices = ((price * size, knob.priced_ms),) if price else ()
    if knob.back_end_prices and (remote_price := knob.back_end_prices.get(scenario.name)):
        prices = (*prices, (remote_price * size, knob.back_end_ms))
    if knob.spends:
        prices = (*prices, *quotas.budget_prices(module, knob, request, block, worth, gains))
    tier, block.reason = pick(worth, gains, prices, knob.low, count, reason)
    block.tier, block.allowed = tier, count
    block.price, block.probe = price, None
    if count == top and (time is None or not time.short):
        return tier

    # Not everything fits or works.
    time = time or TimeLeft(module, knob, request, block)
    wanted = pick(worth, gains, prices, knob.low, top, reason)[0] if count < top else tier
    idle = time.calm and price <= module.floor_price and not module.load.behind
    probing = wanted >= count and all(most > count for most, _ in others)
    if probing and (reason == "failures" or (not meter.queued if meter.remote else idle)):
        _probe(module, knob, request, block, wanted, time.own_ms, reason == "failures")
    if request is None:
        return block.tier
    if not block.probe and tier > knob.low and block.remainder.most_ms > block.remainder.least_ms and meter.known:
        _leave_time(knob, request, block, knob.values.gains if module.blind else block.gains, time.most_ms)
    if time.cut_ms and not request.trusted:
        # Anyone can send a tight deadline, so the regulator is shown the tier that there would have been without.
        room_ms = TimeLeft(module, knob, request, block, uncut=True).room_ms
        count, _ = limit(knob.low, knob.high, in_budget, meter.health.allowed, within, meter.time_ms, room_ms, others)
        return max(block.tier, pick(worth, gains, prices, knob.low, count, reason)[0])
    return block.tier


def _other_limits(module: Module, knob: KnobState, request: Request | None, block: Block) -> Limits:
    limits: Limits = [(quotas.tiers_in_quota(knob, block), "quota")]
    meter, load = knob.meter, module.load
    if meter.streams and meter.back_end and meter.known:
        limits = [*limits, (meter.back_end.tiers_leaving_room(block.size), "deadline")]
    if (start := meter.slow_start) and start.full(block.began_ms, module.pace_ms):
        limits = [*limits, (1, "deadline")]
    if not (request and module.whole_ms and meter.streams):
        return limits
    left_ms = (1 - MARGIN) * module.whole_ms - request.queued_ms - (block.began_ms - request.started_ms)
    if meter.back_end:
        count = meter.streams.tiers_within((left_ms - meter.back_end.expect()[0]) / block.size)
    else:  # those under way share the CPU with it
        count = bisect_right(
            meter.cost_ms, left_ms / block.size / meter.risk / max(1.0, (1 + len(meter.open)) / load.parallelism)
        )
    return [*limits, (count if meter.known else knob.high, "deadline")]


def count_kept(module: Module, floor: Floor, knob: KnobState, block: Block, in_budget: int) -> None:
    """What deadlines and earlier knobs took away is lost too. What policy or a budget rules out is not."""
    best = max(block.gains[knob.low : min(knob.high, in_budget)], default=block.gains[block.tier])
    if floor.count(block.worth * best, block.worth * block.gains[block.tier], block.price > floor.price):
        module.renew_floor(floor)


def _joint(
    module: Module, knob: KnobState, block: Block, worth: float, gains: Curve, price: float
) -> tuple[float, Curve]:
    """A leader's worth and gains, with what each of its tiers lets its followers earn."""
    stated = module.blind or block.value is not None or block.values is not None
    value = worth / (knob.values.scale or 1.0) if stated else None
    values = knob.with_followers([worth * gain for gain in gains], value, block.group, price)
    least = min(values)
    return factored([each - least for each in values])


def _admit(module: Module, knob: KnobState, request: Request, block: Block, time: TimeLeft) -> None:
    scenario, load = request.scenario, module.load
    request.chosen, request.price = True, scenario.price
    worth = spread((request.value or 0.0) if request.valued else block.worth, block.serial)
    load.choosers += 1
    load.before_ms += block.began_ms - request.started_ms
    if not request.valued:
        scenario.worths.append(worth)
    if module.regulator.shedding and request.sheddable and not module.shadow and not scenario.protected:
        margin_ms, least_worth = ADMISSION_MARGIN * module.pace_ms, 0.0 if request.valued else scenario.least_worth
        if reason := request.refusal or admit(worth, least_worth, time.spare_ms, time.backlog_ms, margin_ms):
            request.turn_away(reason, scenario.least_worth if reason == "overload" else None)
    for each in module.overloaded if request.sheddable and not module.shadow else ():
        own, least = each.knob is knob, each.least_worths.get(scenario.name)
        if least is not None and (own or block.remainder.includes(scenario.stages.get(each.knob))):
            margin_ms = ADMISSION_MARGIN * module.pace_ms
            if reason := admit(worth, least, time.spare_ms, time.backlog_ms, margin_ms):
                request.turn_away(reason, least if reason == "overload" else None)


def _probe(
    module: Module, knob: KnobState, request: Request | None, block: Block, wanted: int, room_ms: float, failing: bool
) -> None:
    """Now and then, try a tier that seems too slow or to fail. What is never served could never be seen to mend."""
    meter, tier, in_doubt, worsened = knob.meter, block.allowed, True, True
    if request and request.deadline_ms < PROBING_DEADLINE * module.pace_ms:
        return
    if not failing:
        if (learned := meter.learned) is None:
            return
        if learned.samples[wanted] == 1 and block.size * meter.time_ms[wanted] > module.pace_ms / 2:
            meter.retries += 1
            if meter.retries <= len(knob.labels):  # its one sample may have been a cold cache
                block.tier, block.reason, block.probe = wanted, "probe", (room_ms, True)
                return
        in_doubt = learned.in_doubt(tier, meter.remote)
        worsened = learned.worsened(tier) and block.size * learned.least_ms[tier] < room_ms
    if meter.health.probe_due(block.began_ms, in_doubt, worsened):
        block.tier, block.reason, block.probe = tier, "probe", (room_ms, tier == wanted)


def _leave_time(knob: KnobState, request: Request, block: Block, gains: Curve, most_ms: float) -> None:
    """Go no higher than where the later stages would earn more with the time."""
    meter, remainder = knob.meter, block.remainder
    # The other stages' values are a typical request's, so this one's are brought to that scale.
    worth = request.scenario.stages[knob].worths.mean
    most_ms = max(most_ms, remainder.beside_ms + remainder.least_ms)
    best, most = knob.low, -math.inf
    for tier in range(knob.low, block.tier + 1):
        later = (
            remainder.frontiers(tier, partial(knob.frontier_within, tier)) if knob.followers else remainder.frontiers()
        )
        value = worth * gains[tier] + best_use(block.size * meter.risk * meter.time_ms[tier], *later, most_ms)[0]
        if value >= most and value > -math.inf:
            best, most = tier, value
    if best < block.tier:
        block.tier, block.reason = best, "deadline"
