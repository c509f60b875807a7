"""What a scheduler tells a running training job, and what the job tells back.

Each is a file in one folder, replaced whole, so either side may die and find the other again. The folder is
`$TIDEWISE_JOB`. A node is named by its Ray node ID, or by its Ray label `tidewise.node`. On a Ray of the job's own,
every name stands for this machine.
"""

from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from tidewise.contracts.durable import replacing
from tidewise.contracts.stored import read_json

FOLDER_VARIABLE, NODE_LABEL = "TIDEWISE_JOB", "tidewise.node"
MAX_BYTES, MAX_WORKERS = 2**22, 1024

Tier = Literal["migration", "task", "job"]


class _Letter(BaseModel, frozen=True, allow_inf_nan=False):
    FILE: ClassVar[str]
    DURABLE: ClassVar[bool] = True

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None until there is one."""
        return read_json(cls, folder / cls.FILE, MAX_BYTES) if (folder / cls.FILE).exists() else None

    def write(self, folder: Path) -> None:
        with replacing(folder / self.FILE, self.DURABLE) as draft:
            draft.write_text(self.model_dump_json(indent=1), encoding="utf-8")


class Seat(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A place for one worker."""

    node: str | None = None  # any, if left out; a worker whose node is gone or under notice goes to any other
    share: PositiveFloat | None = None  # of each step's rows, beside the other seats'; unless all have one, by speed
    threads: int | None = Field(default=None, ge=1, le=1024)


class Assignment(_Letter, frozen=True, extra="forbid"):
    """What is left out stays as the command's flags have it."""

    FILE: ClassVar[str] = "assignment.json"

    format: Literal["tidewise.assignment"] = "tidewise.assignment"
    version: Literal[1] = 1
    serial: NonNegativeInt = 0  # the writer's own; `Heartbeat` repeats it
    workers: tuple[Seat, ...] | None = Field(default=None, min_length=1, max_length=MAX_WORKERS)
    address: str | None = None  # of the Ray cluster; this and the next two count only at the start
    shards: int | None = Field(default=None, ge=1, le=MAX_WORKERS)
    resume: bool = False
    stable: tuple[str, ...] = ()  # the nodes for shards
    nodes: tuple[str, ...] = ()  # if given, "any node" means these, the seats' and the stable ones
    leaving: tuple[str, ...] = ()  # nodes under notice: workers and shards move off them at once, and none goes there
    gone: tuple[str, ...] = ()  # nodes that are lost, even if Ray has not noticed yet
    wrappers: dict[str, tuple[str, ...]] = {}  # by node, a command that its workers run under
    every_s: NonNegativeFloat | None = None  # between checkpoints


class Task(BaseModel, frozen=True):
    """A worker or a shard."""

    node: str  # its label, if it has one
    pid: int
    share: float = 0.0  # this and the rest are a worker's
    threads: int = 0
    rows_per_s: float = 0.0  # lately, while it was not waiting for others


class Recovery(BaseModel, frozen=True):
    tier: Tier
    cause: str
    at_s: float  # Unix time
    pause_s: float  # from the last step before it to the first one after
    lost_steps: NonNegativeInt = 0  # learned again


class Heartbeat(_Letter, frozen=True):
    """Written about once a second, and at each change. Counts are of this run of the command."""

    FILE: ClassVar[str] = "standing.json"
    DURABLE: ClassVar[bool] = False

    format: Literal["tidewise.standing"] = "tidewise.standing"
    version: Literal[1] = 1
    at_s: float  # Unix time
    state: Literal["starting", "training", "recovering", "stopped", "failed", "trained"]
    serial: NonNegativeInt | None = None  # of the last assignment that is wholly in force
    epoch: NonNegativeInt = 0
    epochs: NonNegativeInt | None = None  # at most, if the command says
    done: float = 0.0  # of this pass
    whole_done: float = 0.0  # of the job, if it makes every pass that it may
    rows: NonNegativeInt = 0  # learned, in earlier runs too
    rows_per_s: float = 0.0
    saved_rows: NonNegativeInt = 0  # in the last checkpoint
    saved_at_s: float | None = None  # Unix time
    saving_s: float = 0.0  # what that took
    workers: tuple[Task, ...] = ()
    shards: tuple[Task, ...] = ()
    recoveries: dict[Tier, NonNegativeInt] = {"migration": 0, "task": 0, "job": 0}
    paused_s: float = 0.0  # in all of them
    recent: tuple[Recovery, ...] = ()  # the last hundred
