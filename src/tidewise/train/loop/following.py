"""Learning for ever from a log that grows, and exporting what changed."""

import math
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tidewise.contracts.model import Bundle
from tidewise.contracts.stores import mirror
from tidewise.data.stream.log import Log
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import EmbeddingStore
from tidewise.train.export.bundle import bundle_of, outgrown
from tidewise.train.job import Job
from tidewise.train.loop.rounds import Follower
from tidewise.train.loop.trainer import Trainer

POLL_S = 0.25
IDLE_EXPORT_S = 1.0  # once the log is caught up with, export without waiting for the full interval
SAVE_SHARE = 0.1  # of the time, at most, goes to checkpoints, which unlike exports hold the whole table


def follow(job: Job, trainer: Trainer, log: Log, store: EmbeddingStore, group: Group) -> None:
    """Until the group is asked to stop, or standard input ends. What was learned before a bad row is kept."""
    bundle, exported_rows = None, 0
    trainer.course.best = None
    exported_s = next_save_s = -math.inf
    follower = Follower(job, trainer, log, group)
    while not (follower.ended or group.stopping.is_set()):
        rows = trainer.course.rows
        follower.learn()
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
    if follower.fault:
        raise follower.fault


def _export(out: Path, trainer: Trainer, store: EmbeddingStore, earlier: Bundle | None, group: Group) -> Bundle:
    earlier = None if earlier is None or outgrown(out, earlier) else earlier
    with TemporaryDirectory(dir=out, prefix=".changes") as changes:
        store._save_changes(Path(changes), everything=earlier is None)
        bundle = bundle_of(out, trainer.checkpoint(), trainer.learner.graph(), Path(changes), earlier)
    bundle.publish(out)
    mirror.push(out)
    group.note(f"Exported {'an increment' if earlier else 'the whole model'} after {bundle.rows_learned:,} rows")
    return bundle
