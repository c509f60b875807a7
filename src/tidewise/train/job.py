"""What a user asks to have trained, and the checkpoint that the work starts from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tidewise._errors import InputError
from tidewise.contracts import bundle
from tidewise.contracts.bundle import MANIFEST, format_of
from tidewise.contracts.checkpoint import FOLDER, Checkpoint, checkpoints
from tidewise.contracts.model import FORMAT, GRAPH_MODELS, RECOMMENDER, Bundle
from tidewise.contracts.position import Cut, Position
from tidewise.contracts.spec import Header, Spec
from tidewise.data.stream.broker import is_topic
from tidewise.data.stream.kafka import Topic
from tidewise.data.stream.log import STDIN, Log
from tidewise.data.stream.pipe import Pipe
from tidewise.data.stream.sampling import Sample
from tidewise.train.distributed.launching import Placement
from tidewise.train.embedding.table import Table
from tidewise.train.loading.latest import with_cut
from tidewise.train.loading.resuming import position_in, refuse_other_rows, upgraded
from tidewise.train.recipes import check_labels, recipe_of, settings_for
from tidewise.train.settings import settings_of
from tidewise.train.specs.findings import findings
from tidewise.train.specs.inference import ITEMS, LABELS, USERS, column_named, time_column
from tidewise.train.specs.targets import NUMERIC_LABELS, TargetOptions, listed, spec_with_targets

FIXED = ("dim", "optimizer", "hidden", "experts", "seed")  # settings that a checkpoint cannot go on without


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
    columns: str | None = None
    target: str | None = None
    weight: str | None = None
    query: str | None = None
    negative_rate: float | None = None
    time: str | None = None
    items: Path | None = None
    users: Path | None = None
    value: str | None = None
    context: str | None = None
    afresh: bool = False

    @property
    def targets(self) -> TargetOptions:
        return TargetOptions(*(getattr(self, name) for name in TargetOptions._fields))

    @property
    def held_share(self) -> float:
        return 0.0 if self.follow or self.validation else self.holdout

    @property
    def shares_table(self) -> bool:
        """On Ray: its workers read the shards' memory. Without `trust_network` a job stays on one machine."""
        return self.mode == "sync" and not self.trust_network

    @property
    def header(self) -> Header | None:
        """For files that have none."""
        if self.columns is not None:
            return Header.of(self.columns)
        return (
            Header()
            if any(name and name.strip().isdecimal() for name in (*listed(self.label), self.user, self.item))
            else None
        )

    def log(self, say: Callable[[str], None] = print) -> Log:
        """Before there is a spec."""
        if self.data == STDIN:
            return Pipe(self.hints(), self.header)
        if is_topic(self.data):
            return Topic(self.data, self.hints(), self.header, say)
        return Log(self.data, self.hints(), partly=True, growing=self.follow, header=self.header)

    def check(self) -> None:
        towers = recipe_of(self.model).towers
        settings_of(self.settings)
        self.targets.check()
        recommends = self.model == RECOMMENDER
        kind, own_format = ("a recommender's", bundle.FORMAT) if recommends else ("a trained model's", FORMAT)
        faults = {
            "standard input can be read only once; add --follow": self.data == STDIN and not self.follow,
            "a Kafka topic has no end; add --follow": is_topic(self.data) and not self.follow,
            "--follow has one worker; it can have any number of --shards": self.follow and self.workers > 1,
            "--follow makes one endless pass, with no --validation or --epochs": self.follow
            and (self.validation or self.epochs),
            "--teacher is for rankers, and not for a model with two towers": towers and self.teacher,
            "--user and --item are for a model with two towers": not towers and (self.user or self.item),
            f"--target, --query and --negative-rate are for rankers, and not for {self.model}": towers
            and (self.target or self.query or self.negative_rate),
            "--items, --users, --value, --context and --afresh are for recommender": not recommends
            and (self.items or self.users or self.value or self.context or self.afresh),
            "a graph's weights are its edges' column weight; leave out --weight": self.weight
            and self.model in GRAPH_MODELS,
            f"{self.out} is a file; --out names a folder": self.out.is_file(),
            f"{self.out} has a {MANIFEST} that is not {kind}; choose another folder": (
                (self.out / MANIFEST).exists() and format_of(self.out) != own_format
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
        given = [name.strip().casefold() for name in (*listed(self.label), self.user, self.item) if name]
        return given or [*LABELS, *(USERS + ITEMS if recipe_of(self.model).towers else NUMERIC_LABELS)]

    def absolute(self) -> "Job":
        """For workers, which start in another folder."""
        file, _, name = self.model.rpartition(":")
        paths: dict[str, Any] = {key: value.absolute() for key, value in vars(self).items() if isinstance(value, Path)}
        return replace(self, model=f"{Path(file).absolute()}:{name}" if file.endswith(".py") else self.model, **paths)

    def placement(self) -> Placement:
        return Placement(self.workers, self.threads_each(self.workers), self.address, self.trust_network)

    def threads_each(self, workers: int) -> int:
        return self.threads or (1 if self.address else min(max(cores() // workers - 1, 1), 8))  # one is the reader's


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Start(NamedTuple):
    checkpoint: Checkpoint
    folder: Path | None  # where it is stored, unless training starts afresh


def resumed(job: Job, say: Callable[[str], None]) -> Start | None:
    """The checkpoint to go on from, placed in the log as that is now."""
    start = newest(job, say)
    if start is None or job.model in GRAPH_MODELS or job.data == STDIN:
        return start
    checkpoint, folder = start
    if not recipe_of(job.model).learner:
        refuse_other_rows(job.data, checkpoint)
        return start
    if checkpoint.version == 1:
        checkpoint = checkpoint.model_copy(
            update={"version": 2, "position": upgraded(job.data, checkpoint, job.follow, say)}
        )
    position, course = checkpoint.position if job.follow else position_in(job.data, checkpoint, say), checkpoint.course
    if position.parts != checkpoint.position.parts:
        position = with_cut(job.log(), position, checkpoint.position.cut, job.held_share)
    if position.first_epoch != checkpoint.position.first_epoch:  # new rows are added to the model that was exported
        if folder and course.best not in (None, folder.name):
            folder = folder.with_name(str(course.best))
            course = Checkpoint.load(folder).course
        course = course.model_copy(update={"epochs": position.epoch, "validation_loss": [], "best": None})
    return Start(checkpoint.model_copy(update={"position": position, "course": course}), folder)


def newest(job: Job, say: Callable[[str], None]) -> Start | None:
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
        changed += [name for name, value in settings.arguments.items() if before.arguments.get(name) != value]
        changed += [name for name in before.arguments if name not in settings.arguments]
        changed += ["model"] * (checkpoint.model != model_name(job.model))
        changed += ["spec"] * bool(job.spec and _completed(Spec.load(job.spec), job) != checkpoint.spec)
        changed += filter(None, [job.targets.unlike(checkpoint.spec)])
        changed += ["--holdout or --validation"] * (checkpoint.holdout != job.held_share and not job.follow)
        if changed:
            raise InputError(f"{folder} was trained with another {changed[0]}; to start afresh, choose another --out")
        if job.columns and job.model not in GRAPH_MODELS:
            header = Header.of(job.columns).without(_unscored(checkpoint.spec))
            checkpoint = checkpoint.model_copy(update={"spec": checkpoint.spec.model_copy(update={"header": header})})
        say(f"Going on from {folder}, after {checkpoint.course.rows:,} rows")
        return Start(
            checkpoint.model_copy(update={"settings": settings.model_dump(), "holdout": job.held_share}), folder
        )
    return None


def afresh(job: Job, log: Log) -> Start:
    """This reads the whole log: to find its rows, and to infer the spec from a sample of them all."""
    sample = Sample()
    given = Spec.load(job.spec) if job.spec else None
    blocks = filter(None, log.blocks())
    position = Position().over(
        log.parts(islice(blocks, 1 if job.follow else None) if given else map(sample.add, blocks))
    )
    if not position.rows:
        raise InputError(f"{job.data} has no rows")
    spec = _completed(given or _inferred(job, sample, log), job)
    if job.held_share:
        source = next(filter(None, log.blocks())).source
        position = _with_time(job, log, position, time_column(source, job.time, spec))
    settings = settings_for(job.model, None if job.follow else position.rows, job.settings, spec.labels)
    Table(**settings.table())  # a bad setting fails here, before any worker has started
    checkpoint = Checkpoint(
        model=model_name(job.model),
        settings=settings.model_dump(),
        spec=spec,
        findings=() if given else findings(sample, spec, [each.column for each in spec.labels]),
        holdout=job.held_share,
        position=Position() if job.follow else position,
    )
    return Start(checkpoint, None)


def _with_time(job: Job, log: Log, position: Position, cut: Cut | None) -> Position:
    """A column that only has a usual name may turn out to hold no times."""
    try:
        return with_cut(log, position, cut, job.held_share)
    except InputError:
        if job.time:
            raise
        return position


def model_name(model: str) -> str:
    """A user's own model is known by its class, wherever its file lies."""
    return model.rsplit(":", 1)[-1]


def _inferred(job: Job, sample: Sample, log: Log) -> Spec:
    source, pair = sample.source, None
    assert source is not None
    if recipe_of(job.model).towers:
        pair = column_named(source, job.user, USERS, "--user"), column_named(source, job.item, ITEMS, "--item")
    spec = spec_with_targets(sample, log, job.targets, pair)
    numbered = job.header and (names := Header().names_for(len(source.layout.names))) == tuple(source.layout.names)
    return spec.model_copy(update={"header": Header(names=names)}) if numbered and names else spec


def _completed(spec: Spec, job: Job) -> Spec:
    if recipe_of(job.model).towers:
        if set(spec.towers) != {"user", "item"}:
            raise InputError(f"{job.model} needs every feature to have a tower, and both a user and an item tower")
    elif spec.label is None:
        raise InputError(f"{job.spec} has no label, and {job.model} needs one")
    if job.spec and (flag := job.targets.unlike(spec)):
        raise InputError(f"{job.spec} sets the label; edit it there, and leave out {flag}")
    check_labels(job.model, spec.labels)
    if job.teacher:
        _check_teacher(job.teacher, spec)
    if header := (job.header if job.columns else spec.header or (job.header if job.spec else None)):
        spec = spec.model_copy(update={"header": header.without(_unscored(spec))})
    return recipe_of(job.model).adapted(spec, not job.spec)


def _unscored(spec: Spec) -> list[str]:
    """The columns that a file with no header may lack when it is scored. A ranking's has its queries."""
    return [each.column for each in (*spec.labels, spec.weight) if each]


def _check_teacher(teacher: Path, spec: Spec) -> None:
    taught = Bundle.load(teacher).spec.label
    if spec.more_labels or spec.query:
        raise InputError("--teacher is for one label, and not for ranking")
    if spec.label and (kind := taught.kind if taught else "classes") != spec.label.kind:
        raise InputError(f"the target of {teacher} is {kind}, and this one is {spec.label.kind}; they must be the same")
