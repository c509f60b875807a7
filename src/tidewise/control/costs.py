"""Learning what each tier of a knob costs, from the tiers that happen to be served."""

from collections.abc import Sequence

import numpy as np

WARM_UP = 3  # first calls load and compile things, so a tier starts from the least of this many
SETTLED = 8  # from this many samples on, a surprise at one tier says something about the others
TIER_WEIGHT, SCALE_WEIGHT = 0.02, 0.04  # together they follow a change within about 20 requests
OUTLIER = 4.0  # one sample counts for at most this many times the estimate
RISE = 1.01  # each tier costs at least this much of the one below, so that a price can always part them
LEAST_MS = 1e-9


class Costs:
    """A tier's cost is its own level times a scale that all tiers share, so idle tiers stay current too."""

    def __init__(self, prior_ms: Sequence[float]) -> None:
        """`prior_ms` rises; its shape stands in for tiers that have not been measured."""
        self._prior_ms = prior_ms
        self._levels: dict[int, float] = {}
        self._scale = 1.0
        self._shared = 0
        self._typical_ms = 0.0
        self.samples = [0] * len(prior_ms)
        self.known = False
        self.ms = tuple(prior_ms)
        """The estimates as of the last `publish`, strictly rising."""

    def observe(self, tier: int, cost_ms: float) -> None:
        """Learn from a block whose own cost was measured."""
        level = max(cost_ms, LEAST_MS) / self._scale
        count = self.samples[tier] = self.samples[tier] + 1
        if count <= WARM_UP:
            self._levels[tier] = level if count == 1 else min(level, self._levels.get(tier, level))
            self.publish()
            return
        surprise = min(level / self._levels[tier], OUTLIER) - 1
        self._levels[tier] *= 1 + surprise * max(1 / (count - WARM_UP + 1), TIER_WEIGHT)
        if count > SETTLED:
            self._scale *= 1 + surprise * SCALE_WEIGHT

    def observe_shared(self, tier: int, cost_ms: float) -> None:
        """Learn from an equal share of work that several blocks did together: right in total, not per tier."""
        self._shared += 1
        weight = max(1 / (self._shared + sum(self.samples)), SCALE_WEIGHT)
        expected_ms = self.ms[tier]
        self._typical_ms += (expected_ms - self._typical_ms) * max(1 / self._shared, SCALE_WEIGHT)
        surprise = min(max((cost_ms - expected_ms) / self._typical_ms, -0.999 / weight), OUTLIER)
        self._scale *= 1 + weight * surprise
        self._typical_ms *= 1 + weight * surprise
        self.publish()

    def forget(self, tier: int) -> None:
        """The next sample of this tier replaces its estimate."""
        self.samples[tier] = 0

    def publish(self) -> None:
        measured = sorted(self._levels.items())
        if not measured and not self._shared:
            return
        published, least = [], LEAST_MS
        for tier, prior in enumerate(self._prior_ms):
            level = self._levels.get(tier) or self._between(measured, prior)
            least = max(level * self._scale, least * RISE)
            published.append(least)
        self.ms, self.known = tuple(published), True

    def _between(self, measured: list[tuple[int, float]], prior: float) -> float:
        if not measured:
            return prior
        priors = [self._prior_ms[tier] for tier, _ in measured]
        if prior > priors[-1]:
            return measured[-1][1] * prior / priors[-1]
        return float(np.interp(prior, [0.0, *priors], [0.0, *(level for _, level in measured)]))
