"""What should run where, and how a step's rows are shared. Nothing here has a clock or talks to Ray."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from tidewise.contracts.assignment import Assignment, Seat

LEAST_SHARE = 0.05  # of an equal one, so that a slow worker's speed is still measured
WORTH_SHIFTING = 0.15  # of a step's time


def usable(nodes: Iterable[str], assignment: Assignment) -> list[str]:
    """Of the live nodes, those on which a task may run."""
    allowed = {*assignment.nodes, *assignment.stable, *(seat.node for seat in assignment.workers or ())}
    barred = {*assignment.leaving, *assignment.gone}
    return [node for node in nodes if node not in barred and (node in allowed or not assignment.nodes)]


def seated(seats: Sequence[Seat], workers: Sequence[str | None], nodes: Collection[str]) -> list[int | None]:
    """Each seat's worker, given the workers' nodes. A seat whose node is not among `nodes` takes one from anywhere."""
    free, chosen = dict(enumerate(workers)), list[int | None]([None] * len(seats))
    for place, seat in sorted(enumerate(seats), key=lambda each: each[1].node not in nodes):
        fitting = (worker for worker, node in free.items() if seat.node not in nodes or node == seat.node)
        if (worker := next(fitting, None)) is not None:
            chosen[place] = worker
            del free[worker]
    return chosen


def emptiest(nodes: Sequence[str], taken: Iterable[str | None]) -> str:
    return min(nodes, key=Counter(taken).__getitem__)


def balanced(shares: Sequence[float], speeds: Sequence[float], step_s: float, batch: int) -> bool:
    """Whether shares by speed would save too little of a step to be worth a pause. `shares` add up to 1."""
    slowest_s, even_s = (
        max(batch * share / speed for share, speed in zip(each, speeds, strict=True))
        for each in (shares, by_speed(speeds))
    )
    return slowest_s - even_s < WORTH_SHIFTING * step_s


def by_speed(speeds: Sequence[float]) -> list[float]:
    """A worker whose speed is 0, for unknown, is taken to be like the others."""
    known = [speed for speed in speeds if speed] or [1.0]
    usual = sum(known) / len(known)
    return normal([max(speed or usual, LEAST_SHARE * usual) for speed in speeds])


def normal(shares: Sequence[float]) -> list[float]:
    scaled = [max(share / max(shares), 1e-6) for share in shares]
    return [share / sum(scaled) for share in scaled]
