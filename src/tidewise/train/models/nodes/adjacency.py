"""Each node's neighbours, side by side in one array; and walks and samples among them."""

from typing import NamedTuple

import numpy as np

from tidewise._compiled import inlined, kernel
from tidewise.contracts.arrays import Array
from tidewise.features.index import mix

NO_WEIGHTS = np.zeros(0)


class Adjacency(NamedTuple):
    starts: Array
    neighbours: Array
    weights: Array  # empty if there are none

    @classmethod
    def of(cls, count: int, owners: Array, others: Array, weights: Array | None, both_ways: bool) -> "Adjacency":
        """An edge that is listed again counts once, or adds its weight."""
        return cls(*_grouped(count, owners, others, NO_WEIGHTS if weights is None else weights, both_ways))


@kernel
def _grouped(count: int, owners: Array, others: Array, weights: Array, both_ways: bool) -> tuple[Array, Array, Array]:
    weighted, starts = len(weights) > 0, np.zeros(count + 2, np.int64)
    for i in range(len(owners)):
        starts[owners[i] + 2] += 1
        if both_ways and owners[i] != others[i]:
            starts[others[i] + 2] += 1
    starts = starts.cumsum()
    neighbours, amounts = np.empty(starts[-1], np.int32), np.zeros(starts[-1] * weighted)
    for i in range(len(owners)):
        owner, other = owners[i], others[i]
        for _ in range(1 + (both_ways and owner != other)):
            neighbours[starts[owner + 1]] = other
            if weighted:
                amounts[starts[owner + 1]] = weights[i]
            starts[owner + 1] += 1
            owner, other = other, owner
    latest, kept, begin = np.full(count, -1, np.int64), 0, 0
    for node in range(count):
        first = kept
        for at in range(begin, starts[node + 1]):
            other = neighbours[at]
            if latest[other] < first:
                latest[other], neighbours[kept] = kept, other
                if weighted:
                    amounts[kept] = amounts[at]
                kept += 1
            elif weighted:
                amounts[latest[other]] += amounts[at]
        begin, starts[node + 1] = starts[node + 1], kept
    return starts[:-1], neighbours[:kept], amounts[: kept * weighted]


@inlined
def chance(seed: int, number: int) -> float:
    """From 0 to 1. It depends on its arguments alone, so a result does not depend on which worker drew it."""
    return float(mix(mix(seed) + np.uint64(number)) >> np.uint64(11)) / 2.0**53


@kernel
def walks(starts: Array, neighbours: Array, running: Array, firsts: Array, length: int, seeds: Array) -> Array:
    """A walk from each of `firsts`, which have neighbours. `running` is 0 and the weights' running sum, or empty."""
    paths = np.empty((len(firsts), length), np.int64)
    paths[:, 0] = firsts
    for step in range(1, length):
        for walk in range(len(firsts)):  # side by side, so that their cache misses overlap
            low, high, draw = (
                starts[paths[walk, step - 1]],
                starts[paths[walk, step - 1] + 1],
                chance(seeds[walk], step),
            )
            at = low + int(draw * (high - low))
            if len(running):
                goal = running[low] + draw * (running[high] - running[low])
                at = min(low + np.searchsorted(running[low + 1 : high + 1], goal, "right"), high - 1)
            paths[walk, step] = neighbours[at]
    return paths


@kernel
def sample(starts: Array, neighbours: Array, nodes: Array, hidden: Array, most: int, seed: int) -> tuple[Array, Array]:
    """Up to `most` different neighbours of each node, never its `hidden` one; and where each node's begin."""
    taken, offsets, count = np.empty(len(nodes) * most, np.int64), np.zeros(len(nodes) + 1, np.int64), 0
    for i in range(len(nodes)):
        low, degree = starts[nodes[i]], starts[nodes[i] + 1] - starts[nodes[i]]
        for top in range(max(degree - most, 0), degree):  # Floyd's way to draw without replacement
            drawn = neighbours[low + (top if degree <= most else int(chance(seed + nodes[i], top) * (top + 1)))]
            for earlier in range(offsets[i], count):
                if taken[earlier] == drawn:
                    drawn = neighbours[low + top]
            if drawn != hidden[i]:
                taken[count] = drawn
                count += 1
        offsets[i + 1] = count
    return taken[:count], offsets
