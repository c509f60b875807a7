"""The small files through which the processes on one node speak. This loads nothing heavy, as each job pays for it."""

import json
import os
import time
from pathlib import Path
from typing import Any

from tidewise._errors import InputError
from tidewise.contracts.durable import replacing

NOTICE, JOINED = "notice.json", "joined"
STANCES_VARIABLE = "TIDEWISE_STANCES"  # the folder in which `harvest` says how its job fares
REPRIEVE_S = 120.0  # a node that outlives its notice by this much is used again


def read(path: Path) -> dict[str, Any]:
    """Empty if there is none, or if a power cut left it unfinished."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


def write(path: Path, *, durable: bool = True, **fields: Any) -> None:
    try:
        with replacing(path, durable) as draft:
            draft.write_text(json.dumps({"version": 1, **fields}))
    except InputError as error:  # these paths are the fleet's own, and no user's input
        raise OSError(str(error)) from error


def lock(path: Path) -> int | None:
    """A descriptor that holds the lock until all its copies are closed, or None if another process has it."""
    from filelock import lock_descriptor  # a job's runner takes no lock, and is spared the import

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    if not lock_descriptor(descriptor, blocking=False):
        os.close(descriptor)
        return None
    return descriptor


def locked(path: Path) -> bool:
    if (descriptor := lock(path)) is not None:
        os.close(descriptor)
    return descriptor is None


def give_notice(node: Path, seconds: float) -> None:
    write(node / NOTICE, gone_s=time.time() + seconds)


def under_notice(node: Path) -> bool:
    return bool(time.time() < read(node / NOTICE).get("gone_s", 0.0) + REPRIEVE_S)
