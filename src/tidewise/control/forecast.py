"""How much traffic is about to grow, from its daily pattern and from the peaks that were announced."""

import math
from collections.abc import Sequence
from typing import NamedTuple

DAY_S, SLOTS = 86_400, 288
DAY_WEIGHT = 0.3  # of the latest day in a slot's rate; a week's habits, without one odd day taking over
MOST_GROWTH = 4.0  # from the pattern alone, which is mostly noise where a slot is almost empty


class Peak(NamedTuple):
    start_s: float
    end_s: float
    factor: float


class Forecast:
    def __init__(self, day_s: float = DAY_S) -> None:
        """A trace that is played faster has shorter days."""
        self._day_s = day_s
        self._rates: dict[int, float] = {}
        self._slot, self._total, self._count = 0, 0.0, 0

    def observe(self, time_s: float, rate: float, peaks: Sequence[Peak] = ()) -> None:
        """Announced peaks are taken out, so that tomorrow is not expected to repeat them."""
        if not math.isfinite(rate):
            return
        slot = int(time_s * SLOTS // self._day_s)
        if slot != self._slot and self._count:
            mean = self._total / self._count
            usual = self._rates.get(self._slot % SLOTS, mean)
            self._rates[self._slot % SLOTS] = usual + (mean - usual) * DAY_WEIGHT
            self._total, self._count = 0.0, 0
        self._slot = slot
        self._total += rate / _factor(peaks, time_s, time_s)
        self._count += 1

    def growth(self, measured_s: float, now_s: float, ahead_s: float, peaks: Sequence[Peak] = ()) -> float:
        """The rate to be ready for from now until `ahead_s` later, over the rate that was measured."""
        then, soon = self._usual(measured_s), self._usual(now_s + ahead_s)
        daily = min(max(soon / then, 1 / MOST_GROWTH), MOST_GROWTH) if then and soon else 1.0
        return daily * _factor(peaks, now_s, now_s + ahead_s) / _factor(peaks, measured_s, measured_s)

    def _usual(self, time_s: float) -> float | None:
        slot, part = divmod(time_s * SLOTS / self._day_s - 0.5, 1)
        before, after = (self._rates.get(int(each) % SLOTS) for each in (slot, slot + 1))
        return None if before is None or after is None else before + (after - before) * part


def _factor(peaks: Sequence[Peak], start_s: float, end_s: float) -> float:
    return max((peak.factor for peak in peaks if peak.start_s <= end_s and start_s < peak.end_s), default=1.0)
