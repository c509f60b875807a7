import gc
import os
import shutil
import signal
import socket
import sqlite3
import ssl
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count

import httpx
import psycopg
import pytest

from testbed.rig import overwrite
from tidewise import Agent
from tidewise.lab.servers import free_port


@pytest.fixture
def certificate(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl on PATH")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


def test_the_first_start_makes_a_private_token_and_listens_on_loopback(start, tmp_path, monkeypatch, tidewise):
    monkeypatch.delenv("TIDEWISE_TOKEN")
    controller, file = start(), tmp_path / "data/token"
    secret = file.read_text().strip()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and controller.api.get("modules").status_code == 401
    assert controller.api.get("modules", headers={"authorization": f"Bearer {secret}"}).json() == []
    assert str(file) in (log := controller.log.read_text()) and secret not in log and "//127.0.0.1:" in log
    status, _, error = tidewise("controller", "--data", tmp_path / "data", "--port", free_port())
    assert status == 2 and "another controller is using" in error
    status, _, error = tidewise("controller", "--data", tmp_path / "other", "--port", controller.port)
    assert status == 1 and "cannot listen" in error
    controller.process.send_signal(signal.SIGINT)
    assert controller.process.wait(30) in (0, 130)


@pytest.mark.parametrize(
    ("flags", "expected", "complaint"),
    [
        ("--database mysql://127.0.0.1/a", 2, "not a PostgreSQL URL"),
        ("--database postgresql://me:secret@127.0.0.1:{port}/a", 1, "database failed"),
        ("--prometheus 9090", 2, "--prometheus is '9090'; expected a URL"),
        ("--tls-cert nothing.pem", 2, "--tls-cert"),
        ("--data {folder}/file", 2, "cannot keep"),
    ],
)
def test_a_bad_start_is_one_line(tidewise, tmp_path, flags, expected, complaint):
    (tmp_path / "file").touch()
    flags = flags.format(port=free_port(), folder=tmp_path).split()
    status, _, error = tidewise("controller", "--data", tmp_path, "--port", free_port(), *flags)
    assert status == expected and complaint in error and "secret" not in error and error.count("\n") == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "controller.example"])
def test_off_loopback_it_needs_tls_or_a_trusted_network(tidewise, tmp_path, monkeypatch, certificate, host):
    def refuse(*_, **__):
        raise OSError(0, "this test listens nowhere")

    monkeypatch.setattr(socket, "create_server", refuse)
    status, _, error = tidewise("controller", "--data", tmp_path / "a", "--host", host)
    assert status == 2 and "--tls-cert" in error and "--trust-network" in error and not (tmp_path / "a").exists()
    for flags in (["--trust-network"], ["--tls-cert", certificate[0], "--tls-key", certificate[1]]):
        assert "listens nowhere" in tidewise("controller", "--data", tmp_path / flags[0], "--host", host, *flags)[2]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_by_signal_keeps_the_open_points_of_the_weeks_view(start, until, ending):
    controller = start()
    report = {"module": "a", "replica": "a", "tally": {"seconds": 1, "on_time": 7}, "registration": {"target_ms": 9}}
    until(lambda: controller.api.post("sync", json=report) and controller.api.get("modules/a/history").json()["points"])
    controller.process.send_signal(ending)
    controller.process.wait(30)
    with closing(sqlite3.connect(controller.log.with_name("data") / "controller.db")) as database:
        assert database.execute("select name from snapshots where kind = 'history'").fetchall() == [("module a",)]


def test_rotating_a_first_token_keeps_the_services_that_read_its_file(start, tmp_path, monkeypatch, until):
    monkeypatch.delenv("TIDEWISE_TOKEN")
    controller, folder = start(), tmp_path / "data"
    for target_ms, file, name in ((70, "agent-token", "services"), (60, "token", "admin")):
        monkeypatch.setenv("TIDEWISE_TOKEN_FILE", str(folder / file))
        agent = Agent(name, 100, controller=controller.url)
        controller.api.headers["authorization"] = f"Bearer {(folder / 'token').read_text().strip()}"
        (folder / file).chmod(0o640)
        secret = controller.api.post(f"tokens/{name}/rotate", json={"grace_s": 0}).json()["token"]
        assert (folder / file).read_text() == secret + "\n" and stat.S_IMODE((folder / file).stat().st_mode) == 0o640
        controller.api.headers["authorization"] = f"Bearer {(folder / 'token').read_text().strip()}"
        controller.api.put(f"policies/{name}", json={"target_ms": target_ms})
        until(lambda agent=agent, target_ms=target_ms: agent._module.target_ms == target_ms)
    assert {each["name"]: each["role"] for each in controller.api.get("tokens").json() if each["reported"]} == {
        "admin": "operator",
        "services": "agent",
    }


