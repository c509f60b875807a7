"""A scenario: one kind of request, with its latency target, its claim on shared modules and its call graph."""

import math
from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, Field, model_validator

from tidewise._errors import InputError
from tidewise.control import forecast
from tidewise.control.chain import Calls, Chain

MAX_SCENARIOS, MAX_MODULES, MAX_CALLS = 64, 256, 64

Name = Annotated[str, Field(min_length=1, max_length=200)]
Positive = Annotated[float, Field(gt=0, le=1e9, strict=True)]
Seconds = Annotated[float, Field(ge=0, le=1e12, strict=True)]
Stage = Name | Annotated[tuple[Name, ...], Field(min_length=1, max_length=MAX_CALLS)]


class Strict(BaseModel, frozen=True, extra="forbid"):
    pass


class Peak(Strict, frozen=True):
    """Traffic that is announced ahead, such as a sale or a match."""

    start: AwareDatetime | Seconds
    seconds: Positive
    factor: Positive


class Share(Strict, frozen=True):
    """What one module needs to know of a scenario."""

    target_ms: Positive | None = None
    weight: Annotated[float, Field(ge=1e-6, le=1e6, strict=True)] = 1.0
    """Multiplies the scenario's bids for what the floors leave."""
    floor: Annotated[float, Field(ge=0, le=1, strict=True)] = 0.0
    """The share of a module's spending that no other scenario can take."""


class Scenario(Share, frozen=True):
    target_ms: Positive
    percentile: Annotated[float, Field(gt=0, lt=100, strict=True)] | Literal["mean"] = 99.0
    calls: dict[Name, Annotated[tuple[Stage, ...], Field(max_length=MAX_CALLS)]] = Field({}, max_length=MAX_MODULES)
    """What each module calls, in order; a list within the list is called in parallel."""
    peaks: tuple[Peak, ...] = Field((), max_length=1000)

    @model_validator(mode="after")
    def _one_entry_and_no_cycle(self) -> Self:
        graph = {caller: [name for stage in stages for name in stage] for caller, stages in self.stages.items()}
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            raise ValueError(f"calls go round in a cycle: {' -> '.join(reversed(error.args[1]))}") from error
        entries = [name for name in graph if not any(name in called for called in graph.values())]
        if len(entries) > 1:
            raise ValueError(f"calls has more than one entry, as nothing calls {' or '.join(map(repr, entries))}")
        if len(self.modules) > MAX_MODULES:
            raise ValueError(f"calls names {len(self.modules)} modules; the limit is {MAX_MODULES}")
        return self

    @property
    def stages(self) -> Calls:
        return {
            caller: [(stage,) if isinstance(stage, str) else stage for stage in stages]
            for caller, stages in self.calls.items()
        }

    @property
    def modules(self) -> list[str]:
        called = (name for stages in self.stages.values() for stage in stages for name in stage)
        return list(dict.fromkeys([*self.calls, *called]))

    @property
    def announced(self) -> list[forecast.Peak]:
        starts_s = [peak.start if isinstance(peak.start, float) else peak.start.timestamp() for peak in self.peaks]
        return [
            forecast.Peak(at, at + peak.seconds, peak.factor) for at, peak in zip(starts_s, self.peaks, strict=True)
        ]

    def chain(self) -> Chain:
        """The law that budgets it. It needs `calls`."""
        return Chain(self.stages, self.target_ms, None if self.percentile == "mean" else self.percentile)


def check_floors(shares: Mapping[str, Share], module: str) -> None:
    if (total := math.fsum(share.floor for share in shares.values())) > 1 + 1e-9:
        floors = ", ".join(f"{name!r} {share.floor:g}" for name, share in shares.items() if share.floor)
        raise InputError(
            f"scenarios: the floors in module {module!r} add up to {total:g}, past the whole of 1: {floors}"
        )


def check_scenarios(scenarios: Mapping[str, Scenario], known: Collection[str] | None = None) -> None:
    """Each module is one of those `known`, and the floors of the scenarios that share it fit."""
    users: dict[str, dict[str, Share]] = {}
    for name, scenario in scenarios.items():
        for module in scenario.modules:
            if known is not None and module not in known:
                raise InputError(f"scenarios.{name}.calls: unknown module {module!r}; there are {', '.join(known)}")
            users.setdefault(module, {})[name] = scenario
    for module, shares in users.items():
        check_floors(shares, module)
