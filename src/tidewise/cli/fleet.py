from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from tidewise._errors import InputError
from tidewise.cli.terminal import needing, notes, printable, progress, say, show

if TYPE_CHECKING:
    from tidewise.fleet.client import Fleet

fleet = Typer(help="Run batch jobs on spare capacity. Its folder is TIDEWISE_FLEET, if set.", no_args_is_help=True)

SIZE, WHERE, WHEN = "Size", "Where", "When"
UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
SPAN = r"(\d+(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?) ?"
FLAGS = {"takes_s": "takes", "within_s": "within", "tags": "tag"}
LISTED = 20  # of the jobs that have ended

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **more)


@fleet.command(context_settings={"allow_interspersed_args": False})
def submit(
    command: Annotated[list[str], Argument(help="After --, the command to run and its arguments.")],
    name: Annotated[str, Option(help="To list it by, in place of its command.")] = "",
    wait: Annotated[bool, Option("--wait", help="Show its output, and exit with its status.")] = False,
    resumes: Annotated[bool, Option("--resumes", help="It goes on from its own checkpoint, so it may move.")] = False,
    cores: Annotated[float, _option(SIZE, "For the command, or for each worker.")] = 1,
    gpus: Annotated[int, _option(SIZE, "Likewise.")] = 0,
    memory_mb: Annotated[int, _option(SIZE, "Likewise.")] = 0,
    workers: Annotated[int | None, _option(SIZE, "For tidewise train on Ray: at most so many.")] = None,
    shards: Annotated[int, _option(SIZE, "With --workers: processes that hold the table.")] = 1,
    cluster: Annotated[str | None, _option(WHERE, "The virtual cluster, if there are several.")] = None,
    tags: Annotated[list[str] | None, _option(WHERE, "Such as hardware=gpu. May be repeated.", "--tag")] = None,
    data_region: Annotated[str, _option(WHERE, "The region that it reads from, and so prefers.")] = "",
    priority: Annotated[int, _option(WHEN, "A job evicts those of lower priority if it must.")] = 0,
    within: Annotated[str | None, _option(WHEN, "Its deadline from now, such as 6h.")] = None,
    takes: Annotated[str | None, _option(WHEN, "How long it runs undisturbed, such as 3h30m.")] = None,
    green: Annotated[bool, _option(WHEN, "Use its slack to wait for cleaner hours.", "--green")] = False,
) -> None:
    """Queue a command, to run in this folder with this environment, and print the job's number."""
    with _opened() as opened:
        from pydantic import ValidationError

        from tidewise.contracts.job import Request

        try:
            request = Request(
                command=tuple(command),
                name=name,
                cluster=cluster,
                cores=cores,
                gpus=gpus,
                memory_mb=memory_mb,
                workers=workers,
                shards=shards,
                priority=priority,
                tags=dict(map(_tag, tags or ())),
                data_region=data_region,
                takes_s=_seconds("--takes", takes),
                within_s=_seconds("--within", within),
                resumes=resumes,
                green=green,
            )
        except ValidationError as error:
            raise InputError(_flagged(error.errors())) from error
        number = opened.submit(request)
        if not wait:
            print(number, flush=True)
            notes.print(f"Next: tidewise fleet status {number}, or tidewise fleet logs {number} --follow")
            return
        notes.print(f"Job {number}")
        try:
            _copy_output(opened, number, True)
        except KeyboardInterrupt:
            opened.cancel(number)
            opened.wait(number)
            raise
        if (job := opened.job(number)).state != "done":
            notes.print(printable(f"Job {number} {job.state}" + f": {job.reason}" * bool(job.reason)))
            raise Exit(job.status or 1)


