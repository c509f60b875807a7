"""What a fleet's scheduler, or a lone `harvest`, tells the controller for the panel. Unknown fields are ignored."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from tidewise.contracts.commands import public_name
from tidewise.contracts.job import Record, Request
from tidewise.control.fleet.capacity import Kind
from tidewise.control.fleet.lifecycle import State

BULLETIN_PATH = "/api/v1/fleet"
MAX_JOBS, MAX_POOLS = 200, 256

Text = Annotated[str, Field(max_length=500)]
Amount = Annotated[float, Field(ge=0, le=1e18)]


class JobView(BaseModel):
    """Also what `tidewise fleet status --json` prints. Times are seconds since 1970."""

    id: int
    name: Text
    cluster: Text
    state: State
    reason: Text
    status: int | None
    nodes: list[Text]
    attempts: int
    done: Amount | None
    submitted: Amount
    deadline: Amount | None
    ended: Amount | None
    core_hours: Amount
    cost: Amount
    dedicated_cost: Amount
    useful: Amount | None
    recoveries: dict[Literal["migration", "task", "job"], int]
    kwh: Amount
    carbon_kg: Amount

    @classmethod
    def of(cls, number: int, request: Request, record: Record, public: bool = False) -> Self:
        """A `public` view is for others than the job's owner, and leaves the command's arguments out."""
        name = (request.name or public_name(request.command)) if public else request.title
        account = record.account
        nodes = [record.attempt.node, *record.homes, *record.seats] if record.attempt else []
        timed = min(record.worked_s / request.takes_s, 0.99) if request.takes_s else None
        return cls(
            id=number,
            name=name.encode(errors="replace").decode(),
            cluster=request.cluster or "",
            state=record.state,
            reason=record.reason[:500],
            status=record.status,
            nodes=list(dict.fromkeys(nodes)),
            attempts=record.attempts,
            done=1.0 if record.state == "done" else timed if record.done is None else record.done,
            submitted=record.submitted_s,
            deadline=request.within_s and record.submitted_s + request.within_s,
            ended=record.ended_s,
            core_hours=account.held_core_s / 3600,
            cost=account.cost,
            dedicated_cost=record.dedicated_cost,
            useful=account.useful,
            recoveries=account.recoveries,  # type: ignore[arg-type]
            kwh=account.kwh,
            carbon_kg=account.carbon_kg,
        )


class PoolView(BaseModel):
    name: Text
    kind: Kind
    place: Text  # region/zone
    price: Amount
    nodes: int  # that can be used now
    cores: Amount  # that are expected to stay spare
    held: Amount
    life_s: Amount  # a node's mean time until it is lost


class FleetView(BaseModel):
    time: Amount
    pools: list[PoolView] = Field(max_length=MAX_POOLS)
    waiting: int
    running: int
    troubles: list[Text] = Field(default=[], max_length=20)
    jobs: list[JobView] = Field(default=[], max_length=MAX_JOBS)


class HarvestView(BaseModel):
    command: Text  # the program and its subcommand; later arguments may be secret
    module: Text | None = None  # that it protects, if that has an agent
    stance: Literal["run", "throttle", "pause", "migrate", "evict"]
    reason: Text
    cores: Amount  # used since the last bulletin
    cpu_s: Amount
    status: int | None = None  # once it has ended


class Bulletin(BaseModel):
    source: Annotated[str, Field(min_length=1, max_length=500)]
    fleet: FleetView | None = None
    harvest: HarvestView | None = None
