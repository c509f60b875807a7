"""A profile's measurements on disk, so that a run that was stopped goes on where it was. It holds no results."""

import hashlib
import inspect
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

VERSION = 1


class Journal:
    """It is named by all that it is given, so another function, request or grid starts afresh.

    A run that ends deletes it, since what the function calls may change unseen. A disk that cannot be written
    costs only the going on.
    """

    def __init__(self, *facts: object) -> None:
        key = hashlib.sha256(str(VERSION).encode())
        for fact in facts:
            key.update(repr(_described(fact)).encode(errors="replace"))
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self.path = Path(cache, "tidewise", "profiles", f"{key.hexdigest()[:32]}.jsonl")

    def read(self) -> Iterator[Any]:
        with suppress(OSError), self.path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # cut short by a kill
                    yield json.loads(line)

    def append(self, entry: object) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(entry))

    def delete(self) -> None:
        with suppress(OSError):
            self.path.unlink()


def _described(thing: Any) -> object:
    """In full, where `repr` would shorten it, and the same in every process as far as can be."""
    if isinstance(thing, dict):
        return [(name, _described(each)) for name, each in thing.items()]
    if isinstance(thing, list | tuple):
        return list(map(_described, thing))
    if hasattr(thing, "tobytes"):
        return hashlib.sha256(thing.tobytes()).hexdigest()
    if inspect.isroutine(thing):
        with suppress(OSError, TypeError):
            return inspect.getsource(thing)
    return thing
