import signal
import time
from pathlib import Path
from typing import Annotated

from rich.progress import Progress
from typer import Option

from tidewise.cli.terminal import needing, notes, progress, say, show

REDRAW_S = 0.2


def demo(
    out: Annotated[Path, Option(help="Where the models are kept and the report is written.")] = Path("tidewise-demo"),
    log: Annotated[
        Path | None, Option("--data", help="Your own log, in place of the demo's: columns user, item, time and value.")
    ] = None,
) -> None:
    """Train a recommender on real purchases, and ride a 10x surge with it."""
    with needing("demo"):
        from tidewise.contracts.bundle import Manifest
        from tidewise.demo import journey, story, surge
        from tidewise.lab.run import Run
        from tidewise.lab.schedule import from_steps

        if log:
            from tidewise.demo.own import prepared

            data = out = prepared(log, out)
        else:
            data = journey.data_folder()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that no service is left behind
    bundle, report = out / "bundle", out / "report.html"
    with progress() as bar:
        status = Status(bar)
        if bundle.exists():
            notes.print(f"Using the models in {bundle}; delete it to train again")
        else:
            status("Reading the purchases", 0)
            with needing("demo"):
                from tidewise.train.ranking import train_bundle
            train_bundle(*journey.earlier_weeks(data), bundle, status)

        status("Measuring this machine", 0)
        rivals = surge.rivals(Manifest.load(bundle))
        baskets = journey.later_baskets(data)
        steps = surge.calibrate(bundle, baskets)
        planned_s = from_steps(steps)
        notes.print(f"Calm is {steps[0][0]:g} requests a second, and the surge {steps[1][0]:g}")
        outcomes = []
        for tiers in (None, *rivals):
            stage = f"Replaying against {surge.name_of(tiers)}"
            status(stage, 0)

            def advance(run: Run, sent: int, stage: str = stage) -> None:
                status(stage, planned_s[sent] / planned_s[-1], surge.latest(run, sent))

            outcomes.append(surge.ride(bundle, tiers, baskets, planned_s, advance))
    story.write_story(report, steps, outcomes, log.name if log else journey.CREDIT)
    show(story.closing_table(outcomes))
    say(story.verdict(outcomes))
    say(f"Report: {report}")


class Status:
    """A line for each stage, and under it a live bar where there is a terminal."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("", total=1)
        self._stage, self._drawn_s = "", 0.0

    def __call__(self, stage: str, done: float, detail: str = "") -> None:
        if stage != self._stage:
            notes.print(stage)
        elif time.monotonic() - self._drawn_s < REDRAW_S:
            return
        self._stage, self._drawn_s = stage, time.monotonic()
        self._bar.update(self._task, completed=done, description=detail, refresh=True)
