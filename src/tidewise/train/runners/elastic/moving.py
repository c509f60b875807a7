"""Moving a shard: its table is copied while it serves, and then, in a pause, the rows that have been used since."""

import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from tidewise.train.runners.elastic.tasks import LostError, Task


class Move:
    """A table that evicts is not copied `ahead`, since the copy would keep what it has dropped."""

    def __init__(self, source: Task, target: Task, folder: Path, ahead: bool) -> None:
        self.source, self.target, self._since = source, target, 0
        self._file = folder / f"{secrets.token_hex(8)}.safetensors"
        self._first = self.copy() if ahead else iter(())
        self._waiting = next(self._first, None)

    def advance(self) -> bool:
        """Whether only the pause's part is left."""
        with suppress(LostError):
            if self._waiting and self._waiting[1].done():
                self._waiting = next(self._first, None)
        return self._waiting is None and not (self.source.dead or self.target.dead)

    def copy(self) -> Iterator[tuple[Task, Future[Any]]]:
        """What the target lacks. The caller waits for each answer."""
        yield self.source, (written := self.source.ask("copy_out", self._file, self._since))
        since = self.source.result(written)
        yield self.target, (read := self.target.ask("copy_in", self._file))
        self.target.result(read)
        self._since = since