@fleet.command()
def status(
    job: Annotated[int | None, Argument(help="Show this job's account.")] = None, as_json: AsJson = False
) -> None:
    """List the pools and the jobs, or show one job."""
    with _opened() as opened:
        from tidewise.lab.fleet import status as grids

        if job is not None:
            one = opened.job(job)
            return print(one.model_dump_json()) if as_json else show(grids.account_grid(one))
        jobs, view = opened.jobs(LISTED), opened.view()
    if as_json:
        pools = [pool.model_dump() for pool in view.pools] if view else []
        return print(json.dumps({"jobs": [each.model_dump() for each in jobs], "pools": pools}))
    if view:
        show(grids.pool_grid(view))
    if jobs:
        show(grids.job_grid(jobs))
    else:
        say("No jobs yet. Try: tidewise fleet submit -- echo hello")
    for trouble in view.troubles if view else ():
        notes.print(printable(trouble))
    return None


@fleet.command()
def logs(job: int, follow: Annotated[bool, Option("--follow", "-f", help="Until the job ends.")] = False) -> None:
    """Print what a job has written."""
    with _opened() as opened:
        _copy_output(opened, job, follow)


@fleet.command()
def cancel(jobs: list[int]) -> None:
    """End jobs, by SIGTERM and after their grace by SIGKILL, and wait until they have gone."""
    with _opened() as opened:
        for number in [opened.job(number).id for number in jobs]:
            opened.cancel(number)
        for number in jobs:
            say(f"Job {number}: {opened.wait(number).state}")


@fleet.command()
def notice(
    node: Annotated[str | None, Argument(help="Else every node on this machine.")] = None,
    seconds: Annotated[int, Option(min=0, max=30 * 86_400, help="Until it goes.")] = 30,
) -> None:
    """Say that a node is about to go, so that its jobs move now. For a shutdown hook."""
    with _opened() as opened:
        say(f"Under notice: {', '.join(opened.give_notice(node, seconds))}")


@fleet.command()
def schedule() -> None:
    """Keep the scheduler running, so that it learns from idle hours too. Else it runs only while there are jobs."""
    with _opened() as opened:
        from tidewise.fleet import daemon

        daemon.schedule(opened.folder, forever=True)


@fleet.command()
def join(
    address: Annotated[str, Argument(help="The Ray head, as HOST:PORT.")],
    pool: Annotated[str, Option(help="One of those in the scheduler's fleet.toml.")],
    name: Annotated[str | None, Option(help="The node's.", show_default="the machine's")] = None,
    cores: Annotated[int | None, Option(min=1, show_default="all")] = None,
    gpus: Annotated[int | None, Option(min=0, show_default="all")] = None,
    protect: Annotated[str | None, Option(help="In an idle pool: the service's PID, or a file with it.")] = None,
    agent: Annotated[str | None, Option(help="As for harvest.")] = None,
    bid: Annotated[float | None, Option(help="As for harvest.")] = None,
    grace: Annotated[int, Option(min=0, help="After SIGTERM, wait this many seconds for jobs to leave.")] = 25,
    poll: Annotated[str | None, Option(help="Ask this cloud's metadata service for notices: aws, gcp, azure.")] = None,
    trust_network: Annotated[
        bool, Option("--trust-network", help="Your own network or mesh guards Ray, so it needs no TLS.")
    ] = False,
) -> None:
    """Lend this machine to a fleet, until SIGTERM or Ctrl-C gives notice."""
    _need_linux()
    with needing("fleet"):
        import socket
        from importlib.util import find_spec

        from pydantic import ValidationError

        from tidewise.contracts.job import WORD
        from tidewise.fleet import joining, metadata, settings

        if not find_spec("ray"):
            raise ModuleNotFoundError(name="ray")
    name = name or socket.gethostname().partition(".")[0]
    if not re.match(settings.ADDRESS, address):
        raise InputError(f"the address is {address!r}; expected the Ray head's HOST:PORT, such as 10.0.0.1:6379")
    for flag, word in (("--pool", pool), ("--name", name)):
        if not re.match(WORD, word):
            raise InputError(f"{flag} is {word!r}; expected up to 63 letters and digits, with . _ or - between them")
    if poll not in (None, *metadata.CLOUDS):
        raise InputError(f"--poll is {poll!r}; expected one of {', '.join(metadata.CLOUDS)}")
    try:
        service = protect and (int(protect) if protect.isdecimal() else str(Path(protect).absolute()))
        protection = settings.Protection(protect=service, agent=agent, bid=bid)
    except ValidationError as error:
        raise InputError(_flagged(error.errors())) from error
    node, sizes = settings.fleet_folder() / "nodes" / name, {"num-cpus": cores, "num-gpus": gpus}
    raise Exit(joining.join(address, node, pool, sizes, protection, grace, poll, notes.print, trust_network))


