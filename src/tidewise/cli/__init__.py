"""The `tidewise` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from tidewise._errors import InputError
from tidewise.cli import controller, curves, demo, harvest, plan, policy, predict, replay, serve, simulate, train

LOADING_THRESHOLD = 100_000

app = typer.Typer(
    help="Spend each CPU-millisecond where it earns most.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo, curves.curves, plan.plan, replay.replay, simulate.simulate, controller.controller, train.train,
    predict.predict, serve.serve, harvest.harvest,
):  # fmt: skip
    app.command()(command)
app.add_typer(policy.policy, name="policy")
for name in ("fleet", "images", "tune", "graph", "federate", "capacity"):
    if find_spec(f"tidewise.cli.{name}"):
        found = getattr(import_module(f"tidewise.cli.{name}"), name)
        app.add_typer(found, name=name) if isinstance(found, typer.Typer) else app.command()(found)


def main() -> None:
    # Collecting garbage while large libraries load, and once more at the end, is a quarter of a short command's time.
    gc.set_threshold(LOADING_THRESHOLD)
    atexit.register(gc.freeze)
    try:
        app(prog_name="tidewise")
    except (InputError, OSError) as error:
        print(f"tidewise: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