def test_kill_9_among_writes_loses_no_version_that_was_acknowledged(start, until):
    acknowledged, targets = {}, count(1)

    def write(api):
        with suppress(httpx.TransportError):
            for target_ms in targets:
                acknowledged[overwrite(api, "policies/a", {"target_ms": target_ms}).json()["version"]] = target_ms

    controller = start()
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, controller.api) for _ in range(3)]
        until(lambda: len(acknowledged) > 50)
        controller.kill()
    assert not any(each.exception() for each in writers)
    stored = start().api.get("policies/a/versions", params={"limit": 1000}).json()
    assert acknowledged.items() <= {each["version"]: each["policy"]["target_ms"] for each in stored}.items()


def test_a_standby_takes_over_and_agents_follow(start, new_database, until, tidewise):
    first, second = start("--database", new_database), start("--database", new_database, ready=503)
    urls = f"{second.url},{first.url}"
    agent = Agent("follower", 100, controller=urls)
    assert overwrite(first.api, "policies/follower", {"target_ms": 70}).json() == {"version": 1}
    assert overwrite(second.api, "policies/follower", {}).status_code == 503
    assert "target_ms = 70" in tidewise("policy", "show", "--controller", urls)[1]
    until(lambda: agent._module.target_ms == 70)
    first.kill()
    until(lambda: second.health() == 200)
    assert overwrite(second.api, "policies/follower", {"target_ms": 60}).json() == {"version": 2}
    until(lambda: agent._module.target_ms == 60)

    with psycopg.connect(new_database, autocommit=True) as session:  # the lease is taken from under it
        session.execute("select pg_terminate_backend(pid) from pg_locks where locktype = 'advisory'")
        session.execute("select pg_advisory_lock(%s)", [int.from_bytes(b"tidewise")])
        until(lambda: "lease is lost" in second.log.read_text())
    until(lambda: second.health() == 200)
    assert second.api.get("policies/follower").json()["version"] == 2


def test_tls_is_a_flag_and_agents_check_the_certificate(start, certificate, monkeypatch, until):
    cert, key = certificate
    controller = start("--tls-cert", cert, "--tls-key", key, verify=ssl.create_default_context(cafile=cert))
    controller.api.put("policies/private", json={"target_ms": 70})
    agent = Agent("private", 100, controller=controller.url)
    until(lambda: agent._module.faults["controller"])
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    until(lambda: agent._module.target_ms == 70)


def test_an_agents_token_rotates_under_it(running, tmp_path, monkeypatch, until, caplog):
    monkeypatch.setenv("TIDEWISE_TOKEN_FILE", str(tmp_path / "token"))
    agent = Agent("rotating", 100, controller=running.url)
    running.api.post("tokens/service", json={"role": "agent"})
    for target_ms in (70, 60):
        faults = agent._module.faults["controller"]
        secret = running.api.post("tokens/service/rotate", json={"grace_s": 0}).json()["token"]
        overwrite(running.api, "policies/rotating", {"target_ms": target_ms})
        until(lambda faults=faults: agent._module.faults["controller"] > faults)
        (tmp_path / "token").write_text(secret + "\n")
        until(lambda target_ms=target_ms: agent._module.target_ms == target_ms)
    assert "401" in caplog.text and secret not in caplog.text


def test_deep_nesting_is_refused(running):
    assert running.api.put("policies/a", content="[" * 60_000).status_code in (400, 422)
    for text in ("a = " + "[" * 9000, "a." * 2000 + "a = 1"):
        assert running.api.post("policies/a/check", json={"toml": text}).status_code == 422


FORKING = """
import os, sys, time
from tidewise import Agent
agent = Agent("forking", 100)
knob = agent.knob("depth", [1, 2, 3])
time.sleep(0.3)
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
for _ in range(4000):
    with agent.job(), knob.choose() as tier:
        time.sleep(0.01)
    if tier == 2:
        os._exit(0)
os._exit(1)
"""


def test_a_forked_worker_is_a_replica_of_its_own(running, until):
    environment = {**os.environ, "TIDEWISE_CONTROLLER": running.url, "TIDEWISE_LABELS": "zone = a,"}
    with subprocess.Popen([sys.executable, "-c", FORKING], env=environment) as server:
        until(lambda: running.api.get("../panel/modules/forking").json().get("replicas") == 2)
        running.api.put("units/a", json={"labels": {"zone": "a"}, "knobs": {"depth": {"max": 2}}})
    assert server.returncode == 0


def test_a_controller_that_hangs_holds_up_no_request_and_the_link_ends_with_its_agent(until):
    before = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as mute:
        agent = Agent("alone", 5000, controller=f"http://127.0.0.1:{mute.getsockname()[1]}")
        (thread,) = set(threading.enumerate()) - before
        with mute.accept()[0], agent.knob("depth", [1, 2]).choose() as tier:
            assert tier == 2
    del agent
    until(lambda: gc.collect() is None or not thread.is_alive())


@pytest.mark.parametrize(
    ("url", "labels"), [("8700", ""), ("http://a:b", ""), (8700, ""), ("http://127.0.0.1:1", "zone")]
)
def test_a_bad_address_or_label_is_an_error_at_start_up(monkeypatch, url, labels):
    monkeypatch.setenv("TIDEWISE_LABELS", labels)
    with pytest.raises(ValueError, match="expected"):
        Agent("a", 100, controller=url)
