"""What came of a replay, in all and over time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidewise.allocate.problem import Floats
from tidewise.lab.report import Points

MOST_BINS = 240


@dataclass(frozen=True)
class Run:
    planned_s: Floats  # rising
    latency_ms: Floats  # from the planned time to the end of the reply; NaN without one
    status: NDArray[np.int16]  # 0 without a reply
    slip_ms: Floats  # how late the client itself was in sending

    @property
    def served(self) -> NDArray[np.bool_]:
        return (self.status >= 200) & (self.status < 300)

    @property
    def shed(self) -> NDArray[np.bool_]:
        return np.isin(self.status, (429, 503))

    def on_time(self, target_ms: float) -> NDArray[np.bool_]:
        return self.served & (self.latency_ms <= target_ms)

    def waited_ms(self, timeout_ms: float) -> Floats:
        """NaN for a request that was turned away. One that failed never got its answer, and counts as the timeout."""
        return np.where(self.shed, np.nan, np.where(self.served, self.latency_ms, timeout_ms))

    def summary(self, target_ms: float, timeout_ms: float | None = None) -> dict[str, float | None]:
        """Shares are of all requests. Percentiles are of `waited_ms`, or where there is no timeout of those served."""
        served, on_time = self.served, self.on_time(target_ms)
        latency_ms = self.latency_ms[served] if timeout_ms is None else self.waited_ms(timeout_ms)[~self.shed]
        return {
            "requests": len(served),
            "on_time": float(on_time.mean()),
            "late": float((served & ~on_time).mean()),
            "shed": float(self.shed.mean()),
            "failed": float((~served & ~self.shed).mean()),
            "p50_ms": float(np.median(latency_ms)) if len(latency_ms) else None,
            "p99_ms": float(np.quantile(latency_ms, 0.99, method="inverted_cdf")) if len(latency_ms) else None,
            "slip_p99_ms": float(np.quantile(self.slip_ms, 0.99)),
        }

    @property
    def bin_s(self) -> float:
        return 0.25 * max(1, math.ceil(4 * self.planned_s[-1] / MOST_BINS))

    def over_time(self, values: NDArray[np.generic], reduce: Callable[[Floats], Any]) -> Points:
        """Reduce one number per request, NaN left out, in each bin of planned time."""
        edges_s = self.bin_s * np.arange(1, math.ceil(self.planned_s[-1] / self.bin_s))
        parts = np.split(values.astype(float), np.searchsorted(self.planned_s, edges_s))
        known = (part[~np.isnan(part)] for part in parts)
        return [((at + 0.5) * self.bin_s, float(reduce(part)) if len(part) else None) for at, part in enumerate(known)]

    def per_second(self, values: NDArray[np.generic]) -> Points:
        return [(time_s, (total or 0) / self.bin_s) for time_s, total in self.over_time(values, np.sum)]

    def p99_over_time(self, timeout_ms: float) -> Points:
        return self.over_time(self.waited_ms(timeout_ms), lambda part: np.quantile(part, 0.99))
