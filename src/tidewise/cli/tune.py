import json
import os
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import Annotated, Any

from typer import Argument, Option

from tidewise._errors import InputError
from tidewise.cli.terminal import needing, notes, printable, say
from tidewise.cli.train import setting, stopped_by_signals, write_report

IN_A_JOB = "_TIDEWISE_TUNING"
POLL_S = 0.5
SHOWN_BYTES = 1000  # of a failed job's output


def tune(
    model: Annotated[str, Argument(help="Any that tidewise train takes, except pagerank.")],
    data: Annotated[Path, Argument(help="As for tidewise train.")],
    out: Annotated[Path, Option(help="The folder for the study and its best model. A study that is there goes on.")],
    trials: Annotated[int, Option(help="In all, with those of earlier runs.", min=1, max=10_000)] = 30,
    vary: Annotated[list[str] | None, Option(help="NAME=LOW..HIGH or NAME=A/B/C, to search. May be repeated.")] = None,
    settings: Annotated[list[str] | None, Option("--set", help="NAME=VALUE, not to search. May be repeated.")] = None,
    frontier: Annotated[
        bool, Option("--frontier", help="Trade accuracy against serving cost, as a knob's tiers.")
    ] = False,
    parallel: Annotated[int, Option(help="Run so many trials at once, in fleet jobs.", min=1, max=256)] = 1,
    label: Annotated[str | None, Option(help="The column to predict, unless it is label, click or y.")] = None,
    positive: Annotated[str | None, Option(help="The label to score, unless it is the one that sorts last.")] = None,
    user: Annotated[str | None, Option(help="dssm and graphs: the column of users, queries or baskets.")] = None,
    item: Annotated[str | None, Option(help="dssm and graphs: the column of items.")] = None,
    nodes: Annotated[Path | None, Option(help="Graphs: the nodes, with their features and labels.")] = None,
    spec: Annotated[Path | None, Option(help="The features: an edited copy of a model's spec.json.")] = None,
    validation: Annotated[Path | None, Option(help="Rows to judge by, in place of held-out ones.")] = None,
    holdout: Annotated[float, Option(help="The share of rows held out.", min=0, max=0.5)] = 0.1,
    epochs: Annotated[int | None, Option(help="At most so many passes in a trial.", min=1)] = None,
    threads: Annotated[int | None, Option(help="For each trial.", min=1, max=1024)] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Search for a model's best settings, or for its best at each cost to serve."""
    worker = IN_A_JOB in os.environ
    with needing("train"):
        from tidewise.contracts.assignment import FOLDER_VARIABLE
        from tidewise.contracts.model import CURVES
        from tidewise.contracts.output import Output
        from tidewise.lab import tuning_report as report
        from tidewise.train.distributed.group import Group
        from tidewise.train.job import Job
        from tidewise.train.tuning.search import Search
        from tidewise.train.tuning.tiers import publish

        os.environ.pop(FOLDER_VARIABLE, None)  # to a fleet this is one plain job, and no trial speaks for it
        columns: dict[str, Any] = {"label": label, "positive": positive, "user": user, "item": item, "nodes": nodes}
        job = Job(
            model,
            data,
            out,
            **columns,
            spec=spec,
            validation=validation,
            holdout=holdout,
            epochs=epochs,
            settings=dict(map(setting, settings or ())),
            threads=threads or (1 if parallel > 1 else None),
        )
        search, launcher = Search(job, dict(map(_range, vary or ())), frontier), Group()
        told = {each.number for each in search.finished()}

        def tell_news(*_: object) -> None:
            for each in search.finished():
                if each.number not in told:
                    told.add(each.number)
                    notes.print(printable(report.trial_line(each)))

        with stopped_by_signals(launcher.stopping):
            if parallel > 1 and not worker:
                _in_jobs(min(parallel, trials - len(told)), job.threads or 1, launcher.stopping, tell_news)
            search.run(trials, launcher, tell_news)
    if worker:
        return
    tiers = publish(search)
    page = write_report(out, lambda draft: report.write_tuning_report(draft, search, tiers))
    if as_json:
        print(json.dumps(report.summary(search, tiers)))
        return
    for each in tiers:
        say(("Tier: " if frontier else "Best: ") + report.trial_line(each))
    say(f"Report: {page}")
    if frontier:
        names = [search.folder(each.number).name for each in tiers]
        say(f'Knob: agent.knob("model", {json.dumps(names)}, curves={json.dumps(str(Output(out).place_for(CURVES)))})')
    say(f"Next: tidewise predict {out} DATA --out scores.csv, or tidewise serve {out}")


def _range(text: str) -> tuple[str, str]:
    name, equals, values = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--vary is {text!r}; expected NAME=LOW..HIGH or NAME=A/B/C, such as lr=0.01..0.3")
    return name, values


def _in_jobs(count: int, cores: int, stopping: Event, on_poll: Callable[[], None]) -> None:
    """Each job is this command again, and takes trials from the study until none is left."""
    with needing("fleet"):
        from tidewise.contracts.job import Request
        from tidewise.control.fleet.lifecycle import ended
        from tidewise.fleet.client import Fleet

    command, numbers = ("env", f"{IN_A_JOB}=1", sys.executable, "-m", "tidewise", *sys.argv[1:]), list[int]()
    with closing(Fleet()) as fleet:
        try:
            numbers.extend(fleet.submit(Request(command=command, name="tune", cores=cores)) for _ in range(count))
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
                why = f"fleet job {number} failed: {printable(output.strip().rpartition(chr(10))[2])}"
                raise InputError(why) if status == 2 else ChildProcessError(why)
