"""Making room for many connections at once."""

import os
import sys
from contextlib import suppress
from pathlib import Path

RESERVED = 4096


def reserve_descriptors() -> None:
    """Grow the table of open files now, by opening one high number and closing it again.

    In a process with threads, Linux stalls for 10 to 20 ms each time that table doubles. Left to itself it
    does so several times in the first moments of a surge, as the new connections arrive.
    """
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), Path(os.devnull).open("rb") as file:
            os.close(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, min(RESERVED, os.sysconf("SC_OPEN_MAX")) - 1))


def allow_descriptors(wanted: int) -> int:
    """Raise the soft limit, usually 1,024 files, in a process of our own. Returns how many of `wanted` it allows."""
    if os.name != "posix":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    except ValueError:  # macOS has a lower cap than it states
        return min(soft, wanted)
    return wanted
