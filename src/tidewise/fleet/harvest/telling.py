"""Telling others how the job fares: the scheduler by a file, and the controller's panel by bulletins."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tidewise.contracts.commands import public_name
from tidewise.control.yielding import Stance, Yielding
from tidewise.fleet import files
from tidewise.fleet.harvest.market import Market
from tidewise.fleet.harvest.process_tree import ProcessTree

EVERY_S = 1.0
CALM_S = 2.0  # a shorter break does not end a pause, or a job that is starved in spells would never be moved


class Teller:
    def __init__(
        self, command: Sequence[str], law: Yielding, market: Market | None, note: Callable[[str], None]
    ) -> None:
        self._law, self._market = law, market
        self._command = public_name(command)
        stances = os.environ.pop(files.STANCES_VARIABLE, None)
        self._file = Path(stances, f"{os.getpid()}.json") if stances else None
        self._poster = None
        if not stances and os.environ.get("TIDEWISE_CONTROLLER"):  # a fleet's jobs are in its own bulletins
            from tidewise.fleet.posting import Poster

            self._poster = Poster.from_environment(note)
        self._told, self._told_s, self._cpu_s = Stance.RUN, time.monotonic(), 0.0
        self._since_s = self._paused_s = 0.0

    def tell(self, job: ProcessTree, status: int | None = None) -> None:
        """Call it at every tick, and with the status at the end."""
        stance, clock_s, now_s = self._law.stance, time.monotonic(), time.time()
        if stance >= Stance.PAUSE:
            self._since_s, self._paused_s = now_s if now_s - self._paused_s > CALM_S else self._since_s, now_s
        due = clock_s - self._told_s >= EVERY_S or status is not None
        if self._file and (due or stance != self._told):
            with suppress(OSError):
                self._file.parent.mkdir(exist_ok=True)
                files.write(
                    self._file, durable=False, stance=stance, reason=self._law.reason, since_s=self._since_s, at_s=now_s
                )
        if self._poster and due:
            self._post(max(job.cpu_s(), self._cpu_s), max(clock_s - self._told_s, 1e-3), status)
        self._told, self._told_s = stance, clock_s if due else self._told_s

    def _post(self, cpu_s: float, elapsed_s: float, status: int | None) -> None:
        from tidewise.contracts.bulletin import Bulletin, HarvestView

        cores, self._cpu_s = (cpu_s - self._cpu_s) / elapsed_s, cpu_s
        view = HarvestView(
            command=self._command.encode(errors="replace").decode(),
            module=self._market.module if self._market else None,
            stance=self._law.stance.name.lower(),  # type: ignore[arg-type]
            reason=self._law.reason,
            cores=cores,
            cpu_s=cpu_s,
            status=status,
        )
        if self._poster:
            bulletin = Bulletin(source=f"{socket.gethostname()}:{os.getpid()}", harvest=view)
            self._poster.post(bulletin) if status is None else self._poster.send(bulletin)
