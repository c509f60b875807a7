"""A batch job as the fleet stores it: what was asked for, and what has become of it."""

import shlex
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from tidewise.contracts.assignment import MAX_WORKERS
from tidewise.contracts.policy import ONE_LINE
from tidewise.control.fleet.account import Account
from tidewise.control.fleet.lifecycle import State

ATTEMPT_VARIABLE = "TIDEWISE_ATTEMPT"
LONGEST_S = 366 * 86_400
WORD = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$"

Word = Annotated[str, Field(pattern=WORD)]
"""The name of a pool, a cluster or a node. It must do as a folder's name and as a Ray label."""
Line = Annotated[str, Field(max_length=200, pattern=ONE_LINE)]
Seconds = Annotated[float, Field(gt=0, le=LONGEST_S)]
TagKey = Literal["region", "zone", "kind", "hardware", "pool", "node"]


class Request(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The options of `tidewise fleet submit`."""

    version: Literal[1] = 1
    command: tuple[str, ...] = Field(min_length=1)
    folder: str = Field(default_factory=lambda: str(Path.cwd()))
    name: Line = ""
    cluster: str | None = None  # the only one, or "default"
    cores: float = Field(default=1.0, ge=0.01, le=4096)  # these three are each worker's
    gpus: int = Field(default=0, ge=0, le=64)
    memory_mb: int = Field(default=0, ge=0, le=2**26)
    workers: int | None = Field(default=None, ge=1, le=MAX_WORKERS)  # at most; the command then takes assignments
    shards: int = Field(default=1, ge=1, le=MAX_WORKERS)
    priority: int = Field(default=0, ge=-1000, le=1000)
    tags: dict[TagKey, Line] = {}
    data_region: Line = ""
    takes_s: Seconds | None = None  # undisturbed
    within_s: Seconds | None = None  # its deadline, from when it is submitted
    resumes: bool = False
    green: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.within_s and not self.takes_s:
            raise ValueError("--within needs --takes, how long the job runs if nothing disturbs it")
        if self.within_s and self.takes_s and self.within_s < self.takes_s:
            raise ValueError("--within is less than --takes, so the job could not be on time")
        if self.green and not self.within_s:
            raise ValueError("--green needs --within and --takes, which say how long the job can wait")
        if self.shards > 1 and not self.workers:
            raise ValueError("--shards needs --workers")
        return self

    @property
    def title(self) -> str:
        return self.name or shlex.join([Path(self.command[0]).name, *self.command[1:]])[:200]


class Attempt(BaseModel):
    """One run of the command."""

    node: str
    life: str  # which of the nodes that have had that name
    gpus: list[int] = []
    began_s: float
    counted_s: float  # the account is made up to this time
    cpu_s: float = 0.0
    useful_core_s: float = 0.0  # this and the next are lost if it ends unsaved
    unsaved_s: float = 0.0
    saved_rows: int | None = None  # by its own word, if it writes a heartbeat
    recoveries: dict[str, int] = {}  # within the command; this and the next are in the account already
    paused_s: float = 0.0
    serial: int = 0  # of its last assignment
    vacating: set[str] = set()  # nodes that may have its tasks until that assignment is wholly in force


class Record(BaseModel):
    version: Literal[1] = 1
    state: State = "waiting"
    reason: str = ""
    submitted_s: float
    ended_s: float | None = None
    status: int | None = None  # of the command, as a shell gives it
    attempts: int = 0
    failures: int = 0  # since it last saved any work
    attempt: Attempt | None = None
    seats: dict[str, int] = {}  # workers on each node
    homes: dict[str, int] = {}  # shards on each node
    shunned: dict[str, float] = {}  # nodes that it was evicted from, and until when it keeps off
    worked_s: float = 0.0  # as at full speed
    longest_s: float = 0.0  # the most work that one interruption has cost it
    done: float | None = None  # by its own word
    resumes: bool = False  # it has written a checkpoint, by its own word
    account: Account = Field(default_factory=Account)
    dedicated_cost: float = 0.0
