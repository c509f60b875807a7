"""Gathering what one generation has left, so that the next goes on from it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array, read_arrays
from tidewise.contracts.checkpoint import DENSE, FOLDER, MANIFEST, Checkpoint, checkpoints
from tidewise.contracts.stores import mirror
from tidewise.train.job import Start
from tidewise.train.loop.trainer import Point


class Handover(NamedTuple):
    point: Point
    state: Mapping[str, Array] | None

    @property
    def steps(self) -> int:
        return self.point.checkpoint.course.steps


def common_point(points: Sequence[Sequence[Point]], applied: Sequence[int] | None) -> tuple[int, Point] | None:
    """Which worker's point to go on from, given each one's, and the steps in each shard if the mode is synchronous.

    A step that some shard or worker lacks is taken again. Those that have it already ignore it, so it counts once.
    """
    now = [own[0].checkpoint.course.steps for own in points]
    steps = max(now, default=0) if applied is None else min([*now, *applied], default=0)
    found = [(at, point) for at, own in enumerate(points) for point in own if point.checkpoint.course.steps == steps]

    def newness(each: tuple[int, Point]) -> tuple[int, str, bool]:
        return each[1].checkpoint.course.epochs, str(each[1].saved or ""), not each[1].ahead

    return max(found, key=newness, default=None)


class Saves:
    """The checkpoints that this run may go back to: the one that it started from, and its own."""

    def __init__(self, out: Path, start: Start) -> None:
        self._out, self._start, self._others = out, start, set(checkpoints(out)) - {start.folder}
        self._used = False  # the first was verified as the command started

    def newest(self, say: Callable[[str], None]) -> Handover:
        mirror.pull(self._out / FOLDER)
        for folder in reversed([each for each in checkpoints(self._out) if each not in self._others]):
            try:
                checkpoint = Checkpoint.load(folder, verify=self._used)
            except InputError as error:
                say(f"Skipping a checkpoint: {error}")
                continue
            self._used, checkpoint = True, self._start.checkpoint if folder == self._start.folder else checkpoint
            return Handover(Point(checkpoint, folder), read_arrays(folder / DENSE, mapped=False))
        self._used = True
        if self._start.folder:
            raise ChildProcessError(f"the job has lost its state, and no checkpoint in {self._out} is whole")
        return Handover(Point(self._start.checkpoint, None), None)


def steps_in(folder: Path | None, verify: bool) -> int | None:
    """None if it is gone or damaged."""
    if folder:
        mirror.pull(folder if verify else folder / MANIFEST)
    try:
        return Checkpoint.load(folder, verify).course.steps if folder else 0
    except InputError:
        return None
