"""The `tidewise` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from tidewise._errors import InputError

COMMANDS = (
    "demo",
    "curves",
    "plan",
    "replay",
    "simulate",
    "controller",
    "policy",
    "train",
    "predict",
    "serve",
    "harvest",
    "fleet",
)

app = typer.Typer(
    help="Spend each CPU-millisecond where it earns most.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    if find_spec(f"tidewise.cli.{name}"):
        command = getattr(import_module(f"tidewise.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)


def main() -> None:
    try:
        app(prog_name="tidewise")
    except (InputError, OSError) as error:
        print(f"tidewise: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
