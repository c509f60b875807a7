"""Looking at the command line without running it."""

from typer.main import get_command

from tidewise.cli import app

ROOT = get_command(app)


def leaves(command=ROOT, path=()):
    if not hasattr(command, "commands"):
        yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from leaves(each, (*path, name))


def parse(arguments):
    """The values that a command would get. Raises for an unknown command or flag, or a missing argument."""
    ((path, command),) = [(path, each) for path, each in leaves() if tuple(arguments[: len(path)]) == path]
    return command.make_context(path[-1], list(arguments[len(path) :])).params