@fleet.command()
def simulate(
    traces: Annotated[Path | None, Argument(help="A folder of traces. What it lacks is made up.")] = None,
    cores: Annotated[int, Option(min=5_000, max=2_000_000, help="In all pools.")] = 25_000,
    jobs: Annotated[int, Option(min=1, max=100_000, help="Their sizes follow from --cores.")] = 500,
    days: Annotated[int, Option(min=3, max=90, help="Over which they arrive.")] = 7,
    spot: Annotated[float, Option(min=0, max=20, help="The preemptible pools' size, beside the mean demand.")] = 2.5,
    green: Annotated[bool, Option("--green", help="Jobs may wait for cleaner hours.")] = False,
    seed: Annotated[int, Option(min=0)] = 0,
    as_json: AsJson = False,
) -> None:
    """Run the scheduler's policy, and two published ones, over traces of spare capacity."""
    from dataclasses import asdict

    from tidewise.data.inputs.supply import Supply, read_supply
    from tidewise.lab.fleet import comparison, made_up
    from tidewise.lab.fleet.machines import Scene

    if math.isnan(spot):
        raise InputError("--spot is nan; expected a number from 0 to 20")
    supply, lacking = made_up.completed(read_supply(traces) if traces else Supply())
    with progress() as bar:
        task = bar.add_task("Simulating", total=len(comparison.POLICIES) * (days + 5))
        scene = Scene(cores, jobs, days, spot=spot, seed=seed)
        outcomes = comparison.compare(supply, scene, green, lambda: bar.update(task, advance=1, refresh=True))
    if as_json:
        policies = {name: asdict(outcome) for name, outcome in outcomes.items()}
        return print(json.dumps({"simulated": True, "made_up": lacking, "policies": policies}))
    say(comparison.summary(outcomes, lacking))
    return show(comparison.grid(outcomes))


def _need_linux() -> None:
    if sys.platform != "linux":
        raise InputError("the fleet runs jobs on Linux only")


@contextmanager
def _opened() -> Iterator[Fleet]:
    _need_linux()
    with needing("fleet"):
        from tidewise.fleet.client import Fleet
    with closing(Fleet()) as opened:
        yield opened


def _copy_output(opened: Fleet, number: int, follow: bool) -> None:
    last = 1
    for attempt, piece in opened.output(number, follow):
        if attempt != last:
            notes.print(f"Attempt {(last := attempt)}")
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()


def _seconds(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    spelled = text.strip().lower()
    parts = re.findall(SPAN, spelled)
    if not parts or re.sub(SPAN, "", spelled):
        raise InputError(f"{flag} is {text!r}; expected a length of time with its unit, such as 90s, 45m, 3h30m or 2d")
    return sum(float(amount) * UNITS_S[unit[0]] for amount, unit in parts)


def _tag(text: str) -> tuple[Any, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and value):
        raise InputError(f"--tag is {text!r}; expected KEY=VALUE, such as region=eu")
    return key.lower(), value


def _flagged(errors: list[Any]) -> str:
    """Pydantic's complaints, with flags for its fields."""
    from tidewise.contracts.policy import explain

    if not errors[0]["loc"]:
        return str(errors[0]["ctx"]["error"])
    flags = (FLAGS.get(error["loc"][0], error["loc"][0]).replace("_", "-") for error in errors)
    return explain([{**error, "loc": (f"--{flag}",)} for error, flag in zip(errors, flags, strict=True)])
