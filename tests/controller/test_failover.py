"""Standbys on a real PostgreSQL: a controller that takes over from another, and a database that does."""

import asyncio
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from threading import Event, Thread
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import psycopg
import pytest
from sqlalchemy import text

from testbed import postgres
from testbed.rig import Load, in_real_time, overwrite
from tidewise.controller.storage.lease import DatabaseLease
from tidewise.controller.storage.store import StorageError, Store

BLOCKED = "select count(*) from pg_stat_activity where wait_event_type = 'Lock' and datname = current_database()"
LEASE = "locktype = 'advisory' and database = (select oid from pg_database where datname = current_database())"


@contextmanager
def receiver():
    """A webhook. It keeps what it has taken, and while it is not `up` answers 503."""
    hook = SimpleNamespace(up=True, taken=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            (alert,), up = json.loads(self.rfile.read(int(self.headers["content-length"])))["alerts"], hook.up
            hook.taken += [alert] * up
            self.send_response(200 if up else 503)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hook.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever).start()
        try:
            yield hook
        finally:
            server.shutdown()


def versions(controller, name):
    stored = controller.api.get(f"policies/{name}/versions", params={"limit": 1000}).json()
    return {each["version"]: each["policy"]["target_ms"] for each in stored}


def test_a_leader_hangs_in_a_save_while_an_alert_fires(start, new_database, until):
    def rolled_back(controller):
        return [each for each in controller.api.get("alerts").json() if each["name"] == "TidewiseRolledBack"]

    with receiver() as hook, psycopg.connect(new_database, autocommit=True) as session, ThreadPoolExecutor(1) as pool:
        flags, hook.up = ("--database", new_database, "--webhook", hook.url), False
        first, second = start(*flags), start(*flags, ready=503)
        with in_real_time([("ranker", Load(50))] * 2, f"{first.url},{second.url}"):
            harmful, pace = {"knobs": {"depth": {"max": 25}}}, {"rollout": True, "step_s": 3}
            until(lambda: overwrite(first.api, "policies/ranker", harmful, **pace).is_success)
            (alert,) = until(lambda: rolled_back(first), 120)
            until(lambda: session.execute("select id from alerts where id = %s", [alert["id"]]).fetchone())

        overwrite(first.api, "policies/other", {"target_ms": 1})
        with psycopg.connect(new_database) as blocker:
            blocker.execute("lock table versions in share mode")
            saving = pool.submit(first.api.put, "policies/other", json={"target_ms": 2}, headers={"if-match": "*"})
            until(lambda: session.execute(f"{BLOCKED} and query ilike 'insert into versions%'").fetchone()[0])
            first.process.send_signal(signal.SIGSTOP)  # its insert now goes through, and waits for a commit
            os.waitpid(first.process.pid, os.WUNTRACED)  # until every thread has stopped
        hook.up = True
        until(lambda: second.health() == 200, 120)
        assert overwrite(second.api, "policies/other", {"target_ms": 3}).json() == {"version": 2}
        assert [(each["id"], each["ended"]) for each in rolled_back(second)] == [(alert["id"], None)]

        first.process.send_signal(signal.SIGCONT)
        assert not isinstance(saving.exception(), httpx.RemoteProtocolError), (
            first.process.poll(),
            first.log.read_text(),
        )
        with suppress(httpx.TimeoutException):
            assert saving.result().status_code == 503
        until(lambda: first.health() == 503)
        assert versions(second, "other") == {1: 1, 2: 3}
        overwrite(second.api, "policies/ranker", {})
        told = until(lambda: "resolved" in (found := statuses(hook, "TidewiseRolledBack")) and found)
        assert set(told[:-1]) == {"firing"} and len(told) <= 3  # the old leader may repeat it as it wakes


def statuses(hook, name):
    return [each["status"] for each in hook.taken if each["labels"]["alertname"] == name]


def test_a_new_leader_waits_for_the_last_ones_write_and_no_later_one_gets_in(new_database, tmp_path, until):
    old, new = Store(tmp_path, new_database), Store(tmp_path, new_database)
    old_lease, new_lease, writing, go_on = DatabaseLease(old), DatabaseLease(new), Event(), Event()

    def write(connection):
        connection.execute(text("create table written ()"))
        writing.set()
        while not go_on.wait(0.2):
            connection.execute(text("select 1"))

    assert old_lease.hold() and not new_lease.hold()
    with ThreadPoolExecutor(1) as pool:
        try:
            written = pool.submit(asyncio.run, old.update(write))
            assert writing.wait(60)
            old_lease.release()
            assert not any(time.sleep(0.1) or new_lease.hold() for _ in range(5))
        finally:
            go_on.set()
        written.result()
    until(new_lease.hold)
    with pytest.raises(StorageError, match="no longer leads"):
        asyncio.run(old.write(text("drop table written")))
    new_lease.release()
    until(old_lease.hold)  # so the refused write has left no lock behind
    with psycopg.connect(new_database) as session:  # it has yet to notice that its session was ended
        session.execute(f"select pg_terminate_backend(pid, 60000) from pg_locks where {LEASE}")
    with pytest.raises(StorageError, match="no longer leads"):
        asyncio.run(old.write(text("drop table written")))
    until(new_lease.hold)
    asyncio.run(new.write(text("drop table written")))
    for each in (old_lease, new_lease):
        each.release()


@pytest.mark.skipif(not postgres.initdb(), reason="needs PostgreSQL")
def test_the_databases_standby_is_promoted_among_writes(start, until):
    acknowledged, targets, done = {}, count(1), Event()

    def write():
        while not done.wait(0.02):
            response = overwrite(controller.api, "policies/a", {"target_ms": (target_ms := next(targets))})
            assert response.status_code in (200, 503), response.text
            if response.is_success:
                assert acknowledged.setdefault(response.json()["version"], target_ms) == target_ms

    with postgres.server() as primary, postgres.server(following=primary) as standby, ThreadPoolExecutor(2) as pool:
        primary.sql("alter system set synchronous_standby_names = '*'")
        primary.sql("select pg_reload_conf()")
        until(lambda: primary.sql("select sync_state from pg_stat_replication") == [("sync",)])
        hosts = "&".join(f"host=127.0.0.1:{urlsplit(each.url).port}" for each in (standby, primary))
        controller = start("--database", f"postgresql://tidewise@/postgres?{hosts}")
        writers = [pool.submit(write) for _ in range(2)]
        try:
            until(lambda: len(acknowledged) >= 10)
            primary.crash()
            until(lambda: "Cannot take over" in controller.log.read_text())
            assert controller.health() == 503  # the standby would grant it the lock, but take no write
            before = len(acknowledged)
            standby.sql("select pg_promote()")
            until(lambda: len(acknowledged) >= before + 10)
        finally:
            done.set()
        assert [each.result() for each in writers] == [None, None]
        assert acknowledged.items() <= versions(controller, "a").items()
        controller.kill()
