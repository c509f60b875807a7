"""Running a service in a process of its own, for as long as a block lasts."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import NamedTuple

START_S, STOP_S = 60.0, 1.0


class Server(NamedTuple):
    url: str
    pid: int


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
    """As `started`, for those who need only the URL."""
    with started(command, port, environment, health) as server:
        yield server.url


@contextmanager
def started(
    command: Sequence[str], port: int, environment: Mapping[str, str] | None = None, health: str = "/healthz"
) -> Iterator[Server]:
    """Yield the service once it is healthy. Its backlog is of no interest afterwards, so it is cut short."""
    url, variables = f"http://127.0.0.1:{port}", {**os.environ, **(environment or {})}
    with TemporaryFile("w+") as errors, subprocess.Popen(command, env=variables, stderr=errors) as process:
        try:
            deadline_s = time.monotonic() + START_S
            while not _answers(url + health):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    errors.seek(0)
                    raise ChildProcessError(f"{' '.join(command)} did not come up:\n{errors.read()}")
                time.sleep(0.05)
            yield Server(url, process.pid)
        finally:
            process.send_signal(signal.SIGINT)  # a server with workers takes them along
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_S)
            process.kill()


def _answers(url: str) -> bool:
    try:
        fetch(url)
    except OSError:
        return False
    return True
