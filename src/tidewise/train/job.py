"""What a user asks to have trained, and the checkpoint that the work starts from."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tidewise._errors import InputError
from tidewise.contracts.bundle import MANIFEST
from tidewise.contracts.checkpoint import FOLDER, Checkpoint, checkpoints
from tidewise.contracts.model import Bundle, holds_a_model
from tidewise.contracts.spec import Spec
from tidewise.tables.blocks import Block
from tidewise.tables.log import BLOCK_ROWS, STDIN, Log
from tidewise.train.inference import ITEMS, LABELS, USERS, column_named, infer_label, infer_spec
from tidewise.train.models import recipe_of, settings_of
from tidewise.train.table import Table

LEAST_STEPS, LEAST_BATCH = 100, 32  # a small log gets smaller batches, so that a pass still has so many steps
FIXED = ("dim", "optimizer", "hidden", "seed")  # settings that a checkpoint cannot go on without


@dataclass(frozen=True)
class Job:
    """The options of `tidewise train`."""

    model: str
    data: Path
    out: Path
    label: str | None = None
    positive: str | None = None
    user: str | None = None
    item: str | None = None
    nodes: Path | None = None
    spec: Path | None = None
    validation: Path | None = None
    holdout: float = 0.1
    epochs: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    teacher: Path | None = None
    resume: bool = False
    follow: bool = False
    every_s: float = 60.0
    workers: int = 1
    shards: int | None = None
    mode: str = "sync"
    staleness: int = 2
    threads: int | None = None
    address: str | None = None
    trust_network: bool = False

    @property
    def held_share(self) -> float:
        return 0.0 if self.follow or self.validation else self.holdout

    def check(self) -> None:
        towers = recipe_of(self.model).towers
        settings_of(self.settings)
        faults = {
            "standard input can be read only once; add --follow": self.data == STDIN and not self.follow,
            "--follow has one worker; it can have any number of --shards": self.follow and self.workers > 1,
            "--follow makes one endless pass, with no --validation or --epochs": self.follow
            and (self.validation or self.epochs),
            "--teacher is for rankers, and not for a model with two towers": towers and self.teacher,
            "--user and --item are for a model with two towers": not towers and (self.user or self.item),
            f"{self.out} is a file; --out names a folder": self.out.is_file(),
            f"{self.out} has a {MANIFEST} that is not a trained model's; choose another folder": (
                (self.out / MANIFEST).exists() and not holds_a_model(self.out)
            ),
            f"{self.out} is in the data's folder, and would be read as data; choose another folder": (
                self.data.is_dir() and self.out.resolve().is_relative_to(self.data.resolve())
            ),
        }
        for fault in filter(faults.get, faults):
            raise InputError(fault)
        if self.teacher and "item" in Bundle.load(self.teacher).spec.towers:
            raise InputError(f"{self.teacher} gives cosines, and a teacher must give probabilities")

    def hints(self) -> list[str]:
        """Columns that the header should have, before there is a spec."""
        given = [name.strip().casefold() for name in (self.label, self.user, self.item) if name]
        return given or [*LABELS, *(USERS + ITEMS if recipe_of(self.model).towers else ())]

    def threads_each(self, workers: int) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.threads or (1 if self.address else min(max(cores // workers - 1, 1), 8))  # one is the reader's


class Start(NamedTuple):
    checkpoint: Checkpoint
    folder: Path | None  # where it is stored, unless training starts afresh


def resumed(job: Job, say: Callable[[str], None]) -> Start | None:
    """The newest checkpoint that is whole. Following starts from the one whose model was exported."""
    folders = checkpoints(job.out) if job.resume or job.follow else []
    for folder in reversed(folders):
        try:
            checkpoint = Checkpoint.load(folder)
            if job.follow and checkpoint.course.best not in (None, folder.name):
                folder = job.out / FOLDER / str(checkpoint.course.best)
                checkpoint = Checkpoint.load(folder)
        except InputError as error:
            if folder == folders[0]:
                raise
            say(f"Skipping a checkpoint: {error}")
            continue
        settings = settings_of({**checkpoint.settings, **job.settings})
        before = settings_of(checkpoint.settings)
        changed = [name for name in FIXED if getattr(settings, name) != getattr(before, name)]
        changed += ["model"] * (checkpoint.model != model_name(job.model))
        changed += ["spec"] * bool(job.spec and _completed(Spec.load(job.spec), job) != checkpoint.spec)
        changed += ["--holdout or --validation"] * (checkpoint.holdout != job.held_share and not job.follow)
        if changed:
            raise InputError(f"{folder} was trained with another {changed[0]}; to start afresh, choose another --out")
        say(f"Going on from {folder}, after {checkpoint.course.rows:,} rows")
        return Start(
            checkpoint.model_copy(update={"settings": settings.model_dump(), "holdout": job.held_share}), folder
        )
    return None


def afresh(job: Job, log: Log) -> Start:
    recipe, blocks = recipe_of(job.model), filter(None, log.blocks())
    if (first := next(blocks, None)) is None:
        raise InputError(f"{job.data} has no rows")
    spec = _completed(Spec.load(job.spec) if job.spec else _inferred(job, first, blocks), job)
    defaults = recipe.defaults
    if len(first) < BLOCK_ROWS and not job.follow:
        rows = len(first)
        for block in log.blocks({log.name_of(first.source.path): first.end}):
            if (rows := rows + len(block)) >= BLOCK_ROWS:
                break
        else:
            batch = max(rows // LEAST_STEPS, LEAST_BATCH * (8 if recipe.towers else 1))
            defaults = {**defaults, **recipe.when_small, "batch": min(batch, settings_of(defaults).batch)}
    settings = settings_of({**defaults, **job.settings})
    Table(**settings.table())  # a bad setting fails here, before any worker has started
    checkpoint = Checkpoint(
        model=model_name(job.model), settings=settings.model_dump(), spec=spec, holdout=job.held_share
    )
    return Start(checkpoint, None)


def model_name(model: str) -> str:
    """A user's own model is known by its class, wherever its file lies."""
    return model.rsplit(":", 1)[-1]


def _inferred(job: Job, first: Block, later: Iterator[Block]) -> Spec:
    label = pair = None
    towers = recipe_of(job.model).towers
    if not towers or job.label or any(name in first.source.places for name in LABELS):
        label = infer_label(chain([first], later), column_named(first, job.label, LABELS, "--label"), job.positive)
    if towers:
        pair = column_named(first, job.user, USERS, "--user"), column_named(first, job.item, ITEMS, "--item")
    return infer_spec(first, label, pair)


def _completed(spec: Spec, job: Job) -> Spec:
    if recipe_of(job.model).towers:
        if set(spec.towers) != {"user", "item"}:
            raise InputError(f"{job.model} needs every feature to have a tower, and both a user and an item tower")
    elif spec.label is None:
        raise InputError(f"{job.spec} has no label, and {job.model} needs one")
    if job.spec and spec.label and (job.positive or (job.label or spec.label.column) != spec.label.column):
        raise InputError(f"{job.spec} sets the label; edit it there, and leave out --label and --positive")
    return recipe_of(job.model).adapted(spec, not job.spec)
