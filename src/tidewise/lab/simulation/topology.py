"""The TOML file that describes what to simulate."""

from graphlib import TopologicalSorter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from tidewise._errors import InputError
from tidewise.contracts.documents import read_toml
from tidewise.contracts.policy import explain
from tidewise.contracts.scenario import (
    MAX_MODULES,
    MAX_SCENARIOS,
    Name,
    Positive,
    Scenario,
    Seconds,
    Strict,
    check_scenarios,
)

MAX_REPLICAS = 10_000  # simulated ones, in all
MAX_VISITS = 1000  # of one request, to modules

Count = Annotated[int, Field(ge=1, le=10**6, strict=True)]
Amount = Annotated[float, Field(ge=0, le=1e9, strict=True)]
Sigma = Annotated[float, Field(ge=0, le=4, strict=True)]


class KnobSpec(Strict, frozen=True):
    tiers: tuple[Amount, ...] = Field(min_length=1)
    gains: tuple[Amount, ...]
    cost_ms: tuple[Amount, ...]
    """What each tier takes for a request of size 1."""
    remote: bool = False
    sized: bool = True
    """The time grows in proportion to the request's size."""
    budget_ms: Positive | None = None
    percentile: Positive | None = None
    within: Name | None = None
    scenarios: tuple[Name, ...] | None = None

    @model_validator(mode="after")
    def _one_each(self) -> Self:
        if not len(self.tiers) == len(self.gains) == len(self.cost_ms):
            raise ValueError(f"expected one of gains and one of cost_ms for each of the {len(self.tiers)} tiers")
        return self


class ModuleSpec(Strict, frozen=True):
    replicas: Count = 1
    handling_ms: Amount = 0.2
    """CPU time for each request, outside its knobs."""
    shed: bool = True
    keep: Annotated[float, Field(gt=0, le=1)] = 1.0
    knobs: dict[Name, KnobSpec] = Field({}, max_length=256)


class Traffic(Strict, frozen=True):
    steps: tuple[tuple[Amount, Positive], ...] = ()
    trace: Path | None = None
    rate: str | None = None
    count: str | None = None
    start_s: Seconds = 0.0
    seconds: Positive | None = None
    speed: Positive = 1.0
    scale: Positive = 1.0
    value: Positive = 1.0
    value_sigma: Sigma = 1.2
    size_sigma: Sigma = 0.0

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.steps) == bool(self.trace):
            raise ValueError("give steps or trace, and not both")
        if self.steps and (extra := self.model_fields_set & {"start_s", "seconds", "speed", "rate", "count"}):
            raise ValueError(f"{min(extra)} needs a trace; steps state their own times")
        return self


class ScenarioSpec(Scenario, frozen=True):
    traffic: Traffic


class Fault(Strict, frozen=True):
    kind: Literal["slow", "fail", "lose"]
    module: Name
    knob: Name | None = None
    replicas: Count | None = None
    """How many of the module's replicas it strikes; else all."""
    start_s: Seconds
    seconds: Positive
    factor: Positive = 10.0
    share: Annotated[float, Field(gt=0, le=1, strict=True)] = 1.0


class Topology(Strict, frozen=True):
    version: Literal[1] = 1
    controller: bool = True
    lag_s: Annotated[float, Field(ge=0, le=60, strict=True)] = 5.0
    network_ms: Amount = 0.2
    noise: Sigma = 0.1
    sample: Count = 1
    """Simulate one in this many of the replicas and of the requests, which loads each replica the same."""
    modules: dict[Name, ModuleSpec] = Field(min_length=1, max_length=MAX_MODULES)
    scenarios: dict[Name, ScenarioSpec] = Field(min_length=1, max_length=MAX_SCENARIOS)
    faults: tuple[Fault, ...] = Field((), max_length=1000)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_scenarios(self.scenarios, self.modules)
        for name, scenario in self.scenarios.items():
            if not scenario.calls:
                raise ValueError(f"scenarios.{name}.calls is missing; for one module, write calls = {{ NAME = [] }}")
            if visits(scenario) > MAX_VISITS:
                raise ValueError(f"scenarios.{name}.calls: a request would visit over {MAX_VISITS:,} modules")
        for name, module in self.modules.items():
            self._check_module(name, module)
        if sum(module.replicas for module in self.modules.values()) > MAX_REPLICAS * self.sample:
            raise ValueError(f"modules: that is over {MAX_REPLICAS:,} replicas to simulate; raise sample")
        for place, fault in enumerate(self.faults):
            self._check_fault(f"faults.{place}", fault)
        return self

    def _check_module(self, name: str, module: ModuleSpec) -> None:
        if module.replicas % self.sample:
            raise ValueError(f"modules.{name}.replicas is {module.replicas}; expected a multiple of sample")
        for place, (knob_name, knob) in enumerate(module.knobs.items()):
            where = f"modules.{name}.knobs.{knob_name}"
            if knob.within is not None and knob.within not in list(module.knobs)[:place]:
                raise ValueError(f"{where}.within is {knob.within!r}; expected a knob that stands before it")
            if unknown := [each for each in knob.scenarios or () if each not in self.scenarios]:
                raise ValueError(f"{where}.scenarios: unknown scenario {unknown[0]!r}")

    def _check_fault(self, where: str, fault: Fault) -> None:
        if (module := self.modules.get(fault.module)) is None:
            raise ValueError(f"{where}: unknown module {fault.module!r}; there are {', '.join(self.modules)}")
        if fault.knob is not None and (fault.knob not in module.knobs or fault.kind == "lose"):
            raise ValueError(f"{where}.knob is {fault.knob!r}; expected a knob of {fault.module!r}, to slow or fail")
        if (fault.replicas or 0) > module.replicas:
            raise ValueError(f"{where}.replicas is {fault.replicas}, but {fault.module!r} has {module.replicas}")


def visits(scenario: Scenario) -> int:
    """How many times one request enters a module."""
    graph = {caller: [name for stage in stages for name in stage] for caller, stages in scenario.stages.items()}
    counts: dict[str, int] = {}
    for name in TopologicalSorter(graph).static_order():
        counts[name] = 1 + sum(counts[each] for each in graph.get(name, ()))
    return max(counts.values())


def read_topology(path: Path) -> Topology:
    try:
        return Topology.model_validate(read_toml(path))
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error.errors())}") from error
