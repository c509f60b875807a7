"""The two matrices of an allocation problem, read a cache-sized slab at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tidewise._errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

SLAB_CELLS = 32_768  # three float64 slabs of this size stay in a core's L2 cache


class Picks(NamedTuple):
    """One tier for each of some requests, with what it earns and costs."""

    tiers: Ints
    values: Floats
    costs: Floats

    def take(self, rows: Ints) -> "Picks":
        return Picks(self.tiers[rows], self.values[rows], self.costs[rows])

    def put(self, rows: Ints | slice, other: "Picks") -> None:
        for mine, theirs in zip(self, other, strict=True):
            mine[rows] = theirs


@dataclass(frozen=True)
class Problem:
    values: NDArray[np.floating]  # (n, k)
    costs: NDArray[np.floating]  # (n, k); a view with no memory of its own when tiers cost the same for all

    @classmethod
    def checked(cls, values: ArrayLike, costs: ArrayLike) -> "Problem":
        worth, spend = _numbers("values", values), _numbers("costs", costs)
        if worth.ndim != 2 or worth.shape[1] == 0:
            raise InputError(f"values has shape {worth.shape}; expected (requests, tiers) with at least one tier")
        if spend.shape not in (worth.shape, worth.shape[1:]):
            raise InputError(f"costs has shape {spend.shape}; expected {worth.shape} or {worth.shape[1:]}")
        _require("values", worth, -np.inf, "a finite number")
        _require("costs", spend, 0.0, "a finite number, zero or more")
        return cls(worth, np.broadcast_to(spend, worth.shape))

    def __len__(self) -> int:
        return len(self.values)

    def slabs(self, rows: Ints | None = None) -> Iterator[tuple[slice, Floats, Floats]]:
        """Yield (place among `rows`, values, costs) in float64; all requests if `rows` is None."""
        step = max(1, SLAB_CELLS // self.values.shape[1])
        for start in range(0, len(self if rows is None else rows), step):
            place = slice(start, start + step)
            at = place if rows is None else rows[place]
            yield place, _slab(self.values, at), _slab(self.costs, at)

    def respond(self, price: float, rows: Ints | None = None) -> Picks:
        """The tier that each request takes at `price`, which may be 0 or infinite."""
        count = len(self if rows is None else rows)
        picks = Picks(np.empty(count, np.intp), np.empty(count), np.empty(count))
        for place, values, costs in self.slabs(rows):
            if price == 0:
                score = np.where(values == values.max(axis=1, keepdims=True), -costs, -np.inf)
            elif price == np.inf:
                score = np.where(costs == costs.min(axis=1, keepdims=True), values, -np.inf)
            else:
                score = costs * -price
                score += values
            tiers = score.argmax(axis=1)
            cells = tiers + np.arange(0, score.size, score.shape[1])
            picks.put(place, Picks(tiers, values.take(cells), costs.take(cells)))
        return picks

    def move(self, picks: Picks, rows: Ints, tiers: Ints) -> None:
        picks.tiers[rows] = tiers
        picks.values[rows] = self.values[rows, tiers]
        picks.costs[rows] = self.costs[rows, tiers]


def _slab(array: NDArray[np.floating], at: Any) -> Floats:
    # `take` is several times faster than indexing, but would first copy the whole of a strided array.
    quick = array.flags.c_contiguous and not isinstance(at, slice)
    return np.ascontiguousarray(array.take(at, axis=0) if quick else array[at], dtype=np.float64)


def _numbers(name: str, data: ArrayLike) -> NDArray[np.floating]:
    try:
        array = np.asarray(data)
        return array if array.dtype.kind == "f" else array.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from error


def _require(name: str, array: NDArray[np.floating], least: float, expected: str) -> None:
    if array.size == 0:
        return
    low = array.min()
    if np.isfinite(low) and low >= least and np.isfinite(array.max()):
        return
    at = np.unravel_index(np.argmin(np.isfinite(array) & (array >= least)), array.shape)
    raise InputError(f"{name}[{', '.join(map(str, at))}] is {array[at]}; expected {expected}")
