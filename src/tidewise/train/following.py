"""Learning for ever from a log that grows, and exporting what changed."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from tidewise._errors import InputError
from tidewise.contracts.model import Bundle
from tidewise.tables.log import Log, Pipe
from tidewise.train.export import bundle_of, outgrown
from tidewise.train.group import Group
from tidewise.train.job import Job
from tidewise.train.loader import Step
from tidewise.train.store import EmbeddingStore
from tidewise.train.trainer import Trainer

POLL_S = 0.25
IDLE_EXPORT_S = 1.0  # once the log is caught up with, export without waiting for the full interval
SAVE_SHARE = 0.1  # of the time, at most, goes to checkpoints, which unlike exports hold the whole table


def follow(job: Job, trainer: Trainer, log: Log, store: EmbeddingStore, group: Group) -> None:
    """Until the group is asked to stop, or standard input ends. What was learned before a bad row is kept."""
    bundle, exported_rows = None, 0
    trainer.course.best = None
    if isinstance(log, Pipe):
        trainer.position = trainer.position.model_copy(update={"marks": {}, "block": None, "taken": 0})
    exported_s = next_save_s = -math.inf
    faults: list[InputError] = []
    while not (faults or group.stopping.is_set() or (isinstance(log, Pipe) and log.ended)):
        rows = trainer.course.rows
        trainer.learn(_for(job.every_s, trainer.loader.steps(log, trainer.position), faults))
        idle, now_s = trainer.course.rows == rows, time.monotonic()
        if trainer.course.rows > exported_rows and now_s - exported_s >= (IDLE_EXPORT_S if idle else job.every_s):
            if now_s >= next_save_s:
                trainer.save()
                next_save_s = now_s + (time.monotonic() - now_s) / SAVE_SHARE
            bundle, exported_rows = _export(job.out, trainer, store, bundle, group), trainer.course.rows
            exported_s = time.monotonic()
        if idle:
            group.stopping.wait(POLL_S)
    if trainer.course.rows:
        trainer.save()
    if trainer.course.rows > exported_rows:
        _export(job.out, trainer, store, bundle, group)
    if faults:
        raise faults[0]


def _for(seconds: float, steps: Iterator[Step], faults: list[InputError]) -> Iterator[Step]:
    """Steps until the end of the first block that ends after so long, or until a fault, which is put aside."""
    end_s = time.monotonic() + seconds
    try:
        for step in steps:
            yield step
            if step.position.block is None and time.monotonic() > end_s:
                return
    except InputError as error:
        faults.append(error)


def _export(out: Path, trainer: Trainer, store: EmbeddingStore, earlier: Bundle | None, group: Group) -> Bundle:
    earlier = None if earlier is None or outgrown(out, earlier) else earlier
    with TemporaryDirectory(dir=out, prefix=".changes") as changes:
        store._save_changes(Path(changes), everything=earlier is None)
        bundle = bundle_of(out, trainer.checkpoint(), trainer.learner.graph(), Path(changes), earlier)
    bundle.publish(out)
    group.note(f"Exported {'an increment' if earlier else 'the whole model'} after {bundle.rows_learned:,} rows")
    return bundle
