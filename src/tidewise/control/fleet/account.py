"""What a job has cost, and what it got for that."""

from dataclasses import dataclass, field

from tidewise.control.energy import Power, carbon_kg
from tidewise.control.fleet.capacity import HOUR_S, Pool


@dataclass
class Account:
    cost: float = 0.0
    held_core_s: float = 0.0
    lost_core_s: float = 0.0  # of those: starting, paused, or on work that was undone
    kwh: float = 0.0
    carbon_kg: float = 0.0
    recoveries: dict[str, int] = field(default_factory=lambda: {"migration": 0, "task": 0, "job": 0})

    def hold(self, pool: Pool, core_s: float, busy_s: float, gpu_s: float, power: Power, grams: float) -> None:
        """`busy_s` is the CPU time that it used, and `grams` are a kWh's. A service's machine is on without it too."""
        kwh = power.kwh(0.0 if pool.kind == "idle" else core_s, busy_s, gpu_s)
        self.cost += pool.price * core_s / HOUR_S
        self.held_core_s += core_s
        self.kwh += kwh
        self.carbon_kg += carbon_kg(kwh, grams)

    def lose(self, core_s: float) -> None:
        self.lost_core_s = min(self.lost_core_s + core_s, self.held_core_s)

    @property
    def useful(self) -> float | None:
        return 1 - self.lost_core_s / self.held_core_s if self.held_core_s else None

    def dedicated_cost(self, price: float) -> float:
        """Of its useful time alone, as if nothing had disturbed it."""
        return price * (self.held_core_s - self.lost_core_s) / HOUR_S
