"""A log on standard input."""

import os
import select
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tidewise.contracts.position import Mark
from tidewise.contracts.spec import Header
from tidewise.data.files.formats import layout_of
from tidewise.data.files.layout import HEAD_LINES, MAX_LINE
from tidewise.data.stream.blocks import Block, Source, TextBlock
from tidewise.data.stream.cutting import READ_BYTES, Cutter
from tidewise.data.stream.log import BLOCK_ROWS, STDIN, Log

PIPE_WAIT_S = 0.5


class Pipe(Log):
    """Standard input. It cannot go back, so it holds on to its blocks until they are taken."""

    def __init__(self, columns: Sequence[str], header: Header | None = None) -> None:
        super().__init__(STDIN, columns, partly=True, growing=True, header=header)
        self._held: list[TextBlock] = []
        self._cutter: Cutter | None = None

    @property
    def ended(self) -> bool:
        return self.closed and not self._held

    def blocks(self) -> Iterator[Block]:
        """All that has come and was not taken."""
        self._receive()
        yield from self._held

    def take(self) -> Iterator[Block]:
        if not self._held:
            self._receive()
        while self._held:
            yield self._held.pop(0)

    def name_of(self, file: Path) -> str:
        return str(STDIN)

    def _receive(self) -> None:
        cutter = self._cutter = self._cutter or self._open()
        if cutter.ended:
            return
        end_s = time.monotonic() + PIPE_WAIT_S

        def fill(room: memoryview) -> int | None:
            left_s = end_s - time.monotonic()
            ready = left_s > 0 and select.select([sys.stdin], [], [], left_s)[0]
            return os.readv(sys.stdin.fileno(), [room]) if ready else None

        if self._held and len(self._held[-1]) < BLOCK_ROWS:  # one sample, however slowly its rows came
            cutter.put_back(self._held.pop())
        self._held.append(cutter.next(fill, BLOCK_ROWS, whole=True))
        self.closed = cutter.ended
        if self.partly:
            self._held[-1].find_columns()

    def _open(self) -> Cutter:
        head, name = b"", Path("standard input")
        while head.count(b"\n") < 2 and len(head) < MAX_LINE and (more := os.read(sys.stdin.fileno(), READ_BYTES)):
            head += more
        lines = head.decode("utf-8-sig", "replace").splitlines(keepends=True)
        whole = lines[:-1] if head.count(b"\n") > 1 and not head.endswith(b"\n") else lines
        return Cutter(Source(name, layout_of(name, self.columns, whole[:HEAD_LINES], self.header)), Mark(), head)
