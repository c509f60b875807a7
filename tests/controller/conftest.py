import itertools
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest
from fastapi.testclient import TestClient

from testbed.rig import TOKEN, Rig
from tidewise.controller.api.app import application
from tidewise.lab.servers import free_port

OPERATOR = {"authorization": f"Bearer {TOKEN}"}
DATABASES = itertools.count()


def until(condition, seconds=40):
    """The first true result. The limit is for a busy machine; nothing here is timed."""
    end_s = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end_s, "it never happened"
        time.sleep(0.05)
    return result


@pytest.fixture(name="until")
def until_fixture():
    return until


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TIDEWISE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TIDEWISE_TOKEN", TOKEN)


@pytest.fixture
def new_database(postgresql):
    name = f"test{next(DATABASES)}"
    with psycopg.connect(f"{postgresql}/postgres", autocommit=True) as connection:
        connection.execute(f"create database {name}")
    return f"{postgresql}/{name}"


@pytest.fixture
def rig(request, tmp_path, monkeypatch):
    """On SQLite, unless a test asks for "postgresql" as an indirect parameter. The wall clock is the rig's."""
    shared = getattr(request, "param", None) == "postgresql"
    rig = Rig(tmp_path, database=request.getfixturevalue("new_database") if shared else None)
    monkeypatch.setattr(time, "time", lambda: rig.now_s)
    yield rig
    assert not any(replica.module.faults["internal"] for replica in rig.replicas)
    rig.store.engine.dispose()


@pytest.fixture(scope="session")
def _served():
    leader = [None]
    with TestClient(application(lambda: leader[0]()), "http://testserver/api/v1/", headers=OPERATOR) as client:
        yield client, leader


@pytest.fixture
def api(_served, rig):
    client, leader = _served
    leader[0] = lambda: rig.controller
    return client


class Process:
    """`tidewise controller`, for real."""

    def __init__(self, folder, *flags, port=None, ready=200, verify=True, **options):
        self.port = port or free_port()
        self.url = f"http{'s' * ('--tls-cert' in flags)}://127.0.0.1:{self.port}"
        self.api = httpx.Client(base_url=f"{self.url}/api/v1/", headers=OPERATOR, verify=verify, timeout=30)
        self.log = Path(folder).with_name(f"{self.port}.log")
        python = sys.executable, "-X", "faulthandler"  # so that a crash in a driver shows in the log
        command = [*python, "-m", "tidewise", "controller", "--data", folder, "--port", self.port, *flags]
        with self.log.open("a") as errors:
            self.process = subprocess.Popen(list(map(str, command)), stderr=errors, **options)
        try:
            until(lambda: self.health() == ready or self.process.poll() is not None)
            assert self.process.poll() is None, self.log.read_text()
        except BaseException:
            self.kill()
            raise

    def health(self):
        try:
            return self.api.get(f"{self.url}/healthz").status_code
        except httpx.TransportError:
            return None

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def _starting(folder):
    with ExitStack() as stack:

        def start(*flags, **options):
            process = Process(folder / "data", *flags, **options)
            stack.callback(process.kill)
            return process

        yield start
    assert not any("Traceback" in log.read_text() for log in folder.glob("*.log"))


@pytest.fixture
def start(tmp_path):
    with _starting(tmp_path) as start:
        yield start


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """One controller for all of a file's tests, which therefore use names of their own."""
    with _starting(tmp_path_factory.mktemp("running")) as start:
        yield start(env={**os.environ, "TIDEWISE_TOKEN": TOKEN})
