"""What may be shown of a job's command to others than its owner, since any argument may be a secret."""

from collections.abc import Sequence
from pathlib import Path

SCRIPTS = (".py", ".sh")
SUBCOMMANDS = ("federate", "images", "predict", "train", "tune")


def public_name(command: Sequence[str]) -> str:
    """The program; for an interpreter, its script or module; and for Tidewise, its subcommand."""
    words, rest = [Path(command[0]).name], [*command[1:], "", ""]
    if words[0].startswith("python") and rest[0] == "-m":
        words, rest = [*words, rest[1]], rest[2:]
    elif words[0].startswith(("python", "bash", "sh")) and rest[0].endswith(SCRIPTS) and not rest[0].startswith("-"):
        words.append(Path(rest[0]).name)
    if words[-1] == "tidewise" and rest[0] in SUBCOMMANDS:
        words.append(rest[0])
    return " ".join(words)[:200]
