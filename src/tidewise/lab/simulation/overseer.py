"""The simulated controller: measures each second, and budgets from measurements that have aged by the lag."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tidewise.agent.steering import Orders, steer
from tidewise.control.chain import AHEAD_S, Budgets, Reading, Tally
from tidewise.control.forecast import Forecast, Peak
from tidewise.lab.simulation.replica import Replica
from tidewise.lab.simulation.topology import Topology

TICK_S = 1.0


@dataclass(frozen=True)
class Tick:
    """The second that ended at `time_s`."""

    time_s: float
    readings: Mapping[str, Mapping[str, Reading]]  # by scenario, then module
    budgets: Mapping[str, Budgets]  # those in force
    utilisation: Mapping[str, float]
    prices: Mapping[str, float]


class Overseer:
    def __init__(
        self, topology: Topology, replicas: Mapping[str, Sequence[Replica]], forecasts: Mapping[str, Forecast]
    ) -> None:
        self._topology, self._replicas, self._forecasts = topology, replicas, forecasts
        self._chains = {name: scenario.chain() for name, scenario in topology.scenarios.items()}
        self._counted: dict[tuple[str, str], Tally] = {}
        self._busy_ms = dict.fromkeys(replicas, 0.0)
        self._unseen: deque[Tick] = deque()
        self.ticks: list[Tick] = []

    def tick(self, now_s: float, live: Mapping[str, Sequence[Replica]]) -> None:
        self._unseen.append(tick := self._measure(now_s, live))
        self.ticks.append(tick)
        if not self._topology.controller or self._unseen[0].time_s + self._topology.lag_s > now_s:
            return
        seen = self._unseen.popleft()
        measured_s = seen.time_s - TICK_S / 2
        for name, chain in self._chains.items():
            scenario, forecast, readings = self._topology.scenarios[name], self._forecasts[name], seen.readings[name]
            start_s, speed = scenario.traffic.start_s, scenario.traffic.speed  # the forecast keeps the trace's time
            peaks = [Peak(start_s + speed * at, start_s + speed * to, factor) for at, to, factor in scenario.announced]
            forecast.observe(start_s + speed * measured_s, readings[chain.entry].requests / TICK_S, peaks)
            growth = forecast.growth(start_s + speed * measured_s, start_s + speed * now_s, speed * AHEAD_S, peaks)
            chain.step(now_s, measured_s, readings, growth)
        for replicas in self._replicas.values():
            lanes = replicas[0].module.lanes
            orders = Orders(budgets={name: chain.budgets for name, chain in self._chains.items() if name in lanes})
            for replica in replicas:
                steer(replica.module, orders)

    def _measure(self, now_s: float, live: Mapping[str, Sequence[Replica]]) -> Tick:
        readings: dict[str, dict[str, Reading]] = {name: {} for name in self._chains}
        utilisation, prices = {}, {}
        for name, replicas in self._replicas.items():
            for replica in replicas:
                replica.idle_until(1000 * now_s)
            serving = live[name] or replicas
            busy_ms, then_ms = sum(each.busy_ms for each in replicas), self._busy_ms[name]
            self._busy_ms[name], utilisation[name] = busy_ms, (busy_ms - then_ms) / (1000 * TICK_S * len(serving))
            prices[name] = sum(each.module.regulator.price for each in serving) / len(serving)
            spokesman = serving[-1].module  # faults strike the first replicas
            for scenario in filter(None, spokesman.lanes):
                total, period = Tally(), Tally()
                for replica in replicas:
                    total.add(replica.module.lanes[scenario].totals)
                period.add(total)
                period.add(self._counted.get((scenario, name), Tally()), -1)
                self._counted[scenario, name] = total
                frontier = spokesman.lanes[scenario].frontier(spokesman.steps)
                readings[scenario][name] = period.reading(utilisation[name], frontier)
        return Tick(now_s, readings, {name: chain.budgets for name, chain in self._chains.items()}, utilisation, prices)
