"""Two published policies for a job with a deadline, from "Can't Be Late" (Wu et al., NSDI 2024).

There a job has spot machines in one zone. Here it may take the cheapest spare pool that has room, of any kind.
"""

import math
import random

from tidewise.control.fleet import timing
from tidewise.control.fleet.capacity import Workload
from tidewise.control.fleet.placement import Placement
from tidewise.control.fleet.planner import Planner


class Greedy(Planner):
    """It waits for spare capacity and stays there. When it can wait no longer, it ends on dedicated."""

    def __init__(self, placement: Placement, step_s: float, review_s: float) -> None:
        super().__init__(placement, step_s, review_s)
        self._random = random.Random(0)

    def _behind(self, job: Workload, ahead_s: float) -> bool:
        return False

    def _review(self, job: Workload) -> None:
        job.shunned = {node: until_s for node, until_s in job.shunned.items() if until_s > self._now_s}
        if self.placement.keeps(job, job.seats) != job.seats:
            self._seat(job, {}, {})
        slack_s, job.review_s = timing.slack_s(job, self._now_s) - self._step_s, self._now_s
        pressing = slack_s < 2 * job.restart_s
        if not job.seats:
            if (pressing or not self._take(job, False)) and (pressing or self._behind(job, 0.0)):
                self._fall_back_on_any(job)
        elif self._dedicated[self._nodes.pool[next(iter(job.seats))]]:
            if pressing:
                job.review_s = math.inf
            elif not self._behind(job, 2 * job.restart_s) and not self._take(job, False):
                self._seat(job, {}, {})
        elif slack_s < job.restart_s:  # a service has slowed it, which the paper's machines never do
            self._take(job, True)
        else:
            job.review_s += slack_s - job.restart_s

    def _fall_back_on_any(self, job: Workload) -> None:
        if not self._take(job, True):
            self._take(job, False)

    def _take(self, job: Workload, dedicated: bool) -> bool:
        pools = [pool for pool in job.cluster.cores if self._dedicated[pool] == dedicated]
        for pool in sorted(pools, key=lambda pool: (self._nodes.pools[pool].price, self._random.random())):
            if seats := self.placement.take(job, pool, job.shape, job.workers, job.workers, {}):
                self._seat(job, seats, {})
                return True
        return False


class UniformProgress(Greedy):
    """It also takes dedicated capacity whenever it is behind an even pace to its deadline, until it has caught up."""

    def __init__(self, placement: Placement, step_s: float, review_s: float) -> None:
        super().__init__(placement, step_s, review_s)
        self._paces: dict[int, float] = {}

    def _review(self, job: Workload) -> None:
        self._paces.setdefault(job.id, job.left_s / (job.deadline_s - job.waiting_since_s))
        super()._review(job)

    def _behind(self, job: Workload, ahead_s: float) -> bool:
        return job.left_s > self._paces[job.id] * (job.deadline_s - self._now_s - ahead_s)
