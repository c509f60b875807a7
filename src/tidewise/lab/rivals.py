"""The strongest simple alternatives to pricing, tuned in hindsight on the very requests that they meet.

They are every fixed setting, and every switch that drops to a cheaper one above a number of requests in flight. All are
screened on a simulated queue, and the best few are run live.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tidewise.allocate.problem import Floats

Setting = TypeVar("Setting")

LIMITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# A core's speed drifts, so the best switch at each of these multiples of the costs is run, and the best fixed setting
# at the first two.
COST_ERRORS = (1.0, 1.25, 1.6, 0.85)


class Rival(NamedTuple, Generic[Setting]):
    usual: Setting
    cheap: Setting | None = None
    limit: int = 0  # with more requests than this in flight, each gets `cheap`

    def __str__(self) -> str:
        return f"{self.usual}, or {self.cheap} above {self.limit} in flight" if self.limit else f"Fixed {self.usual}"


@dataclass(frozen=True)
class Workload(Generic[Setting]):
    """Requests that one core serves in the order of their arrival."""

    settings: Sequence[Setting]
    values: Floats  # (requests, settings): what each earns if it is on time
    costs_ms: Floats  # (settings,) or (requests, settings), with the server's own time
    planned_s: Floats
    target_ms: float


def simulate(workload: Workload[Setting], rivals: Sequence[Rival[Setting]], cost_error: float = 1.0) -> Floats:
    """What each rival earns. They have no agent to run, so all their queues advance at once, as arrays."""
    place = {setting: at for at, setting in enumerate(workload.settings)}
    usual = np.array([place[each.usual] for each in rivals])
    cheap = np.array([place[each.usual if each.cheap is None else each.cheap] for each in rivals])
    limits, arrivals_ms = np.array([each.limit for each in rivals]), 1000 * workload.planned_s
    later_ms = np.append(arrivals_ms, np.full(limits.max(), np.inf))
    costs_ms = np.broadcast_to(cost_error * workload.costs_ms, workload.values.shape)
    free_ms, earned = np.zeros(len(rivals)), np.zeros(len(rivals))
    for request, arrived_ms in enumerate(arrivals_ms.tolist()):
        free_ms = np.maximum(free_ms, arrived_ms)
        served = np.where(later_ms[request + limits] <= free_ms, cheap, usual)
        free_ms += costs_ms[request, served]
        earned += workload.values[request, served] * (free_ms - arrived_ms <= workload.target_ms)
    return earned


def contenders(workload: Workload[Setting]) -> list[Rival[Setting]]:
    """The fixed settings and the switches that are worth running live, with the most likely winners first."""
    costs_ms, earned = np.atleast_2d(workload.costs_ms).mean(axis=0), workload.values.sum(axis=0)
    order = np.argsort(costs_ms, kind="stable")
    best_yet = np.maximum.accumulate(earned[order])
    front = [workload.settings[at] for at in order[np.diff(best_yet, prepend=-np.inf) > 0]]
    fixed = [Rival(setting) for setting in workload.settings]
    switches = [Rival(usual, cheap, limit) for cheap, usual in combinations(front, 2) for limit in LIMITS]
    found = []
    for cost_error in COST_ERRORS:
        totals = simulate(workload, [*fixed, *switches], cost_error)
        found += [switches[totals[len(fixed) :].argmax()]] if switches else []
        found += [fixed[totals[: len(fixed)].argmax()]] if cost_error in COST_ERRORS[:2] else []
    return list(dict.fromkeys(found))


class Verdict(NamedTuple):
    best: str  # the rival that earned most
    share: float  # ours, of that
    margin: float  # 95%

    def __str__(self) -> str:
        return f"{self.share:.1%} of what the best rival did ({self.best}), give or take {self.margin:.1%}"


def judge(ours: Floats, rivals: Mapping[str, Floats]) -> Verdict:
    """Each has what every request earned. They are the same requests, so the interval is of their differences."""
    name, best = max(rivals.items(), key=lambda each: each[1].sum())
    total = float(best.sum()) or 1.0
    return Verdict(name, float(ours.sum()) / total, 1.96 * float((ours - best).std()) * len(best) ** 0.5 / total)
