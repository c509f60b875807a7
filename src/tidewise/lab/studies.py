"""Running a study's trials, in this process and in fleet jobs beside it."""

from collections.abc import Callable
from contextlib import closing
from threading import Event

from tidewise._errors import InputError
from tidewise.contracts.job import Request
from tidewise.control.fleet.lifecycle import ended
from tidewise.lab.tuning_report import trial_line
from tidewise.train.distributed.group import Group
from tidewise.train.tuning.search import Search

POLL_S = 0.5
SHOWN_BYTES = 1000  # of a failed job's output


def run_study(
    search: Search, trials: int, launcher: Group, say: Callable[[str], None], parallel: int, command: tuple[str, ...]
) -> None:
    """`say` gets a line for each trial. Each `parallel` job runs `command`, which takes trials until none is left."""
    told = {each.number for each in search.finished()}

    def tell_news(*_: object) -> None:
        for each in search.finished():
            if each.number not in told:
                told.add(each.number)
                say(trial_line(each))

    if parallel > 1:
        request = Request(command=command, name="tune", cores=search.job.threads or 1)
        _in_jobs(request, min(parallel, trials - len(told)), launcher.stopping, tell_news)
    search.run(trials, launcher, tell_news)


def _in_jobs(request: Request, count: int, stopping: Event, on_poll: Callable[[], None]) -> None:
    from tidewise.fleet.client import Fleet

    numbers = list[int]()
    with closing(Fleet()) as fleet:
        try:
            numbers.extend(fleet.submit(request) for _ in range(count))
            while not all(ended(fleet.job(number).state) for number in numbers):
                if stopping.wait(POLL_S):
                    raise InterruptedError("stopped; the same command goes on with the study")
                on_poll()
        finally:
            for number in [number for number in numbers if not ended(fleet.job(number).state)]:
                fleet.cancel(number)
            for number in numbers:
                fleet.wait(number)
        on_poll()
        for number in numbers:
            if status := fleet.job(number).status:
                output = b"".join(piece for _, piece in fleet.output(number))[-SHOWN_BYTES:].decode(errors="replace")
                why = f"fleet job {number} failed: {output.strip().rpartition(chr(10))[2]!r}"
                raise InputError(why) if status == 2 else ChildProcessError(why)
