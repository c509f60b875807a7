"""What each module did in each simulated second, for the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tidewise.control.chain import Reading, RequestSums
from tidewise.control.stages import NOTHING
from tidewise.lab.simulation.service import Service

TICK_S = 1.0


@dataclass(frozen=True)
class Tick:
    """The second that ended at `time_s`."""

    time_s: float
    readings: Mapping[tuple[str, str], Reading]  # by scenario and module, as are the budgets in force
    budgets_ms: Mapping[tuple[str, str], float | None]
    utilisation: Mapping[str, float]


class Timeline:
    def __init__(self, services: Mapping[str, Sequence[Service]]) -> None:
        self._services = services
        self._counted: dict[tuple[str, str], RequestSums] = {}
        self._cpu_ms = dict.fromkeys(services, 0.0)
        self.ticks: list[Tick] = []

    def tick(self, now_s: float) -> None:
        readings, budgets_ms, utilisation = {}, {}, {}
        for name, services in self._services.items():
            for each in services:  # an idle agent's price falls, as a scrape of its metrics would let it
                each.replica.pause()
                each.module.catch_up()
            serving = [each for each in services if each.replica.up] or services
            cpu_ms, then_ms = sum(each.replica.cpu_ms for each in services), self._cpu_ms[name]
            self._cpu_ms[name], utilisation[name] = cpu_ms, (cpu_ms - then_ms) / (1000 * TICK_S * len(serving))
            for scenario in filter(None, serving[0].module.scenarios):
                total, period = RequestSums(), RequestSums()
                for each in services:
                    total.add(each.module.scenarios[scenario].sums)
                period.add(total)
                period.add(self._counted.get((scenario, name), RequestSums()), -1)
                self._counted[scenario, name] = total
                readings[scenario, name] = period.reading(utilisation[name], NOTHING)
                budgets_ms[scenario, name] = serving[0].module.scenarios[scenario].budget_of(name)
        self.ticks.append(Tick(now_s, readings, budgets_ms, utilisation))
