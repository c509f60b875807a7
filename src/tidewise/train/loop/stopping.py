"""Early stopping: which pass was best, and how many have come since."""

import math
from collections.abc import Iterable

LEAST_GAIN = 1e-4  # of the validation loss


class EarlyStopping:
    """Passes count from 1. One without a validation loss is taken to be better than those before it."""

    def __init__(self, losses: Iterable[float | None] = (), first: int = 1) -> None:
        """No pass before the `first` can stay the best."""
        self.passes, self.best, self._least, self._first = 0, 0, math.inf, first
        for loss in losses:
            self.add(loss)

    @property
    def idle(self) -> int:
        """Passes since the best one."""
        return self.passes - self.best

    def add(self, loss: float | None) -> None:
        self.passes += 1
        if loss is None or self.passes <= self._first or loss < self._least * (1 - LEAST_GAIN):
            self.best, self._least = self.passes, math.inf if loss is None or math.isnan(loss) else loss
