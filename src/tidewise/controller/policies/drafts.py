"""A policy from a file, against the controller's newest: what it would change, and whose work that would undo."""

import hashlib
import socket
from pathlib import Path
from typing import Any, NamedTuple

from tidewise.controller.policies.file import Entry, digest

BY_HAND = "file"  # the source of every version that came from a file with no [based_on]


class Draft(NamedTuple):
    entry: Entry
    source: str
    checked: dict[str, Any]
    """The controller's answer to the check of it."""

    @property
    def title(self) -> str:
        return f"{self.entry.kind} {self.entry.name}"

    @property
    def raises_a_floor(self) -> bool:
        return any(
            each["field"] == "floor" and (each["after"] or 0) > (each["before"] or 0) for each in self.checked["diff"]
        )

    @property
    def changes_settings(self) -> bool:
        return bool(self.checked["policy"] != self.checked["newest"]["policy"])

    @property
    def overtaken(self) -> bool:
        """The newest version is one that the file's author may not have seen."""
        newest = self.checked["newest"]
        if not self.checked["changes"] or not newest["version"]:
            return False
        if self.entry.based_on is None:
            return not (newest["policy"] is None or newest["source"] == BY_HAND or self.checked["own"])
        applied_before = self.checked["own"] and newest["source"] == self.source
        return not applied_before and self.entry.based_on != digest(newest["policy"], newest["toml"])

    @property
    def edited(self) -> bool:
        """Since it was shown."""
        return self.entry.based_on != digest(self.entry.policy.plain(), self.entry.toml)

    @property
    def newest(self) -> str:
        return f"version {self.checked['version']}, by {self.checked['newest']['author']}"


def source_of(file: Path, entry: Entry) -> str:
    """What marks the versions that a file made, so that it can be edited and applied again."""
    if entry.based_on is None:
        return BY_HAND
    place = socket.gethostname(), str(file.resolve()), entry.based_on
    return f"shown {hashlib.sha256(ascii(place).encode()).hexdigest()[:16]}"
