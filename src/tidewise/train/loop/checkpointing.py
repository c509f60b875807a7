"""Writing a training's checkpoints, from any number of workers."""

import time
from collections.abc import Callable
from pathlib import Path

from tidewise.contracts import checkpoint as stored
from tidewise.contracts.checkpoint import Checkpoint
from tidewise.contracts.stores import mirror
from tidewise.train.distributed.group import Group
from tidewise.train.job import Job


class Checkpointer:
    """Every worker has one, and makes the same calls. The last two checkpoints and the best one are kept."""

    def __init__(self, job: Job, group: Group, last: Path | None) -> None:
        self._job, self._group, self.last = job, group, last
        self.saved_s = time.monotonic()

    @property
    def due(self) -> bool:
        """By this worker's clock, so the workers must agree on it before they save."""
        every_s = self._job.every_s if self._group.every_s is None else self._group.every_s
        return time.monotonic() - self.saved_s > every_s

    def save(self, checkpoint: Checkpoint, write: Callable[[Path], None], best: bool = False) -> None:
        """The first worker has `write` fill a draft folder. Once that is on disk, a `best` one's course names it."""
        group, out, course, number = self._group, self._job.out, checkpoint.course, 0
        group.barrier()
        if group.rank == 0:
            mirror.pull(out / stored.FOLDER)  # the last one may be another machine's
            folder, draft = stored.next_folder(out), stored.new_draft(out, group.generation)
            saved = course.model_copy(update={"best": folder.name}) if best else course
            write(draft)
            with mirror.pushing(out / stored.FOLDER):
                checkpoint.model_copy(update={"course": saved}).commit(draft, folder)
                stored.prune(out, {folder.name, (self.last or folder).name, saved.best})
            number = int(folder.name)
        self.last, self.saved_s = stored.numbered(out, int(group.sum(number)[0])), time.monotonic()
        course.best = self.last.name if best else course.best
