"""Prometheus metrics. Requests only bump plain numbers, which are carried over here off their path.

In one process that happens at each scrape of prometheus_client's default registry. Its multiprocess
mode runs no collectors, so there each worker's background thread does it.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock
from weakref import WeakKeyDictionary

from prometheus_client import Counter, Gauge, Histogram, Metric, multiprocess
from prometheus_client.registry import Collector

from tidewise.agent.module import Module

BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)


def shared_folder() -> str | None:
    return os.environ.get("PROMETHEUS_MULTIPROC_DIR")


class Metrics(Collector):
    def __init__(self, modules: Iterable[Module]) -> None:
        self._modules = modules
        self.lock = Lock()
        self.reset()

    def reset(self) -> None:
        self._all: list[Counter | Gauge | Histogram] = []
        self._counted: WeakKeyDictionary[Module, dict[tuple[object, ...], float]] = WeakKeyDictionary()
        self._price = self._gauge("price", "Value that one CPU-millisecond must earn")
        self._backlog = self._gauge("backlog_seconds", "Time that requests now spend queueing")
        self._admitted = self._gauge("admitted_ratio", "Share of requests that are not turned away")
        self._ceiling = self._gauge("ceiling_ratio", "Share of the top tiers' cost that the controller allows")
        self._in_flight = self._gauge("requests_in_flight", "Requests inside the application")
        self._cost = self._gauge("tier_cost_seconds", "What a tier costs, per unit of size", "knob", "tier")
        self._requests = self._counter("requests", "Requests by outcome: on_time, late, failed or shed", "outcome")
        self._choices = self._counter("choices", "Blocks served at each tier", "knob", "tier")
        self._shadow = self._counter("shadow_choices", "Tiers that shadow mode would have served", "knob", "tier")
        self._faults = self._counter("faults", "What the agent worked around", "kind")
        self._allowed = self._gauge("healthy_tiers", "Tiers that failures have not taken away", "knob")
        self._failures = self._counter("block_failures", "Blocks that failed or timed out", "knob")
        self._work = self._counter("knob_seconds", "What blocks cost, as served or at the top tier", "knob", "at")
        self._scenario_price = self._gauge("scenario_price", "The price for a scenario's requests", "scenario")
        self._scenarios = self._counter(
            "scenario_requests", "A scenario's requests: all, late or shed", "scenario", "kind"
        )
        self._cpu = self._counter("cpu_seconds", "CPU time of the process")
        self.latency = Histogram(
            "tidewise_request_seconds",
            "From arrival to the start of the reply, for admitted requests",
            ["module"],
            buckets=BUCKETS_S,
            registry=None,
        )
        self._all.append(self.latency)

    def describe(self) -> Iterator[Metric]:
        for each in self._all:
            yield from each.describe()

    def collect(self) -> Iterator[Metric]:
        for module in list(self._modules):
            self.flush(module)
        for each in self._all:
            yield from each.collect()

    def flush(self, module: Module) -> None:
        module.catch_up()
        with self.lock:
            name = module.name
            self._price.labels(name).set(module.regulator.price)
            self._backlog.labels(name).set(module.regulator.backlog_ms / 1000)
            self._admitted.labels(name).set(module.regulator.admitted)
            self._ceiling.labels(name).set(module.regulator.ceiling)
            self._in_flight.labels(name).set(len(module.in_flight))
            for outcome in ("on_time", "late", "failed", "shed"):
                self._count(module, self._requests, module.outcomes[outcome], outcome)
            for kind in ("bad_header", "bad_value", "controller", "unknown_group", "unknown_scenario", "internal"):
                self._count(module, self._faults, module.faults[kind], kind)
            self._count(module, self._faults, module.log.dropped if module.log else 0, "log_dropped")
            self._count(module, self._cpu, module.cpu_clock_ms() / 1000)
            for scenario, lane in module.lanes.items():
                if scenario:
                    totals = lane.totals
                    self._scenario_price.labels(name, scenario).set(lane.price)
                    for kind, total in (
                        ("all", totals.requests + totals.shed),
                        ("late", totals.late),
                        ("shed", totals.shed),
                    ):
                        self._count(module, self._scenarios, total, scenario, kind)
            choices = self._shadow if module.shadow else self._choices
            for ledger in module.ledgers:
                ledger.publish(module.clock_ms(), module.pace_ms)
                self._allowed.labels(name, ledger.name).set(ledger.health.allowed)
                self._count(module, self._failures, ledger.failed, ledger.name)
                self._count(module, self._work, ledger.spent_ms / 1000, ledger.name, "served")
                self._count(module, self._work, ledger.full_ms / 1000, ledger.name, "top")
                for tier, count, cost_ms in zip(ledger.labels, ledger.chosen, ledger.cost_ms, strict=True):
                    self._count(module, choices, count, ledger.name, tier)
                    if ledger.known:
                        self._cost.labels(name, ledger.name, tier).set(cost_ms / 1000)

    def _count(self, module: Module, counter: Counter, total: float, *labels: str) -> None:
        counted, key = self._counted.setdefault(module, {}), (counter, *labels)
        counter.labels(module.name, *labels).inc(max(0, total - counted.get(key, 0)))
        counted[key] = total

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        gauge = Gauge(f"tidewise_{name}", meaning, ["module", *labels], registry=None, multiprocess_mode="liveall")
        self._all.append(gauge)
        return gauge

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        counter = Counter(f"tidewise_{name}", meaning, ["module", *labels], registry=None)
        self._all.append(counter)
        return counter


def forget_dead_workers(folder: str) -> None:
    """A killed worker cannot remove its own gauges, and most servers have no hook for it."""
    for file in Path(folder).glob("gauge_liveall_*.db"):
        pid = file.stem.rpartition("_")[2]
        if not pid.isdigit() or os.name != "posix":
            continue
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            with suppress(FileNotFoundError):  # another worker got there first
                multiprocess.mark_process_dead(pid, folder)  # type: ignore[no-untyped-call]
        except PermissionError:  # alive, under another user
            continue
