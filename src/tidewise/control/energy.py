"""The one estimate of energy and carbon. Nothing here is metered.

A core's draw is taken to rise in a straight line from idle to busy, and the building multiplies it by its PUE. The
defaults are round figures for a cloud's virtual core; memory, disks, the network and manufacture are left out.
"""

from dataclasses import dataclass

GRAMS_PER_KWH = 400.0  # where the grid is not known


@dataclass(frozen=True)
class Power:
    idle_watts: float = 0.75  # a core
    busy_watts: float = 3.5
    gpu_watts: float = 250.0  # a GPU, for as long as it is held
    pue: float = 1.2

    def kwh(self, held_core_s: float, busy_core_s: float, gpu_s: float = 0.0) -> float:
        """`held_core_s` counts cores that are on for this work's sake, so none that a service keeps on anyway."""
        joules = self.idle_watts * held_core_s + (self.busy_watts - self.idle_watts) * busy_core_s
        return self.pue * (joules + self.gpu_watts * gpu_s) / 3.6e6


def carbon_kg(kwh: float, grams_per_kwh: float = GRAMS_PER_KWH) -> float:
    return kwh * grams_per_kwh / 1000
