"""Running a service in a process of its own, for as long as a block lasts."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

START_S = 60.0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def fetch(url: str) -> bytes:
    """GET from loopback, whatever proxy the environment names."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
        return bytes(response.read())


@contextmanager
def running(
    command: Sequence[str], port: int, environment: Mapping[str, str] | None = None, health: str = "/healthz"
) -> Iterator[str]:
    """Yield the service's URL once it is healthy. Its backlog is of no interest afterwards, so it is killed."""
    url = f"http://127.0.0.1:{port}"
    process = subprocess.Popen(
        command, env={**os.environ, **(environment or {})}, process_group=0, stdin=subprocess.DEVNULL
    )
    try:
        deadline_s = time.monotonic() + START_S
        while not _answers(url + health):
            if process.poll() is not None or time.monotonic() > deadline_s:
                raise ChildProcessError(f"{' '.join(command)} did not come up")
            time.sleep(0.05)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url: str) -> bool:
    try:
        fetch(url)
    except OSError:
        return False
    return True
